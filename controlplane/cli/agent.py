"""`agent`."""

import re

from controlplane import settings
from controlplane.cli.parsing import Parser, checked, count
from controlplane.errors import UsageError
from controlplane_schemas.limits import MAX_CPUS, MAX_GPUS
from controlplane_schemas.names import NODE_NAME, NODE_NAME_RULE
from controlplane_schemas.units import parse_size, parse_time


def _node_name(text: str) -> str:
    if not re.fullmatch(NODE_NAME, text):
        raise UsageError(f"a node's name {NODE_NAME_RULE}")
    return text


def _label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,127}(=[A-Za-z0-9_.:-]{1,127})?", text):
        raise UsageError("write a label as NAME or NAME=VALUE, each of 1 to 127 letters, digits and '_.-:'")
    return text


def node_memory(text: str) -> int:
    if not (mib := parse_size(text)):
        raise UsageError("a node needs some memory; write a size such as 64G")
    return mib


def _port_range(text: str) -> list[int]:
    match = re.fullmatch(r"([0-9]{4,5})[-:]([0-9]{4,5})", text.strip())
    if not (match and 1024 <= int(match[1]) <= int(match[2]) <= 65535):
        raise UsageError("write the ports as FIRST-LAST, from 1024 to 65535")
    return [int(match[1]), int(match[2])]


def agent(words: list[str]) -> int:
    parser = Parser("agent", "Make this machine a node. Its tasks go on if the agent stops, and the next adopts them.")
    add = parser.add_argument
    add("--name", type=checked(_node_name), help="default: that of its node account, or the short host name")
    add("--cpus", type=count(MAX_CPUS), metavar="N", help="default: those that this process may use")
    add("--memory", type=checked(node_memory), metavar="SIZE", help="default: the machine's, or its container's")
    add("--gpus", type=count(MAX_GPUS, 0), metavar="N", help="default: CUDA_VISIBLE_DEVICES, or NVIDIA's devices")
    add("--label", type=checked(_label), action="append", default=[], metavar="K[=V]", help="for -C; may be repeated")
    add("--cgroup", metavar="PATH", help="a cgroup v2 folder that is delegated to it, for memory limits")
    add("--keep-output", type=checked(parse_time), metavar="TIME", help="after a job's end (default: 14d; 0: for ever)")
    add("--run-as", metavar="USER", help="as root: run all tasks as USER, not as their owners")
    add("--allow-user", action="append", default=[], metavar="USER", help="serve this owner too; may be repeated")
    add("--manager-account", metavar="NAME", help="whose orders to take (default: the first manager's)")
    add("--address", metavar="HOST", help="how other nodes reach its ranks (default: as it reaches the broker)")
    add("--interface", metavar="NAME", help="the same, by the network interface")
    add("--port-range", type=checked(_port_range), metavar="A-B", help="the ports that its ranks may listen on")
    add("--drain", type=checked(parse_time), metavar="TIME", help="on SIGTERM, let tasks run this long, then end them")
    add("--supervise", action="store_true", help="run it under a process that restarts it, as in a container")
    parser.add_metrics()
    flags = parser.parse_args(words)
    if flags.supervise:
        from controlplane.daemons.supervisor import supervise

        return supervise([word for word in words if word != "--supervise"])
    from controlplane.daemons.agent import AgentOptions, run_agent

    run_agent(
        settings.load(flags.broker).broker, AgentOptions(*(getattr(flags, name) for name in AgentOptions._fields))
    )
    return 0
