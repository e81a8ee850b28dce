"""`local start` and `local stop`."""

import argparse
import contextlib
import os
import signal
import time

from controlplane import settings
from controlplane.cli.agent import node_memory
from controlplane.cli.parsing import Parser, checked, count
from controlplane.cli.terminal import say
from controlplane.client import embedded
from controlplane.client.client import Client
from controlplane.errors import ControlPlaneError, UsageError
from controlplane_agents.runtime.files import load_json, try_lock
from controlplane_schemas.limits import MAX_CPUS, MAX_GPUS

_MOST_NODES = 256
_STOP_SECONDS = 40.0


def local(words: list[str]) -> int:
    parser = Parser("local", "Start or stop the private cluster on this machine. Other commands start it on demand.")
    parser.add_argument("action", choices=("start", "stop"), help="stop cancels its jobs, and keeps its history")
    parser.add_argument("--nodes", type=count(_MOST_NODES), metavar="N", help="pretend to be N nodes (default: 1)")
    parser.add_argument("--cpus", type=count(MAX_CPUS), metavar="N", help="on each node (default: the machine's)")
    parser.add_argument("--memory", type=checked(node_memory), metavar="SIZE", help="the same for memory")
    parser.add_argument("--gpus", type=count(MAX_GPUS, 0), metavar="N", help="the same for GPUs")
    if words[:1] == ["status"]:
        parser.error("there is no `local status`; did you mean `cplane status`?")
    flags = parser.parse_args(words)
    if flags.action == "start":
        _start(flags)
    elif flags.nodes or flags.cpus or flags.memory or flags.gpus is not None:
        parser.error("--nodes, --cpus, --memory and --gpus are for `start`")
    else:
        _stop()
    return 0


def _start(flags: argparse.Namespace) -> None:
    from controlplane_agents.agent.hardware import detect

    try:
        detect(flags.cpus, flags.memory, flags.gpus)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if line := embedded.connect():
        line.close()
        shape = load_json(os.path.join(embedded.folder(), embedded.SHAPE)) or {}
        with Client(embedded.address()) as client:
            nodes, busy = client.nodes(), client.status().jobs
        same = flags.memory in (None, shape.get("memory")) and flags.gpus in (None, shape.get("gpus"))
        if same and flags.nodes in (None, len(nodes)) and all(flags.cpus in (None, node.cpus) for node in nodes):
            say("the embedded cluster is already running")
            return
        if busy:
            raise ControlPlaneError(
                "the embedded cluster has jobs; wait for them, or end them with `cplane local stop`"
            )
        _stop()
    sizes = ("" if size is None else str(size) for size in (flags.cpus, flags.memory, flags.gpus))
    embedded.connect_or_start(say, str(flags.nodes or 1), *sizes).close()
    if settings.load(flags.broker).broker:
        say("a broker is set, so other commands will use that and not the embedded cluster")


def _stop() -> None:
    folder = embedded.folder()
    lock = os.path.join(folder, "lock")
    if not embedded.connect():
        # Its socket outlives it only if it was killed. Then its tasks may be running, and only it can end them.
        if not os.path.exists(os.path.join(folder, embedded.SOCKET)):
            say("the embedded cluster is not running")
            return
        embedded.connect_or_start(lambda _: None)
    with contextlib.suppress(ProcessLookupError):
        os.kill(load_json(lock), signal.SIGTERM)
    give_up = time.monotonic() + _STOP_SECONDS
    while (held := try_lock(lock)) is None:
        if time.monotonic() > give_up:
            raise ControlPlaneError(f"the embedded cluster has not stopped; see {os.path.join(folder, embedded.LOG)}")
        time.sleep(0.01)
    os.close(held)
