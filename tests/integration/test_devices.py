"""Topologies of real devices, on both buses."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from controlplane import OperationFailed, Refused
from support.broker import wait_until
from support.cluster import CPLANE, is_running, read_when_written
from support.topologies import EXAMPLE, device, numbers, pipeline, running, states, up, values, wait_for_flow, write

NODES = ("node1", "node2", "node3")


def ports_of(topology):
    addresses = (value for own in topology.get("chans").values() for key, value in own.items() if "address" in key)
    return {int(endpoint.rpartition(":")[2]) for address in addresses for endpoint in address.split(",")}


def test_the_example_delivers_every_message_once_in_20_cycles_and_leaves_nothing(cluster):
    assert cluster.ok("topo", "up", EXAMPLE) == "pipeline: IDLE (5 IDLE)\n"
    topology = cluster.client.topologies["pipeline"]
    assert len({each.node for each in topology.state().devices}) == 3
    for cycle in range(20):
        topology.set({"rate": 1000 * (cycle % 2)}, "sampler")
        assert (topology.configure().state, topology.start().state) == ("READY", "RUNNING")
        wait_until(lambda: numbers(topology, "count").get("sink", 0) > 20, "data to flow")
        assert (topology.stop().undelivered, topology.state().state) == ({}, "READY")
        count, total = numbers(topology, "count"), numbers(topology, "total")
        assert (count["sink"], total["sink"]) == (count["sampler"], sum(range(count["sampler"] + 1)))
        assert topology.reset().state == "IDLE"
    ports, job = ports_of(topology), topology.state().info.job
    assert len(cluster.processes("pipeline.py")) == 5
    cluster.ok("topo", "down", "pipeline")
    assert (cluster.processes("pipeline.py"), cluster.json("topo", "list")) == ([], [])
    assert (cluster.job(job).state, cluster.client.status().cpus_used) == ("completed", 0)
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
    assert not [each for each in psutil.net_connections("tcp") if each.laddr.port in ports and each.pid]
    assert cluster.ok("topo", "logs", "pipeline", "--select", "sink").count("sink: received") == 20


def test_the_commands_work_from_the_command_line(cluster, tmp_path):
    file = write(tmp_path, *pipeline())
    assert json.loads(cluster.ok("topo", "check", file, "--json"))["tasks"] == 4
    assert "source -> worker x2" in cluster.ok("topo", "check", file, "--draw")
    cluster.ok("topo", "up", file, "--name", "a.b#")
    assert cluster.ok("topo", "transition", "a.b#", "init_device", "--select", "worker_.") == (
        "a.b#: MIXED (2 IDLE, 2 INITIALIZING DEVICE)\n"
    )
    cluster.ok("topo", "set", "a.b#", "colour=deep=blue", "--select", "sink")
    assert cluster.json("topo", "get", "a.b#", "colour") == {"sink": {"colour": "deep=blue"}}
    assert cluster.json("topo", "configure", "a.b#")["state"] == "READY"
    state = cluster.json("topo", "state", "a.b#")
    assert [(each["path"], each["state"]) for each in state["devices"]] == [
        (path, "READY") for path in ("source", "worker_0", "worker_1", "sink")
    ]
    assert f"configure by {state['owner']}" in cluster.ok("topo", "list")
    commands = [
        (e["command"], e["user"]) for e in cluster.json("events", "--job", state["job"]) if "command" in e["type"]
    ]
    assert commands == [(name, state["owner"]) for name in ("up", "transition INIT DEVICE", "set", "configure")]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (("start", "t"), 1, "is IDLE; configure it first"),
        (("transition", "t", "BIND"), 1, "BIND is not possible: only on node"),
        (("transition", "t", "JUMP"), 2, "there is no transition 'JUMP'"),
        (("configure", "t", "--select", "on"), 1, "no device's whole path matches 'on'"),
        (("configure", "t", "--select", "("), 2, "not a regular expression"),
        (("configure", "t", "--select", ""), 2, "the selection is empty"),
        (("state", "t", "--select", ""), 2, "the selection is empty"),
        (("logs", "t", "--select", ""), 2, "the selection is empty"),
        (("restart", "t"), 1, "no device has failed"),
        (("set", "t", "chans.a.0.type=pub"), 1, "comes from the topology"),
        (("get", "t", "absent"), 1, "no device has the property absent"),
        (("state", "nothing"), 1, "there is no topology nothing"),
    ],
)
def test_a_command_that_cannot_be_met_says_why_and_changes_nothing(cluster, tmp_path, words, code, message):
    topology = up(cluster, tmp_path, device("only"), name="t")
    done = cluster.cplane("topo", *words)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert topology.state().state == "IDLE"


def test_hooks_run_in_order_and_a_running_topology_is_not_reset(cluster, tmp_path):
    topology = running(cluster, tmp_path, device("only"))
    with pytest.raises(Refused, match="is RUNNING; stop it first"):
        topology.reset()
    with pytest.raises(Refused, match="has a topology named"):
        up(cluster, tmp_path, device("other"), name=topology.name)
    topology.stop()
    topology.reset()
    assert values(topology, "hooks") == {"only": "init init_task run reset_task reset"}


@pytest.mark.parametrize(
    ("senders", "receivers", "kinds", "wiring", "each_gets"),
    [
        (1, 1, "push pull", "all", [50]),
        (3, 1, "push pull", "all", [150]),
        (1, 3, "pub sub", "all", [50] * 3),
        (2, 3, "pub sub", "all", [100] * 3),
        (2, 3, "pub sub", "each", [100] * 3),
        (2, 2, "push pull", "instance", [50] * 2),
    ],
)
@pytest.mark.parametrize("binder", ["sender", "receiver"])
def test_each_wiring_carries_every_message(cluster, tmp_path, senders, receivers, kinds, wiring, each_gets, binder):
    sends, receives = (
        f"{kind} bind x" if end == binder else f'{kind} connect x wiring = "{wiring}"'
        for kind, end in zip(kinds.split(), ("sender", "receiver"), strict=True)
    )
    topology = running(
        cluster,
        tmp_path,
        device("sender", f"count = {senders}", sends=sends, limit=50),
        device("receiver", f"count = {receivers}", receives=receives),
    )
    wait_until(lambda: topology.state("sender.*").state == "READY", "the senders to finish by themselves")
    topology.stop()
    assert list(numbers(topology, "count", "receiver.*").values()) == each_gets


def test_stop_drains_a_backlog_through_a_slow_stage(cluster, tmp_path):
    _, workers, sink = pipeline(delay=0.002)
    topology = running(cluster, tmp_path, device("source", sends="push bind a", limit=500), workers, sink)
    wait_until(lambda: states(topology)["source"] == "READY", "the source to finish")
    assert topology.stop().undelivered == {}
    assert (numbers(topology, "count")["sink"], numbers(topology, "total")["sink"]) == (500, sum(range(500)))


def test_stop_interrupts_a_blocked_send_and_reports_what_is_left(cluster, tmp_path):
    source = device("source", sends="push bind a sndBufSize = 5", padding=1_000_000)
    topology = running(cluster, tmp_path, source, device("sink", receives="pull connect a rcvBufSize = 5", delay=999))
    wait_until(lambda: numbers(topology, "count")["source"] > 5, "the queue to fill")
    done = cluster.cplane("topo", "stop", topology.name, "--timeout", "1.5s")
    assert (done.returncode, topology.state().state) == (0, "READY")
    assert f"{numbers(topology, 'count')['source'] - 1} messages on a were sent and not received" in done.stderr


@pytest.mark.parametrize("hook", ["init", "init_task", "run"])
def test_a_failing_device_gives_its_reason_and_comes_back_with_a_restart(cluster, tmp_path, hook):
    source, workers, sink = pipeline()
    topology = up(cluster, tmp_path, source, workers, sink)
    topology.set({"fail_in": hook}, "sink")
    with pytest.raises(OperationFailed, match=f"sink on node. is ERROR .*RuntimeError: told to fail in {hook}"):
        topology.configure()
        topology.start()
    assert (topology.state().state, cluster.job(topology.state().info.job).state) == ("ERROR", "running")
    wait_until(lambda: "sink: Traceback" in cluster.cplane("topo", "logs", topology.name).stderr, "the traceback")
    topology.set({"fail_in": "nothing"}, "sink")
    topology.restart()
    topology.configure()
    assert topology.start().state == "RUNNING"
    wait_for_flow(topology, "sink")


@pytest.mark.parametrize("victim", ["source", "worker_1", "sink"])
def test_a_killed_device_rejoins_the_running_pipeline_and_no_other_is_touched(cluster, tmp_path, victim):
    topology = running(cluster, tmp_path, *pipeline())
    pids = numbers(topology, "pid")
    os.kill(pids.pop(victim), signal.SIGKILL)
    wait_until(lambda: topology.state().state == "ERROR", "the death to show")
    assert topology.state(victim).devices[0].reason == "its process was killed by SIGKILL"
    assert topology.restart().state == "RUNNING"
    wait_for_flow(topology, "worker_1", "sink")
    assert {path: values(topology, "hooks")[path] for path in pids} == dict.fromkeys(pids, "init init_task run")


def test_an_expendable_device_is_ignored_and_its_peers_are_rewired_when_it_is_back(cluster, tmp_path):
    sinks = device("sink", "count = 2", "expendable = true", receives="pull bind a")
    topology = up(cluster, tmp_path, device("source", sends="push connect a", delay=0.001), sinks)
    topology.set({"fail_in": "init"}, "sink_0")
    topology.configure()
    state = topology.start()
    assert (state.state, [each.ignored for each in state.devices]) == ("RUNNING", [False, True, False])
    topology.set({"fail_in": "nothing"}, "sink_0")
    assert "reset 1 of their peers" in topology.restart().remark
    wait_for_flow(topology, "sink_0", "sink_1")


def test_a_failed_member_costs_its_collection_until_too_few_are_left(cluster, tmp_path):
    lanes = '[collections.lane]\ndevices = ["a", "b"]\ncount = 3\nminimum = 2\n'
    topology = up(cluster, tmp_path, device("a"), device("b"), lanes)
    topology.set({"fail_in": "init_task"}, ".*lane_0/a.*")
    state = topology.configure()
    assert (state.state, [each.ignored for each in state.devices]) == ("READY", [True] * 2 + [False] * 4)
    assert "another device of its collection has failed" in state.devices[1].reason
    topology.set({"fail_in": "run"}, ".*lane_2/b.*")
    with pytest.raises(OperationFailed, match="told to fail"):
        topology.start()
    assert topology.state().state == "ERROR"


def test_a_stuck_device_is_named_unless_the_topology_can_do_without_it(cluster, tmp_path):
    stuck = {"wait_in": "init_task", "gate": tmp_path / "go"}
    topology = up(cluster, tmp_path, device("fine"), device("slow", **stuck))
    with pytest.raises(OperationFailed, match=r"time ran out at INIT TASK: slow on node. is INITIALIZING TASK$"):
        topology.configure(timeout=1)
    optional = up(cluster, tmp_path, device("fine"), device("slow", "expendable = true", **stuck))
    state = optional.configure(timeout=2)
    assert (state.state, "too slow at INIT TASK" in state.devices[1].reason) == ("READY", True)
    (tmp_path / "go").touch()
    assert topology.configure().state == "READY"


def test_one_command_runs_at_a_time_and_down_cuts_it_short(cluster, tmp_path):
    topology = up(cluster, tmp_path, device("slow", wait_in="init_task"))
    with ThreadPoolExecutor() as pool:
        configuring = pool.submit(topology.configure)
        wait_until(lambda: topology.state().state == "INITIALIZING TASK", "it to get stuck")
        pid = numbers(topology, "pid")["slow"]
        with pytest.raises(Refused, match=r"configure of .* is still under way, with \d+ s of its time left"):
            topology.reset()
        assert "were killed" in topology.down(timeout=0.5).remark
        with pytest.raises(Refused, match="cut short"):
            configuring.result()
    assert not is_running(pid)


def test_an_update_says_what_it_will_interrupt_and_leaves_the_rest_alone(cluster, tmp_path):
    topology = running(cluster, tmp_path, *pipeline())
    before, name = numbers(topology, "pid"), topology.name
    grown = write(tmp_path, *pipeline(workers=3))
    assert cluster.ok("topo", "update", name, grown, "--dry-run") == "the update adds worker_2\n"
    assert len(states(topology)) == 4
    assert topology.update(grown).state == "RUNNING"
    wait_for_flow(topology, "worker_2")
    assert before.items() < numbers(topology, "pid").items()
    done = cluster.cplane("topo", "update", name, write(tmp_path, *pipeline(workers=1, colour="red")))
    assert done.stderr.splitlines()[:2] == [
        "cplane: the update interrupts worker_0",
        "cplane: the update removes worker_1, worker_2",
    ]
    wait_for_flow(topology, "worker_0", "sink")
    after = numbers(topology, "pid")
    assert [after[path] == before[path] for path in after] == [True, False, True]
    assert cluster.client.status().cpus_used == 3
    assert topology.down().remark == ""


def test_a_subscriber_sees_every_change_up_to_exiting_for_each_device(cluster, tmp_path):
    topology = up(cluster, tmp_path, *pipeline(), device("plain", 'kind = "process"', 'command = "sleep 999"'))
    watcher = cluster.popen("topo", "state", topology.name, "--watch", "--json")
    seen = [json.loads(watcher.stdout.readline()) for _ in range(5)]
    topology.configure()
    topology.start()
    topology.down()
    seen += map(json.loads, watcher.stdout)
    up_to_running = "IDLE,INITIALIZING DEVICE,INITIALIZED,BINDING,BOUND,CONNECTING,DEVICE READY,INITIALIZING TASK,READY"
    expected = f"{up_to_running},RUNNING,READY,RESETTING TASK,DEVICE READY,RESETTING DEVICE,IDLE,EXITING".split(",")
    for path in ("source", "worker_0", "worker_1", "sink", "plain"):
        own = [change for change in seen if change["path"] == path]
        assert [change["current"] for change in own] == expected
        assert [change["last"] for change in own[1:]] == expected[:-1]
        assert [change["seq"] - own[0]["seq"] for change in own] == list(range(len(expected)))
    assert watcher.wait() == 0


def test_a_plain_process_is_judged_by_its_life_and_takes_its_children_along(cluster, tmp_path):
    script = f"sleep 999 & echo $! > {tmp_path}/child; until [ -e {tmp_path}/go ]; do sleep .02; done; echo bye >&2"
    topology = running(cluster, tmp_path, device("plain", 'kind = "process"', f'command = ["sh", "-c", "{script}"]'))
    child = int(read_when_written(tmp_path / "child"))
    assert topology.state().state == "RUNNING"
    (tmp_path / "go").touch()
    wait_until(lambda: topology.state().state == "ERROR", "its exit to show")
    assert topology.state().devices[0].reason == "its process exited with code 0: bye"
    assert not is_running(child)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (['command = "no-such-program"'], "cannot run no-such-program: not found on PATH"),
        (['command = "absent.py"'], "can't open file"),
        (['command = "sleep 999"'], "has not called serve()"),
    ],
)
def test_a_device_that_does_not_come_up_says_why(cluster, tmp_path, lines, words):
    done = cluster.cplane("topo", "up", write(tmp_path, device("only", *lines)), "--timeout", "1s")
    assert done.returncode == 1
    assert words in done.stderr


def test_a_topology_that_does_not_fit_is_refused_at_once_with_the_numbers(cluster, tmp_path):
    choosy = cluster.cplane("topo", "up", write(tmp_path, device("a", 'node = "gpu.*"')))
    assert "a needs a node named gpu.*, and none is available" in choosy.stderr
    if cluster.broker:
        wide = cluster.cplane("topo", "up", write(tmp_path, device("a", "count = 13")))
        assert (wide.returncode, "needs 13 CPUs, and 12 are available on 3 nodes" in wide.stderr) == (1, True)
        topology = cluster.client.topologies.up(write(tmp_path, device("a")))
        with pytest.raises(Refused, match="needs 5 CPUs, and 4 are available on 1 node"):
            topology.update(write(tmp_path, device("a", "count = 5")))
        assert states(topology) == {"a": "IDLE"}


def test_a_connector_whose_binder_is_not_bound_is_refused_at_once_and_unharmed(cluster, tmp_path):
    topology = up(cluster, tmp_path, device("source", sends="push connect a"), device("sink", receives="pull bind a"))
    for _ in ("never bound", "bound in the past"):
        with pytest.raises(OperationFailed, match=r"nothing to connect to: sink on node. is IDLE; configure that too"):
            topology.configure("source")
        assert topology.state().state == "IDLE"
        topology.configure("sink")
        assert topology.configure("source").state == "READY"
        topology.reset()
    for name in ("INIT DEVICE", "COMPLETE INIT", "BIND"):
        topology.transition(name, "source")
    with pytest.raises(OperationFailed, match="nothing to connect to"):
        topology.transition("CONNECT", "source")
    assert states(topology)["source"] == "BOUND"


def test_an_interrupted_command_says_that_it_goes_on(cluster, tmp_path):
    topology = up(cluster, tmp_path, device("slow", wait_in="init_task"))
    command = cluster.popen("topo", "configure", topology.name)
    wait_until(lambda: topology.state().state == "INITIALIZING TASK", "it to get stuck")
    command.send_signal(signal.SIGINT)
    assert "goes on in the controller, for up to" in command.communicate()[1]
    assert command.returncode == 130
    topology.down(timeout=0.5)


def test_set_passes_over_plain_processes_unless_one_is_selected(cluster, tmp_path):
    topology = up(cluster, tmp_path, device("only"), device("plain", 'kind = "process"', 'command = "sleep 999"'))
    topology.set({"k": 1})
    with pytest.raises(Refused, match="plain: a plain process has no properties"):
        topology.set({"k": 2}, ".*")
    assert values(topology, "k") == {"only": "1"}


def test_huge_properties_are_cut_or_refused_and_their_device_runs_on(cluster, tmp_path):
    topology = running(
        cluster, tmp_path, device("long", hoard=1, size=20_000_000), device("many", hoard=5000, size=4000)
    )
    assert topology.get(select="long")["long"]["hoard.0"] == "x" * 4096
    with pytest.raises(Refused, match=r"many: its properties take more than .* name a narrower key"):
        topology.get()
    assert values(topology, "hoard.7") == {"many": "x" * 4000}
    assert topology.state().state == "RUNNING"


@pytest.mark.parametrize("hook", ["run", "reset_task", "reset"])
def test_a_device_that_is_stuck_at_down_does_not_cost_the_others_their_hooks(cluster, tmp_path, hook):
    stuck = device("stuck", receives="pull connect a", wait_in=hook)
    topology = running(cluster, tmp_path, device("source", sends="push bind a", delay=0.01), stuck, device("other"))
    assert "were killed, because the time ran out" in topology.down(timeout=4).remark
    assert {each.path for each in topology.logs() if b"reset" in each.data} == {"source", "other"}


def test_start_fails_for_a_device_that_lacks_a_channel(cluster, tmp_path):
    topology = up(cluster, tmp_path, device("only", uses="data"))
    topology.configure()
    with pytest.raises(OperationFailed, match="it uses the channel 'data', but its topology gives it none"):
        topology.start()


def test_a_fixed_port_is_bound_exactly_or_the_step_fails(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        sink = device("sink", receives=f'pull bind a address = "{address}"')
        topology = up(cluster, tmp_path, device("source", sends="push connect a", delay=0.001), sink)
        with pytest.raises(OperationFailed, match=f"cannot bind {address}: Address already in use"):
            topology.configure()
    topology.restart()
    topology.configure()
    topology.start()
    wait_for_flow(topology, "sink")
    assert values(topology, "chans.out.0.address") == {"source": address}


def test_cancelling_its_job_ends_a_topology(cluster, tmp_path):
    topology = running(cluster, tmp_path, *pipeline())
    pids, job = numbers(topology, "pid"), topology.state().info.job
    cluster.client.cancel(job)
    assert cluster.client.wait(job).state == "cancelled"
    assert not any(map(is_running, pids.values()))
    with pytest.raises(Refused, match="no longer up"):
        topology.state()


def test_a_device_that_asks_for_a_step_is_told_why_it_cannot_have_one(cluster, tmp_path):
    script = f"env -u CPLANE_BROKER {CPLANE} run true 2>{tmp_path}/said; exec sleep 999"
    up(cluster, tmp_path, device("a", 'kind = "process"', f'command = ["sh", "-c", "{script}"]'))
    assert "a device cannot start a step" in read_when_written(tmp_path / "said")
