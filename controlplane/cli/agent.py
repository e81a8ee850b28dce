"""`agent`."""

import re

from controlplane import settings
from controlplane.cli.parsing import Parser, checked, count
from controlplane.errors import UsageError
from controlplane_schemas.limits import MAX_CPUS
from controlplane_schemas.names import NODE_NAME, NODE_NAME_RULE


def _node_name(text: str) -> str:
    if not re.fullmatch(NODE_NAME, text):
        raise UsageError(f"a node's name {NODE_NAME_RULE}")
    return text


def _port_range(text: str) -> list[int]:
    match = re.fullmatch(r"([0-9]{4,5})[-:]([0-9]{4,5})", text.strip())
    if not (match and 1024 <= int(match[1]) <= int(match[2]) <= 65535):
        raise UsageError("write the ports as FIRST-LAST, from 1024 to 65535")
    return [int(match[1]), int(match[2])]


def agent(words: list[str]) -> int:
    parser = Parser("agent", "Make this machine a node. Its tasks go on if the agent stops, and the next adopts them.")
    add = parser.add_argument
    add("--name", type=checked(_node_name), help="default: the short host name")
    add("--cpus", type=count(MAX_CPUS), metavar="N", help="default: those that this process may use")
    add("--run-as", metavar="USER", help="as root: run all tasks as USER, not as their owners")
    add("--allow-user", action="append", default=[], metavar="USER", help="serve this owner too; may be repeated")
    add("--manager-account", metavar="NAME", help="whose orders to take (default: the first manager's)")
    add("--address", metavar="HOST", help="how other nodes reach its ranks (default: as it reaches the broker)")
    add("--interface", metavar="NAME", help="the same, by the network interface")
    add("--port-range", type=checked(_port_range), metavar="A-B", help="the ports that its ranks may listen on")
    flags = parser.parse_args(words)
    from controlplane.daemons.agent import AgentOptions, run_agent

    run_agent(
        settings.load(flags.broker).broker, AgentOptions(*(getattr(flags, name) for name in AgentOptions._fields))
    )
    return 0
