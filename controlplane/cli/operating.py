"""`drain`, `resume`, `reservation` and `log-level`."""

from controlplane.cli.asking import ask_for_each, client_for
from controlplane.cli.parsing import Parser, checked, count, short_text
from controlplane.cli.terminal import clock, print_json_list, print_table
from controlplane.client.results import Reservation
from controlplane_schemas.limits import MAX_NODES
from controlplane_schemas.units import one_of, parse_nodelist, parse_time


def _node_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("nodes", nargs="+", type=checked(parse_nodelist), metavar="NODE", help="a, or n[1-4]")
    return parser


def drain(words: list[str]) -> int:
    parser = _node_parser("drain", "Give nodes no new work. What runs there goes on.")
    parser.add_argument("--reason", type=short_text, metavar="TEXT", help="for `cplane nodes` to show")
    flags = parser.parse_intermixed_args(words)
    request = {"type": "node.drain", **({"reason": flags.reason} if flags.reason else {})}
    return ask_for_each(flags, [{**request, "node": node} for listed in flags.nodes for node in listed])


def resume(words: list[str]) -> int:
    flags = _node_parser("resume", "Give drained nodes work again.").parse_intermixed_args(words)
    return ask_for_each(flags, [{"type": "node.resume", "node": node} for listed in flags.nodes for node in listed])


def _reservation_row(found: Reservation) -> tuple[str, ...]:
    until = "-" if found.until is None else clock(found.until)
    return found.name, ",".join(found.users), clock(found.since), until, ",".join(found.nodes)


def reservation(words: list[str]) -> int:
    usage = "cplane reservation create NAME [-N N | -w LIST] [--users LIST] [-t TIME] | list | delete NAME"
    parser = Parser("reservation", "Set whole nodes aside. Jobs get them with --reservation NAME.", usage)
    add = parser.add_argument
    add("action", nargs="?", choices=["create", "list", "delete"], default="list")
    add("name", nargs="?", metavar="NAME")
    add("-N", "--nodes", type=count(MAX_NODES), metavar="N", help="this many of the least busy (default: 1)")
    add("-w", "--nodelist", type=checked(parse_nodelist), metavar="LIST", help="these nodes")
    add("-u", "--users", "--user", default="", metavar="LIST", help="who may use them (default: you)")
    add("-t", "--time", type=checked(parse_time), metavar="TIME", help="for how long (default: until it is deleted)")
    parser.add_json()
    flags = parser.parse_intermixed_args(words)
    if (flags.action == "list") != (flags.name is None):
        parser.error("list takes no name" if flags.name else "name the reservation")
    if flags.nodes and flags.nodelist:
        parser.error("give either a number of nodes or a list")
    with client_for(flags) as client:
        if flags.action == "delete":
            client.delete_reservation(flags.name)
            return 0
        if flags.action == "create":
            users = flags.users.replace(",", " ").split()
            client.create_reservation(flags.name, flags.nodelist or flags.nodes or 1, users, flags.time)
        found = [each for each in client.reservations() if flags.name in (None, each.name)]
    if flags.json:
        print_json_list(each._asdict() for each in found)
    else:
        print_table(("NAME", "USERS", "SINCE", "UNTIL", "NODES"), map(_reservation_row, found))
    return 0


def log_level(words: list[str]) -> int:
    parser = Parser("log-level", "Print how much a running component logs, or set it until the component restarts.")
    parser.add_argument("component", metavar="COMPONENT", help="manager, controller, gateway or a node's name")
    levels = ("debug", "info", "warning", "error")
    parser.add_argument("level", nargs="?", type=checked(one_of(*levels)), metavar="LEVEL", help=", ".join(levels))
    flags = parser.parse_intermixed_args(words)
    with client_for(flags) as client:
        print(client.log_level(flags.component, flags.level))
    return 0
