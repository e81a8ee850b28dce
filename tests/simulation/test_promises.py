"""A thousand seeds keep the promises, and each safeguard is needed for that."""

import inspect
import sys
import textwrap

import pytest

from controlplane.journal.writer import Journal
from controlplane.manager import losses, nodes
from controlplane.manager.leader import Leader
from controlplane_agents.agent.core import AgentCore
from simulation.world import Broken, simulate

SEEDS, BATCH = 1000, 100


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_the_promises_hold(first):
    tasks = sum(len(simulate(seed, validate=seed % 20 == 0).promises.starts) for seed in range(first, first + BATCH))
    assert tasks > BATCH


def test_a_seed_replays_the_same_story():
    stories = [], []
    for story in stories:
        simulate(7, story)
    assert stories[0] == stories[1] != []


SAFEGUARDS = {
    "the epoch check": [
        (AgentCore.from_manager, "case _ if deposed:", "case _ if False:"),
        (nodes._reason_to_reject, 'served["epoch"] > state.epoch', "False"),
    ],
    "the incarnation check": [(nodes._reconcile, "elif same_incarnation:", "elif True:")],
    "the commit before the acknowledgement": [
        (Leader.run, "began = self._loop.time()", "began = self._loop.time(); self._send(replies)")
    ],
    "the wait for standbys": [(Journal.record, "await self._all_have_committed(roster)", "True")],
    "the fence": [(Journal._write, "await self._confirm_term(read_from, position.seq)", "pass")],
    "the wait for a lifeline": [(losses.give_up, "elif left > 0:", "elif False:")],
}


def remove(safeguard, monkeypatch):
    for function, old, new in SAFEGUARDS[safeguard]:
        source, scope = textwrap.dedent(inspect.getsource(function)), {}
        assert source.count(old) == 1
        exec(source.replace(old, new), vars(sys.modules[function.__module__]), scope)
        monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_without_a_safeguard_a_promise_breaks(safeguard, monkeypatch):
    remove(safeguard, monkeypatch)
    with pytest.raises(Broken, match=r"promise [1-4] is broken") as broken:
        for seed in range(SEEDS):
            simulate(seed)
    assert f"python -m simulation {seed}" in broken.value.__notes__[0]
