"""PMI-1, line by line, with no process."""

import itertools
import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane_agents.bootstrap.host import Host
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.bootstrap.pmi1 import Pmi1Session, process_mapping
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_schemas.ranks import rank_map
from controlplane_schemas.routes import REPORTS
from controlplane_schemas.validation import validated


class Step:
    """Two ranks on one node."""

    def __init__(self):
        self.causes, self.timers, self.written = [], [], {0: [], 1: []}
        host = Host(None, self.causes.append, lambda _: None, lambda _, action: self.timers.append(action))
        spec = {"programs": [{"argv": ["a"], "tasks": 1}, {"argv": ["b"], "tasks": 1}], "cwd": "/work"}
        layout = Layout("c", 1, spec, {"id": 7, "nodes": ["n1"], "counts": [2]}, "n1")
        self.bootstrap = Bootstrap(layout, Hub(["n1"], "n1", None, host), host)
        self.sessions = [Pmi1Session(self.bootstrap, rank, self.written[rank].append) for rank in (0, 1)]

    def ask(self, rank, text):
        self.sessions[rank].feed(text.encode() + b"\n")
        return self.replies(rank)

    def replies(self, rank):
        replies, self.written[rank][:] = b"".join(self.written[rank]).decode().strip(), []
        return replies

    def report(self):
        report = {"launch": 7, "state": "running"}
        self.bootstrap.add_news(report)
        event = {"type": "node.report", "node": "n1", "session": "s", "seq": 1, "applied": 0, "reports": [report]}
        return validated(event, REPORTS)["reports"][0]


@pytest.mark.parametrize(
    ("request_line", "reply"),
    [
        ("cmd=init pmi_version=1 pmi_subversion=2", "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1"),
        ("cmd=init pmi_version=2 pmi_subversion=0", "cmd=response_to_init rc=-1 pmi_version=1 pmi_subversion=1"),
        ("cmd=get_appnum", "cmd=appnum rc=0 appnum=1"),
        ("cmd=get_my_kvsname", "cmd=my_kvsname rc=0 kvsname=c-7"),
        ("cmd=get_universe_size", "cmd=universe_size rc=0 size=-1"),
        ("cmd=get kvsname=c-7 key=PMI_process_mapping", "cmd=get_result rc=0 value=(vector,(0,1,2))"),
        ("cmd=get kvsname=c-7 key=PMI_hwloc_xmlfile", "cmd=get_result rc=-1 msg=key_not_found"),
        ("cmd=put kvsname=other key=a value=b", "cmd=put_result rc=-1 msg=unknown_kvsname"),
        (f"cmd=put kvsname=c-7 key={'k' * 65} value=b", "cmd=put_result rc=-1 msg=key_or_value_too_long"),
        ("cmd=lookup_name service=nobody", "cmd=lookup_result rc=1 msg=service_not_found"),
    ],
)
def test_each_request_gets_its_reply(request_line, reply):
    assert Step().ask(1, request_line) == reply


def test_a_key_is_seen_after_the_barrier_with_its_value_whole():
    step, get = Step(), "cmd=get kvsname=c-7 key=k"
    step.ask(0, "cmd=put kvsname=c-7 key=k value=segments=9 service=x port=y")
    assert (step.ask(0, "cmd=barrier_in"), step.report()["waiting"]) == ("", 1)
    assert "rc=-1" in step.ask(1, get)
    assert step.ask(1, "cmd=barrier_in") == step.replies(0) == "cmd=barrier_out rc=0"
    assert step.ask(1, get) == "cmd=get_result rc=0 value=segments=9 service=x port=y"


def test_a_name_may_have_spaces_and_is_published_once():
    step, publish = Step(), "cmd=publish_name service=a b=c port=tag#0 x=1"
    assert [step.ask(0, publish), step.ask(1, publish)] == [
        "cmd=publish_result rc=0",
        "cmd=publish_result rc=1 msg=exists",
    ]
    assert step.ask(1, "cmd=lookup_name service=a b=c") == "cmd=lookup_result rc=0 port=tag#0 x=1"


@pytest.mark.parametrize("first", [0, 1])
def test_a_spawn_is_one_request_answered_when_its_step_arrives(first):
    step = Step()
    block = "mcmd=spawn\nnprocs={}\nexecname=./kid\ntotspawns=2\nspawnssofar={}\nargcnt=1\narg{}=é = x\n{}endcmd"
    extras = "preput_num=1\npreput_key_0=PORT\npreput_val_0=a=b\ninfo_num=1\ninfo_key_0=wdir\ninfo_val_0=sub\n"
    assert step.ask(1, block.format(2, 1, first, extras)) == step.ask(1, block.format(3, 2, first, "")) == ""
    programs = [{"argv": ["./kid", "é = x"], "tasks": tasks} for tasks in (2, 3)]
    assert step.report()["spawns"] == [
        {"number": 0, "rank": 1, "programs": programs, "keys": {"PORT": "a=b"}, "cwd": "/work/sub"}
    ]
    step.bootstrap.spawned(0, 1)
    assert (step.replies(1), "spawns" in step.report()) == ("cmd=spawn_result rc=0", False)
    assert step.ask(1, block.format(0, 2, first, "")).startswith("cmd=spawn_result rc=-1")


def test_an_abort_by_the_library_waits_so_that_its_cause_can_be_heard_first():
    step = Step()
    step.ask(0, "cmd=abort exitcode=337206031 message=peer is gone")
    step.ask(1, "cmd=abort exitcode=3")
    step.timers.pop()()
    assert [(cause["rank"], cause["exit_code"]) for cause in step.causes] == [(1, 3), (0, 15)]


WORDS = (
    "cmd=put cmd=get cmd=abort cmd=publish_name cmd=barrier_in mcmd=spawn endcmd key=a value= service= port=p = \n \n"
)


@given(st.lists(st.sampled_from(WORDS.split(" ")).map(str.encode) | st.binary(max_size=5), max_size=30))
def test_no_input_does_more_than_fail_the_job_once(pieces):
    step = Step()
    for piece in pieces:
        step.sessions[0].feed(piece + b" " * (len(piece) > 2))
    assert sum(cause["reason"] == "bootstrap_error" for cause in step.causes) <= 1
    assert step.ask(1, "cmd=get_appnum") == "cmd=appnum rc=0 appnum=1"


@given(st.lists(st.integers(1, 5), min_size=1, max_size=12), st.sampled_from(["block", "cyclic"]))
def test_the_process_mapping_expands_to_each_ranks_node(counts, distribution):
    seats = sorted((rank, node) for node, ranks in enumerate(rank_map(counts, distribution)) for rank in ranks)
    positions = [node for _, node in seats]
    blocks = [map(int, block) for block in re.findall(r"\((\d+),(\d+),(\d+)\)", process_mapping(positions))]
    once = [node for first, nodes, each in blocks for node in range(first, first + nodes) for _ in range(each)]
    assert list(itertools.islice(itertools.cycle(once), len(positions))) == positions


@pytest.mark.parametrize(("sender", "is_heard"), [("n2", True), ("stranger", False)])
def test_only_a_steps_own_nodes_bring_keys_to_its_fence(sender, is_heard):
    def node(name, send):
        host = Host(send, None, lambda _: None, lambda *_: mock.Mock())
        spec = {"programs": [{"argv": ["a"], "tasks": 2}], "cwd": "/"}
        layout = Layout("c", 1, spec, {"id": 7, "nodes": ["n1", "n2"], "counts": [1, 1]}, name)
        return Bootstrap(layout, Hub(["n1", "n2"], name, None, host), host)

    results, root = [], node("n1", lambda *_: None)
    root.exchange("f", None, b"own", results.append)
    node("n2", lambda event, _: root.receive({**event, "node": sender})).exchange("f", None, b"key", None)
    assert results == [[b"own", b"key"]] * is_heard
