"""`topo`."""

import argparse
import contextlib
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from controlplane.cli import progress
from controlplane.cli.asking import client_for, onlooker_for
from controlplane.cli.logs import print_output
from controlplane.cli.parsing import Parser, checked, choose_action
from controlplane.cli.terminal import print_json, print_json_list, print_table, say, tally
from controlplane.client.client import Client
from controlplane.client.topologies import (
    OperationFailed,
    Topologies,
    Topology,
    TopologyInfo,
    TopologyState,
    UpdatePlan,
)
from controlplane.errors import Refused, Unreachable
from controlplane_schemas.limits import MAX_SECONDS
from controlplane_schemas.names import printable
from controlplane_schemas.spelling import did_you_mean
from controlplane_schemas.states import ERROR, EXITING, IDLE, READY, RUNNING
from controlplane_schemas.units import parse_assignment, parse_time

_PATHS_SHOWN = 10
_KEYS_CHECKED = 10
_STATE_SECONDS = 2.0
_GOALS = {"up": IDLE, "configure": READY, "start": RUNNING, "stop": READY, "reset": IDLE, "down": EXITING}
_ACTIONS = {
    "check": ("FILE", "var draw", "validate and expand a file, without starting anything"),
    "up": ("FILE", "var up timeout", "launch it; its devices rest in IDLE"),
    "configure": ("NAME", "select timeout", "take devices to READY"),
    "start": ("NAME", "select timeout", "take devices to RUNNING"),
    "stop": ("NAME", "select timeout", "stop the sources, let the rest drain, and stop those"),
    "reset": ("NAME", "select timeout", "take devices back to IDLE"),
    "restart": ("NAME", "select timeout", "start failed devices anew, and bring them level with the others"),
    "transition": ("NAME TRANSITION", "select timeout", "make one transition"),
    "update": ("NAME FILE", "var dry timeout", "change it to a new file, leaving unchanged devices alone"),
    "down": ("NAME", "timeout", "end it"),
    "state": ("NAME", "select watch", "print the state of each device"),
    "get": ("NAME [KEY]", "select", "print properties"),
    "set": ("NAME K=V...", "select", "set properties"),
    "logs": ("NAME", "select follow", "print the devices' output"),
    "list": ("", "", "list the topologies that are up"),
}


def _add_arguments(parser: Parser, action: str) -> None:
    operands, flags, _ = _ACTIONS[action]
    add, wanted = parser.add_argument, flags.split()
    for operand in operands.split():
        repeats: dict[str, Any] = {"nargs": "?"} if "[" in operand else {"nargs": "+"} if "..." in operand else {}
        add(re.sub(r"\W", "", operand).lower(), metavar=operand.strip("[]."), **repeats)
    if "select" in wanted:
        add("--select", metavar="REGEX", help="only the devices whose whole path matches")
    if "timeout" in wanted:
        add("--timeout", type=checked(parse_time), default="30s", metavar="TIME", help="for all steps (default: 30s)")
    if "var" in wanted:
        add("--var", type=checked(parse_assignment), action="append", default=[], metavar="K=V", help="set a variable")
    if "draw" in wanted:
        add("--draw", nargs="?", const="text", choices=("text", "dot"), help="print the graph")
    if "up" in wanted:
        add("--name", help="default: the one in the file")
        add("--group", help="members of this Unix group may control it too")
        add("-O", "--overcommit", action="store_true", help="run even with too few free CPUs")
    if "dry" in wanted:
        add("--dry-run", action="store_true", help="only say what would be interrupted")
    if "watch" in wanted:
        add("--watch", action="store_true", help="print each change; with --json, one object a line")
    if "follow" in wanted:
        add("-f", "--follow", action="store_true", help="go on until it is down")
    else:
        parser.add_json()


def topo(words: list[str]) -> int:
    summaries = {name: (operands, summary) for name, (operands, _, summary) in _ACTIONS.items()}
    action, parser, rest = choose_action("topo", "Run a graph of devices through their states.", summaries, words)
    _add_arguments(parser, action)
    flags = parser.parse_intermixed_args(rest)
    flags.variables = {name: value for each in getattr(flags, "var", ()) for name, value in each.items()}
    flags.timeout = getattr(flags, "timeout", 0) or MAX_SECONDS
    if action == "check":
        return _check(flags)
    with client_for(flags) as client:
        return _HANDLERS[action](client, flags) if action in _HANDLERS else _drive(client, action, flags)


def _check(flags: argparse.Namespace) -> int:
    from controlplane.topology.drawing import draw

    name, members, notes = Topologies.check(flags.file, flags.variables)
    programs = dict.fromkeys(member["argv"][0] for member in members if member["argv"])
    missing = [each for each in programs if ("/" in each or each.endswith(".py")) and not os.path.exists(each)]
    for note in [*notes, *([f"not found on this machine: {_some(missing)}"] if missing else ())]:
        say(note)
    cpus, links = sum(member["cpus"] for member in members), {each["link"] for m in members for each in m["sockets"]}
    if flags.json:
        print_json({"name": name, "tasks": len(members), "cpus": cpus, "notes": notes, "devices": members})
    elif flags.draw:
        print("\n".join(map(printable, draw(members, flags.draw).splitlines())))
    else:
        print(printable(f"{name}: {len(members):,} tasks, {cpus:,} CPUs, {len(links):,} links"))
    return 0


def _info_json(info: TopologyInfo) -> dict[str, Any]:
    return {**info._asdict(), "last_command": info.last_command and info.last_command._asdict()}


def _state_json(state: TopologyState) -> dict[str, Any]:
    devices = [device._asdict() for device in state.devices]
    return {**_info_json(state.info), "state": state.state, "devices": devices, "undelivered": state.undelivered}


def _counts(state: TopologyState) -> Counter[str]:
    return Counter("ignored" if device.ignored else device.state for device in state.devices)


def _summary(state: TopologyState) -> str:
    return printable(f"{state.info.name}: {state.state} ({tally(_counts(state))})")


def _some(paths: list[str]) -> str:
    more = len(paths) - _PATHS_SHOWN
    return ", ".join(paths[:_PATHS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _plan_lines(plan: UpdatePlan) -> list[str]:
    effects = (("interrupts", plan.changed), ("removes", plan.removed), ("adds", plan.added))
    return [f"the update {verb} {_some(paths)}" for verb, paths in effects if paths] or ["the update changes nothing"]


def _drive(client: Client, action: str, flags: argparse.Namespace) -> int:
    if action == "up":
        topology = client.topologies.create(flags.file, flags.name, flags.group, flags.variables, flags.overcommit)
    else:
        topology = client.topologies[flags.name]
    if action == "update" and flags.dry_run:
        plan = topology.plan(flags.file, flags.variables)
        print_json(plan._asdict()) if flags.json else print("\n".join(map(printable, _plan_lines(plan))))
        return 0
    began, select = time.monotonic(), getattr(flags, "select", None)
    watched = onlooker_for(flags.broker).topologies[topology.name]
    try:
        with progress.polling(lambda: progress.of_devices(action, _counts(watched.state(select)), _GOALS.get(action))):
            if action == "update":
                state = topology.update(
                    flags.file, flags.variables, flags.timeout, lambda p: say("\n".join(_plan_lines(p)))
                )
            elif action == "transition":
                state = topology.transition(flags.transition, select, flags.timeout)
            else:
                state = topology.drive(action, select, flags.timeout)
    except KeyboardInterrupt:
        left = max(0, round(began + flags.timeout - time.monotonic()))
        remedy = "" if action == "down" else "; until it ends, only `cplane topo down` can cut in"
        say(f"the {action} of {topology.name} goes on in the controller, for up to {left:,} s more{remedy}")
        raise
    except OperationFailed as failure:
        if flags.json:
            print_json(_state_json(failure.state))
        say(f"{failure}\nthe topology is still up; see `cplane topo state` and `cplane topo logs`")
        if failure.state.state == ERROR and action != "restart":
            say(f"`cplane topo restart {topology.name}` starts the devices that have failed anew")
        return 1
    for link, count in state.undelivered.items():
        say(f"{count:,} messages on {link} were sent and not received")
    if action == "down" and state.state == ERROR:
        say(f"{topology.name} is down; the devices in ERROR had failed")
    if state.remark:
        say(state.remark)
    print_json(_state_json(state)) if flags.json else print(_summary(state))
    return 0


def _state(client: Client, flags: argparse.Namespace) -> int:
    topology = client.topologies[flags.name]
    state = topology.state(flags.select)
    if flags.watch:
        paths = {device.path for device in state.devices}
        for change in (each for each in topology.watch() if each.path in paths or not flags.select):
            line = printable(f"{change.path}: {change.last} -> {change.current}  {change.reason}".rstrip())
            print_json(change._asdict()) if flags.json else print(line)
            sys.stdout.flush()
    elif flags.json:
        print_json(_state_json(state))
    else:
        print(_summary(state))
        rows = ((d.path, d.state + " (ignored)" * d.ignored, d.node, d.reason) for d in state.devices)
        print_table(("PATH", "STATE", "NODE", "REASON"), rows)
    return 0


def _get(client: Client, flags: argparse.Namespace) -> int:
    found = client.topologies[flags.name].get(flags.key, flags.select)
    if flags.json:
        print_json(found)
    elif flags.key and not found:
        say(f"no device has the property {flags.key}")
    else:
        print_table(("PATH", "KEY", "VALUE"), ((path, *pair) for path, own in found.items() for pair in own.items()))
    return int(bool(flags.key) and not found)


def _set(client: Client, flags: argparse.Namespace) -> int:
    changes = {name: value for text in flags.kv for name, value in parse_assignment(text).items()}
    topology = client.topologies[flags.name]
    notes = list(_notes_on_new_keys(topology, list(changes), flags.select))
    topology.set(changes, flags.select)
    for note in notes:
        say(note)
    return 0


def _notes_on_new_keys(topology: Topology, keys: list[str], select: str | None) -> Iterator[str]:
    """A device may well read a property that it was never given, so a new key is no error."""
    with contextlib.suppress(Refused):
        new = [key for key in keys[:_KEYS_CHECKED] if not topology.get(key, select)]
        known = {key for own in topology.get(None, select).values() for key in own} if new else set()
        for key in new:
            yield f"no device had the property {key} until now; {did_you_mean(key, known)}".rstrip("; ")


def _logs(client: Client, flags: argparse.Namespace) -> int:
    job, paths = client.topologies[flags.name].paths(flags.select)
    return print_output(
        client.session, job, None, flags.follow, True, lambda step: paths.get(step, "" if flags.select else f"#{step}")
    )


def _states_of(listed: list[TopologyInfo], broker: str | None) -> dict[str, str]:
    """Those that this user may see, if a controller answers."""
    states = {}
    with contextlib.suppress(Unreachable), onlooker_for(broker, _STATE_SECONDS) as client:
        for info in listed:
            with contextlib.suppress(Refused):
                states[info.name] = client.topologies[info.name].state().state
    return states


def _list(client: Client, flags: argparse.Namespace) -> int:
    if flags.json:
        print_json_list(map(_info_json, client.topologies))
        return 0
    rows, listed = [], list(client.topologies)
    states = _states_of(listed, flags.broker)
    for info in listed:
        last = info.last_command
        ending = last and {True: "", False: ", failed", None: ", under way"}[last.ok]
        rows.append(
            (
                info.name,
                states.get(info.name, "-"),
                info.job,
                info.owner,
                info.tasks,
                f"{last.command} by {last.user}{ending}" if last else "-",
            )
        )
    print_table(("NAME", "STATE", "JOB", "OWNER", "DEVICES", "LAST COMMAND"), rows)
    return 0


_HANDLERS: dict[str, Callable[[Client, argparse.Namespace], int]] = {
    "state": _state,
    "get": _get,
    "set": _set,
    "logs": _logs,
    "list": _list,
}
