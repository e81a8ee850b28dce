"""`restart` and `update`: how far new devices are taken, and what becomes of the messages."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from controlplane import OperationFailed
from support.broker import wait_until
from support.topologies import device, numbers, pipeline, running, states, up, values, wait_for_flow, write

NODES = ("node1", "node2", "node3")
PAIR = (device("a", sends="push bind x", delay=0.002), device("b", receives="pull connect x"))


def kill(topology, select):
    for pid in numbers(topology, "pid", select).values():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: {each.state for each in topology.state(select).devices} == {"ERROR"}, "the death to show")


def overloaded(workers, **properties):
    """The source is faster than its workers, so they have a backlog."""
    _, middle, sink = pipeline(workers=workers, delay=0.005, **properties)
    return device("source", sends="push bind a", delay=0.001), middle, sink


def wait_for_backlog(topology, size):
    def backlog():
        count = numbers(topology, "count")
        return count["source"] - count["sink"]

    wait_until(lambda: backlog() > size, "a backlog")


@pytest.mark.parametrize("victims", ["a", "b", "a|b"])
@pytest.mark.parametrize(("commands", "level"), [("", "RUNNING"), ("stop", "READY"), ("stop reset", "IDLE")])
def test_a_restart_goes_no_further_than_the_operator_has_left_the_topology(cluster, tmp_path, victims, commands, level):
    topology = running(cluster, tmp_path, *PAIR)
    kill(topology, victims)
    for verb in commands.split():
        getattr(topology, verb)()
    assert topology.restart().state == level


def test_an_update_of_an_idle_topology_with_a_failed_device_starts_nothing(cluster, tmp_path):
    topology = running(cluster, tmp_path, *PAIR)
    kill(topology, "b")
    topology.stop()
    topology.reset()
    topology.update(write(tmp_path, *PAIR, device("c")))
    assert states(topology) == {"a": "IDLE", "b": "ERROR", "c": "IDLE"}


def test_replacing_healthy_devices_loses_no_message_and_the_source_runs_on(cluster, tmp_path):
    topology = running(cluster, tmp_path, *overloaded(3))
    for change in (
        lambda: topology.restart("worker_0"),
        lambda: topology.update(write(tmp_path, *overloaded(2))),
        lambda: topology.restart("worker_.*"),
        lambda: topology.update(write(tmp_path, *overloaded(2, colour="red"))),
    ):
        wait_for_backlog(topology, 100)
        state = change()
        assert (state.state, state.undelivered, state.remark) == ("RUNNING", {}, "")
        wait_for_flow(topology, "source", "worker_0")
    topology.stop()
    count, total = numbers(topology, "count"), numbers(topology, "total")
    assert (count["sink"], total["sink"]) == (count["source"], sum(range(count["source"])))
    assert values(topology, "hooks")["source"] == "init init_task run"


def test_a_restarted_sender_first_gets_rid_of_what_it_has_queued(cluster, tmp_path):
    source = device("source", sends="push bind a", limit=300, padding=100_000)
    topology = running(cluster, tmp_path, source, device("sink", receives="pull connect a rcvBufSize = 1", delay=0.005))
    wait_until(lambda: states(topology)["source"] == "READY", "the source to finish")
    topology.set({"limit": 0}, "source")
    topology.restart("source")
    wait_until(lambda: numbers(topology, "count")["sink"] == 300, "every message")


def test_a_subscriber_misses_nothing_while_the_stage_before_it_restarts(cluster, tmp_path):
    source, sink = device("source", sends="pub bind a", delay=0.002), device("sink", receives="sub bind b")
    topology = up(cluster, tmp_path, source, device("relay", receives="sub connect a", sends="pub connect b"), sink)
    topology.configure()
    topology.start()
    topology.restart("relay")
    wait_for_flow(topology, "sink")
    topology.stop()
    assert numbers(topology, "count")["sink"] == numbers(topology, "count")["source"]


def test_a_restart_that_has_no_time_to_drain_is_refused_and_changes_nothing(cluster, tmp_path):
    topology = running(cluster, tmp_path, *overloaded(1))
    pids = numbers(topology, "pid")
    wait_for_backlog(topology, 400)
    with pytest.raises(OperationFailed, match=r"\d+ messages on a were still being worked off"):
        topology.restart("worker.*", timeout=1)
    assert (topology.state().state, numbers(topology, "pid")) == ("RUNNING", pids)
    wait_for_flow(topology, "source")


def test_a_stopped_device_with_a_queue_is_not_restarted_until_that_is_dropped(cluster, tmp_path):
    topology = running(cluster, tmp_path, *PAIR)
    assert topology.stop("b").undelivered == {}
    wait_for_flow(topology, "a")
    with pytest.raises(OperationFailed, match="wait for a device that is not running"):
        topology.restart("b")
    topology.reset("b")
    assert topology.restart("b").state == "RUNNING"


def test_a_device_that_hangs_is_restarted_and_what_it_left_unread_is_counted(cluster, tmp_path):
    source = device("a", sends="push bind x", limit=40)
    topology = running(cluster, tmp_path, source, device("b", receives="pull connect x", wait_in="run"))
    wait_until(lambda: states(topology)["a"] == "READY", "the source to finish")
    state = topology.restart("b", timeout=10)
    assert (state.undelivered, "were killed" in state.remark) == ({"x": 40}, True)


def test_down_cuts_a_restart_short_and_its_senders_are_not_left_paused(cluster, tmp_path):
    topology = running(cluster, tmp_path, *pipeline())
    topology.set({"wait_in": "init"}, "sink")
    with ThreadPoolExecutor() as pool:
        pool.submit(topology.restart, "sink")
        wait_until(lambda: states(topology)["sink"] == "INITIALIZING DEVICE", "the new sink to get stuck")
        topology.down(timeout=4)
    assert {each.path for each in topology.logs("source|worker.*")} == {"source", "worker_0", "worker_1"}


@pytest.mark.parametrize("fails", [True, False])
def test_a_req_goes_on_after_its_rep_is_restarted(cluster, tmp_path, fails):
    asker, answerer = device("a", sends="req connect x", role="ask"), device("b", receives="rep bind x", role="answer")
    topology = running(cluster, tmp_path, asker, answerer)
    if fails:
        topology.set({"fail_in": "answer"}, "b")
        wait_until(lambda: states(topology)["b"] == "ERROR", "it to fail with a request in hand")
        topology.set({"fail_in": "nothing"}, "b")
    assert topology.restart("b").state == "RUNNING"
    wait_for_flow(topology, "a", "b")
    assert values(topology, "hooks")["a"].count("run") == 1 + fails


def test_an_instance_fails_as_one_with_no_command_and_comes_back_as_one(cluster, tmp_path):
    lanes = '[collections.lane]\ndevices = ["x", "y"]\ncount = 2\nminimum = 1\n'
    topology = running(cluster, tmp_path, device("x"), device("y"), lanes)
    kill(topology, "lane_0/x")
    assert list(states(topology).values()) == ["ERROR", "ERROR", "RUNNING", "RUNNING"]
    kill(topology, "lane_1/y")
    topology.restart("lane_1/x")
    assert list(states(topology).values()) == ["ERROR", "ERROR", "RUNNING", "RUNNING"]


def test_a_restart_fails_if_an_expendable_device_does_not_come_back(cluster, tmp_path):
    topology = running(cluster, tmp_path, device("fine"), device("extra", "expendable = true", fail_in="init"))
    with pytest.raises(OperationFailed, match="told to fail in init"):
        topology.restart()


def test_a_device_is_restarted_from_the_middle_of_its_initialization(cluster, tmp_path):
    topology = up(cluster, tmp_path, *PAIR)
    topology.configure()
    topology.reset("b")
    topology.transition("INIT DEVICE", "b")
    assert topology.restart("b").state == "READY"


def test_a_restart_after_a_failed_configure_binds_what_the_device_connects_to(cluster, tmp_path):
    topology = up(cluster, tmp_path, *PAIR)
    topology.set({"fail_in": "init"}, "b")
    with pytest.raises(OperationFailed):
        topology.configure()
    topology.set({"fail_in": "nothing"}, "b")
    assert topology.restart().state == "READY"
