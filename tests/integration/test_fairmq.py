"""FairMQ programs in real topologies: a stand-in, and the real ones from the folder CPLANE_TEST_FAIRMQ."""

import json
import os
import re
import socket
import sys

import pytest

from controlplane import Refused
from support import fairmq_standin
from support.broker import wait_until

COUNTER = """
from controlplane import Device

class Counter(Device):
    def run(self):
        while True:
            self.properties["size"] = len(self.channels["data"].receive())
            self.properties["count"] = int(self.properties.get("count", 0)) + 1

Counter().serve()
"""
SLOW_SOURCE = {"msg-size": 8, "msg-rate": 2000}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


class Bench:
    def __init__(self, cluster, folder, programs):
        self.cluster, self.folder, self.programs = cluster, folder, programs
        self.topology = cluster.client.topologies[folder.name]

    def device(self, role, channels, *words, wrapper=(), **more):
        program = (
            [f"{self.programs}/fairmq-{role}"] if self.programs else [sys.executable, fairmq_standin.__file__, role]
        )
        return {"kind": "fairmq", "command": [*wrapper, *program, *map(str, words)], "channels": channels, **more}

    def counter(self, channel):
        (self.folder / "counter.py").write_text(COUNTER)
        return {"command": "counter.py", "channels": {"data": channel}}

    def write(self, **devices):
        for device in devices.values():  # So that the cluster knows these processes as its own.
            device.setdefault("env", {})["CPLANE_HOME"] = str(self.cluster.home)
        file = self.folder / "topology.toml"
        file.write_text("[devices]\n" + "".join(f"{name} = {toml(each)}\n" for name, each in devices.items()))
        return file

    def up(self, **devices):
        return self.cluster.client.topologies.up(self.write(**devices), self.topology.name)

    def get(self, path, key):
        return self.topology.get(key, path).get(path, {}).get(key)

    def log(self, path):
        return b"".join(output.data for output in self.topology.logs(path)).decode()

    def logged(self, path, pattern, times=1):
        return wait_until(lambda: re.findall(pattern, self.log(path))[times - 1 :], f"{pattern} from {path}")[0]

    def device_state(self, path):
        return self.topology.state(path).devices[0]

    def programs_running(self):
        started = self.cluster.processes("--control=interactive")
        return [process for process in started if "--print-options" not in process.cmdline()]


@pytest.fixture(params=["standin", "real"])
def bench(request, cluster, tmp_path):
    programs = request.param == "real" and os.environ.get("CPLANE_TEST_FAIRMQ")
    if request.param == "real" and not programs:
        pytest.skip("CPLANE_TEST_FAIRMQ does not name a folder with FairMQ's programs")
    made = Bench(cluster, tmp_path, programs and os.path.abspath(programs))
    yield made
    made.topology.down()
    wait_until(lambda: not made.programs_running(), "the programs to end")


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_a_sender_is_stopped_while_its_receiver_is_replaced_and_no_message_is_lost(bench):
    topology = bench.up(
        sampler=bench.device("bsampler", {"data": "push bind"}, properties=SLOW_SOURCE),
        proxy=bench.device(
            "proxy", {"data": "pull connect", "out": "push bind"}, "--in-channel", "data", "--out-channel", "out"
        ),
        sink=bench.counter({"type": "pull", "method": "connect", "link": "out"}),
    )
    topology.configure()
    topology.start()
    wait_until(lambda: int(bench.get("sink", "count") or 0) > 50, "messages")
    assert topology.restart("proxy").state == "RUNNING"
    first = int(bench.logged("sampler", r"Done (\d+) iterations"))
    wait_until(lambda: int(bench.get("sink", "count")) > first + 50, "more messages")
    topology.stop()
    assert int(bench.get("sink", "count")) == int(bench.logged("sampler", r"Done (\d+) iterations", 2))


def test_every_message_passes_a_proxy_to_a_python_device_in_each_cycle(bench):
    topology = bench.up(
        sampler=bench.device("bsampler", {"data": "push bind"}, properties=SLOW_SOURCE),
        proxy=bench.device(
            "proxy", {"data": "pull connect", "out": "push bind"}, "--in-channel", "data", "--out-channel", "out"
        ),
        sink=bench.counter({"type": "pull", "method": "connect", "link": "out"}),
    )
    sent, processes = 0, set()
    for cycle in (1, 2, 3):
        assert topology.configure().state == "READY"
        processes |= {process.pid for process in bench.programs_running()}
        assert topology.start().state == "RUNNING"
        wait_until(lambda: int(bench.get("sink", "count") or 0) > sent + 50, "messages")  # noqa: B023
        assert topology.stop().state == "READY"
        sent = int(bench.logged("sampler", r"Done (\d+) iterations", cycle))
        assert int(bench.get("sink", "count")) == sent
        assert topology.reset().state == "IDLE"
    assert len(processes) == 2


def test_a_stop_at_full_speed_loses_nothing_whatever_the_logging_options(bench):
    hostile = ("--control", "static", "--color=true", "--log-to-file", "log", "--verbosity", "verylow", "--id", "mine")
    topology = bench.up(
        sampler=bench.device("bsampler", {"data-in": "push connect"}, "--msg-size=64", "--out-channel=data-in"),
        proxy=bench.device(
            "proxy", {"data-in": "pull bind", "data-out": "push connect"}, *hostile, env={"FAIRMQ_SEVERITY": "error"}
        ),
        sink=bench.device("sink", {"data-out": "pull bind"}, "--in-channel=data-out"),
    )
    topology.configure()
    topology.start()
    topology.stop()
    sent = int(bench.logged("sampler", r"Done (\d+) iterations"))
    assert int(bench.logged("sink", r"Received (\d+) messages")) == sent > 0
    assert bench.get("proxy", "id") == "mine"
    assert "ignoring --log-to-file" in bench.log("proxy")
    assert "[STATE]" not in bench.log("proxy")


def test_a_publisher_sends_nothing_before_the_start_and_may_end_its_own_run(bench):
    topology = bench.up(
        sampler=bench.device("bsampler", {"data": "pub bind"}, "--msg-size", 8, "--max-iterations", 99),
        sink=bench.counter("sub connect"),
    )
    topology.configure()
    topology.reset()
    assert not bench.programs_running()
    topology.configure()
    topology.transition("RESET TASK")
    topology.transition("INIT TASK")
    topology.start("sink")
    assert "RUNNING" not in bench.log("sampler")
    topology.start("sampler")
    wait_until(lambda: bench.get("sink", "count") == "100", "every message")
    wait_until(lambda: bench.device_state("sampler").state == "READY", "the run to end")


def test_a_property_is_set_for_real_or_refused(bench):
    topology = bench.up(
        sampler=bench.device("bsampler", {"data": "push bind"}, "--msg-size", 3, "--msg-rate", 100),
        sink=bench.counter("pull connect"),
    )
    assert (bench.get("sampler", "msg-size"), bench.get("sampler", "out-channel")) == ("3", "data")
    for key, value, reason in [
        ("msg-size", "big", "'big'.* is invalid"),
        ("msg-sise", "1", "has no option --msg-sise"),
        ("control", "static", "the topology drives"),
        ("chans.data.0.type", "pub", "fixed by its topology"),
    ]:
        with pytest.raises(Refused, match=reason):
            topology.set({key: value}, "sampler")
    for size in ("5", "7"):
        topology.set({"msg-size": size}, "sampler")
        topology.configure()
        with pytest.raises(Refused, match="only before it is configured"):
            topology.set({"msg-size": 9}, "sampler")
        topology.start()
        wait_until(lambda: bench.get("sink", "size") == size, "messages of the new size")  # noqa: B023
        assert bench.get("sampler", "msg-size") == size
        topology.stop()
        topology.reset()


def test_a_start_fails_for_want_of_a_channel(bench, tmp_path):
    topology = bench.up(sink=bench.device("sink", {"wrong": f"pull bind ipc://{tmp_path}/s"}, "--severity", "nolog"))
    topology.configure()
    with pytest.raises(Refused, match=r"'data\[0\]' does not exist"):
        topology.start()
    assert topology.state().state == "ERROR"


def test_a_busy_port_fails_the_bind(bench, busy_port):
    address = f"tcp://127.0.0.1:{busy_port}"
    channel = {"type": "pull", "method": "bind", "address": address, "autoBind": True}
    topology = bench.up(sink=bench.device("sink", {"data": channel}))
    with pytest.raises(Refused, match=f"failed to attach channel .*{address}"):
        topology.configure()


def test_a_program_that_dies_at_rest_is_reported_and_can_be_restarted(bench):
    topology = bench.up(
        sampler=bench.device("bsampler", {"data": "push bind"}, properties=SLOW_SOURCE),
        sink=bench.counter("pull connect"),
    )
    topology.configure()
    (program,) = bench.programs_running()
    program.kill()
    wait_until(lambda: "killed by signal 9" in bench.device_state("sampler").reason, "the report")
    assert topology.restart().state == "READY"
    topology.start()
    wait_until(lambda: bench.get("sink", "count"), "messages")


def test_what_cannot_work_is_refused_with_its_reason(bench, tmp_path):
    def sink(name, **more):
        return bench.device("sink", {"data": f"pull bind ipc://{tmp_path}/{name}"}, expendable=True, **more)

    topology = bench.up(
        script=sink("a", env={"CPLANE_ENV_SCRIPT": "absent.sh"}),
        unknown=sink("b", properties={"colour": "red"}),
        piped=sink("c", wrapper=["sh", "-c", '"$@" | cat', "-"]),
        redirected=sink("d", wrapper=["sh", "-c", 'case "$*" in *print*) "$@";; *) "$@" >log;; esac', "-"]),
        wrapped=sink("e", wrapper=["sh", "-c", '"$@"; exit', "-"]) | {"expendable": False},
    )
    topology.configure()
    reasons = {device.path: device.reason for device in topology.start().devices}
    assert "script absent.sh is missing" in reasons["script"]
    assert "has no option --colour" in reasons["unknown"]
    assert "cannot be held back" in reasons["piped"]
    assert "cannot be held back" in reasons["redirected"]
    assert bench.device_state("wrapped").state == "RUNNING"
