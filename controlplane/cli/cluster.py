"""`nodes`, `status` and `events`."""

import sys
from typing import Any

from controlplane.cli.asking import client_for
from controlplane.cli.parsing import Parser, count
from controlplane.cli.terminal import clock, print_json, print_json_list, print_table, size, tally
from controlplane.client.results import ClusterEvent, Node
from controlplane_schemas.limits import MAX_INTEGER
from controlplane_schemas.names import printable


def _node_row(node: Node) -> tuple[object, ...]:
    notes = [f"drained {node.drain_reason}"] if node.drain_reason else []
    notes += [f"reserved as {node.reservation}"] if node.reservation else []
    memory = f"{node.memory_used_mib / 1024:.1f}/{node.memory_mib / 1024:.1f}"
    use = (f"{node.cpus_used}/{node.cpus}", memory, f"{node.gpus_used}/{node.gpus}")
    return node.name, node.state, *use, clock(node.since), ",".join(node.labels) or "-", "; ".join(notes)


def nodes(words: list[str]) -> int:
    parser = Parser("nodes", "List the nodes, or forget one that is not up.", "cplane nodes [--json] [remove NODE]")
    parser.add_argument("action", nargs="?", choices=["remove"], help="the node's tasks count as lost")
    parser.add_argument("node", nargs="?", metavar="NODE")
    parser.add_json()
    flags = parser.parse_intermixed_args(words)
    if flags.action and not flags.node:
        parser.error("name the node to remove")
    with client_for(flags) as client:
        if flags.action:
            client.remove_node(flags.node)
        elif flags.json:
            print_json_list(node._asdict() for node in client.nodes())
        else:
            heading = ("NAME", "STATE", "CPUS", "GIB", "GPUS", "SINCE", "LABELS", "NOTE")
            print_table(heading, map(_node_row, client.nodes()))
    return 0


def _health(component: dict[str, Any]) -> str:
    where = (
        f"; {component['role']} on {component['host']} since {clock(component['since'])}" if component["host"] else ""
    )
    return f"{component['health']}{where}"


def status(words: list[str]) -> int:
    parser = Parser("status", "Sum up the cluster.")
    parser.add_json()
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        found = client.status()
    if flags.json:
        print_json(found._asdict())
        return 0
    facts = [
        ("cluster", found.cluster),
        *((component["kind"], _health(component)) for component in found.components),
        ("journal", f"{found.journal_seq} entries, epoch {found.epoch}"),
        ("policy", found.policy),
        ("nodes", tally(found.nodes)),
        ("CPUs", f"{found.cpus_used} of {found.cpus} in use"),
        ("memory", f"{size(found.memory_used_mib)} of {size(found.memory_mib)} given out"),
        *([("GPUs", f"{found.gpus_used} of {found.gpus} in use")] if found.gpus else ()),
        ("jobs", tally(found.jobs)),
        ("invalid events", found.invalid_events),
    ]
    print_table((), facts)
    return 0


def _event_json(event: ClusterEvent) -> dict[str, Any]:
    return {"seq": event.seq, "time": event.time, "type": event.type, **event.details}


def events(words: list[str]) -> int:
    parser = Parser("events", "Print what has happened to jobs, nodes and daemons, oldest first.")
    parser.add_argument("-f", "--follow", action="store_true", help="go on; with --json, one object a line")
    parser.add_argument("--job", metavar="ID", help="only this job's")
    parser.add_argument("--last", type=count(MAX_INTEGER, 0), metavar="N", help="start with the newest N")
    parser.add_json()
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        found = client.events(flags.job, flags.follow, flags.last)
        if flags.json and not flags.follow:
            print_json_list(map(_event_json, found))
            return 0
        for event in found:
            if flags.json:
                print_json(_event_json(event))
            else:
                details = " ".join(f"{name}={value}" for name, value in event.details.items())
                print(printable(f"{clock(event.time)}  {event.type:<18}  {details}"))
            if flags.follow:
                sys.stdout.flush()
    return 0
