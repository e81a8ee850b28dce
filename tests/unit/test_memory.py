"""Judging a task at its exit, and the cgroup path on a mock folder."""

import os
from unittest.mock import Mock

import pytest

from controlplane_agents.agent.delegation import hand_over, take_subtree
from controlplane_agents.keeper import memory
from controlplane_agents.keeper.last_words import last_lines
from controlplane_schemas.limits import MIB


@pytest.fixture
def guarded(monkeypatch):
    """Ranks 0 and 1, as pids 100 and 101, under a limit of 100 MiB."""
    monkeypatch.setattr(memory, "send_signal", Mock())

    def start(per="task", branch=None):
        blamed, sampler = {}, Mock()
        guard = memory.MemoryGuard({"mib": 100, "per": per}, "k.7", sampler, branch, blamed.__setitem__)
        for rank in (0, 1):
            guard.confine(rank, 100 + rank)
            guard.add(rank, 100 + rank)
        return guard, blamed, [call.args[0] for call in sampler.add.call_args_list]

    return start


@pytest.fixture
def group(tmp_path):
    files = {
        "proc/self/cgroup": "0::/unit\n",
        "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw\n",
        "cg/unit/cgroup.controllers": "cpu memory\n",
        "cg/unit/cgroup.procs": f"{os.getpid()}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path / "cg/unit"


def test_a_peak_that_no_sample_saw_is_judged_at_the_exit(guarded):
    guard, blamed, _ = guarded()
    assert (guard.passed_limit(0, 100 * MIB), guard.passed_limit(1, 150 * MIB)) == (False, True)
    assert list(blamed) == [1]
    assert "used 150 MiB, and the limit is 100 MiB" in blamed[1]


def test_a_peak_of_mapped_files_or_shared_memory_is_not(guarded):
    guard, _, budgets = guarded()
    budgets[0].most_shared = 40 * MIB
    assert not guard.passed_limit(0, 150 * MIB)


def test_a_limit_for_the_node_takes_all_of_the_part(guarded):
    guard, blamed, (budget,) = guarded("node")
    budget.on_excess(budget, 1, 120 * MIB, [101, 555])
    assert {call.args[0] for call in memory.send_signal.call_args_list} == {-100, -101, 101, 555}
    assert guard.passed_limit(0, 0)
    assert (list(blamed), guard.close()) == ([1], 120 * MIB)


def test_a_cgroup_is_left_alone_without_a_sign_of_delegation(group, tmp_path, monkeypatch):
    assert take_subtree(None, tmp_path) is None
    assert len(os.listdir(group)) == 2
    monkeypatch.setattr(os, "getxattr", lambda path, _: b"1" if path == group else b"")
    assert take_subtree(None, tmp_path) == str(group)
    assert (group / "agent/cgroup.procs").read_text() == str(os.getpid())
    assert (group / "cgroup.subtree_control").read_text() == "+memory"


def test_a_named_cgroup_must_have_the_memory_controller(group):
    (group / "cgroup.controllers").write_text("cpu\n")
    for path, why in ((group, "memory controller"), (group / "absent", "No such file")):
        with pytest.raises(ValueError, match=why):
            take_subtree(str(path))


def test_the_kernels_kill_is_blamed_on_the_limit_only_if_that_was_reached(group, guarded):
    branch = group / "user-alice"
    assert hand_over(take_subtree(str(group)), "alice", 99, os.geteuid(), os.getegid()) == str(branch)
    guard, blamed, _ = guarded(branch=str(branch))
    written = [
        (branch / name).read_text() for name in ("keeper/cgroup.procs", "k.7.1/cgroup.procs", "k.7.1/memory.max")
    ]
    assert written == ["99", "101", str(100 * MIB)]
    (branch / "k.7.0/memory.events").write_text("oom 0\noom_kill 1\n")
    (branch / "k.7.1/memory.events").write_text("oom 1\noom_kill 1\n")
    assert (guard.passed_limit(0, 0), guard.passed_limit(1, 0), list(blamed)) == (False, True, [1])


def test_a_tail_is_bounded_in_lines_and_characters():
    assert last_lines(b"".join(b"%d\n" % line for line in range(50))).split() == [str(line) for line in range(40, 50)]
    assert last_lines(b"\xff" * 4000 + b"end\n") == "\ufffd" * 1997 + "end"
