"""`workload`."""

import argparse
import dataclasses
import gc
import importlib
import json
import os
import signal
from collections.abc import Callable
from typing import Any, TypeVar

from controlplane.cli.asking import client_for
from controlplane.cli.parsing import Parser, checked, choose_action, count
from controlplane.cli.policy_flags import parse_classes
from controlplane.cli.progress import counting
from controlplane.cli.terminal import print_json, print_json_list, say, tally
from controlplane.cli.workload_report import dropped_lines, print_summaries, print_what_happened, say_seldom
from controlplane.client.client import Client
from controlplane.scheduling.scheduler import BACKFILL_DEPTH, POLICIES
from controlplane.workloads.additions import add_to_replay
from controlplane.workloads.catalog import Workloads, load_workloads, named_files
from controlplane.workloads.durations import why_unmodelled
from controlplane.workloads.export import export_history
from controlplane.workloads.faults import InvalidWorkload
from controlplane.workloads.model import MAX_NODES
from controlplane.workloads.outcomes import REJECTED
from controlplane.workloads.platform import Platform, parse_bandwidth, parse_flops, parse_latency
from controlplane.workloads.replaying import replay
from controlplane.workloads.results import Results, Summary
from controlplane.workloads.simulation import simulate
from controlplane_agents.runtime.heap import collector_paused
from controlplane_schemas.names import printable
from controlplane_schemas.units import one_of, parse_moment, parse_time, whole_number

_Item = TypeVar("_Item")
_SPEEDS = {
    "flops": (parse_flops, "of a node (1Gf)"),
    "bandwidth": (parse_bandwidth, "of a node's link (125MBps)"),
    "backbone": (parse_bandwidth, "that all links share, or inf (2.25GBps)"),
    "latency": (parse_latency, "from node to node (600us)"),
}


def _several(parse: Callable[[str], _Item]) -> dict[str, Any]:
    """A flag that takes a list, or is repeated."""
    return {"type": checked(lambda text: [*map(parse, text.split(","))]), "action": "extend", "default": []}


def _add_files(parser: Parser) -> None:
    parser.add_argument("files", nargs="+", metavar="[NAME=]FILE", help="Batsim JSON or SWF, plain or gzipped")
    parser.add_json()


def _add_run_flags(parser: Parser) -> None:
    _add_files(parser)
    add = parser.add_argument
    add("--out", metavar="DIR", help="write jobs.csv and schedule.csv there")
    add("--plot", action="store_true", help="draw gantt.png and utilisation.png, in --out or here")
    add("--platform", metavar="FILE", help="a SimGrid file with one <cluster>")
    for name, (parse, meaning) in _SPEEDS.items():
        add(f"--{name}", type=checked(parse), metavar="AMOUNT", help=meaning)


def _prepare(flags: argparse.Namespace) -> tuple[Workloads, Platform]:
    """Whatever would spoil the end of a long run fails now."""
    platform = Platform()
    if flags.platform:
        from controlplane.workloads.simgrid import load_platform

        platform = load_platform(flags.platform)
    speeds = {name: getattr(flags, name) for name in _SPEEDS if getattr(flags, name) is not None}
    if flags.plot:
        importlib.import_module("controlplane.workloads.plots")
    workloads = _load(flags.files)
    if flags.out:
        os.makedirs(flags.out, exist_ok=True)
    return workloads, dataclasses.replace(platform, **speeds)


def _load(files: list[str]) -> Workloads:
    with collector_paused():
        workloads = load_workloads(*files)
        gc.freeze()
    return workloads


def _save(results: Results, flags: argparse.Namespace, subfolder: str = "") -> None:
    folder = os.path.join(flags.out or ".", subfolder)
    if flags.out:
        results.write(folder)
    if flags.plot:
        results.plot(folder)
    if first := next((each for each in results.outcomes if each.state == REJECTED), None):
        say(f"jobs rejected: {results.summary.rejected:,}; the first is {first.job.full_id}: {first.note}")


def _check(parser: Parser, words: list[str]) -> int:
    _add_files(parser)
    flags = parser.parse_intermixed_args(words)
    reports = [_report_on(name, path) for name, path in named_files(flags.files).items()]
    if flags.json:
        print_json_list(reports)
    for report in () if flags.json else reports:
        lines = report["faults"] or [
            "{file}: {jobs:,} jobs and {profiles:,} profiles, for {nodes:,} nodes".format(**report),
            *(f"{report['file']}: note: {note}" for note in report["notes"]),
        ]
        print("\n".join(map(printable, lines)))
    return int(any(report["faults"] for report in reports))


def _report_on(name: str, path: str) -> dict[str, Any]:
    report = {"workload": name, "file": path}
    try:
        workloads = _load([f"{name}={path}"])
    except InvalidWorkload as error:
        return {**report, "faults": error.faults}
    (workload,) = workloads.by_name.values()
    unmodelled = dict.fromkeys(workload.needs[job.profile].unmodelled for job in workloads)
    notes = [why_unmodelled(each, workload.profiles) for each in unmodelled if each is not None]
    if wide := sum(job.size > workloads.nodes for job in workloads):
        notes.append(f"jobs wider than that, which need --nodes: {wide:,}")
    if workloads.dropped:
        notes.append(dropped_lines(workloads.dropped))
    counts = {"jobs": len(workloads), "profiles": len(workload.profiles), "nodes": workloads.nodes}
    return {**report, **counts, "dropped": workloads.dropped, "notes": notes, "faults": []}


def _simulate(parser: Parser, words: list[str]) -> int:
    _add_run_flags(parser)
    add = parser.add_argument
    add("--policy", **_several(one_of(*POLICIES, "all")), metavar="LIST", help=f"of {', '.join(POLICIES)}; or all")
    add(
        "--nodes",
        **_several(whole_number(MAX_NODES)),
        metavar="LIST",
        help="CPUs, for an export (default: the platform's, or the files')",
    )
    add("--class", action="append", default=[], dest="classes", metavar="CLASS", help="as for `cplane serve`")
    depth_help = f"waiting jobs that a pass looks at ({BACKFILL_DEPTH}, as on a cluster; 0: all)"
    add("--backfill-depth", type=count(MAX_NODES, 0), default=BACKFILL_DEPTH, metavar="N", help=depth_help)
    flags = parser.parse_intermixed_args(words)
    classes, depth = parse_classes(flags.classes)[0], flags.backfill_depth or None
    workloads, platform = _prepare(flags)
    policies = dict.fromkeys(POLICIES if "all" in flags.policy else flags.policy or [None])
    sizes = dict.fromkeys(flags.nodes or [platform.nodes])
    summaries = []
    for nodes in sizes:
        for policy in policies:
            sized = dataclasses.replace(platform, nodes=nodes)
            with counting(policy or "simulating") as progress:
                results = simulate(workloads, policy, sized, classes=classes, backfill_depth=depth, progress=progress)
            varied = [results.policy] * (len(policies) > 1) + [str(nodes)] * (len(sizes) > 1)
            _save(results, flags, "-".join(varied))
            summaries.append(results.summary)
            if depth and results.policy != "fcfs" and results.longest_queue > depth:
                seen = f"{results.longest_queue:,} jobs waited at once, and backfill looked at {depth:,}"
                say(f"under {results.policy}, {seen}; --backfill-depth 0 looks at all")
    _show(summaries, flags.json)
    if not flags.json:
        print_what_happened(workloads.recorded_waits)
    return 0


def _show(summaries: list[Summary], as_json: bool) -> None:
    if not as_json:
        print_summaries(summaries)
    elif len(summaries) == 1:
        print_json(summaries[0]._asdict())
    else:
        print_json_list(summary._asdict() for summary in summaries)


def _replay(parser: Parser, words: list[str]) -> int:
    _add_run_flags(parser)
    add = parser.add_argument
    add("--speed", type=float, default=1.0, metavar="X", help="seconds of the workload for each real one (1)")
    add("--linger", type=checked(parse_time), default=0.0, metavar="TIME", help="wait so long for additions at the end")
    flags = parser.parse_intermixed_args(words)
    workloads, platform = _prepare(flags)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    with Client(flags.broker, notify=say_seldom()) as client, counting("replaying") as progress:
        results = replay(client, workloads, flags.speed, platform, linger=flags.linger, progress=progress)
    _save(results, flags)
    _show([results.summary], flags.json)
    return 0


def _exit_on_signal(number: int, _: object) -> None:
    raise SystemExit(128 + number)  # On its way out, the replay cancels its jobs.


def _add(parser: Parser, words: list[str]) -> int:
    add = parser.add_argument
    add("name", metavar="NAME", help="a workload of the replay, such as w0, or a new one")
    add("file", metavar="FILE", help="it needs no nb_res, and may use the workload's profiles")
    add("--replay", metavar="NAME", help="if several are running: the one that has this workload")
    add("--user", help="if several are running: whose")
    parser.add_json()
    flags = parser.parse_intermixed_args(words)
    with client_for(flags) as client:
        added = add_to_replay(client, flags.name, flags.file, replay=flags.replay, user=flags.user)
    if flags.json:
        print_json(added._asdict())
    else:
        print(f"{flags.name}: {added.jobs:,} new jobs and {added.profiles:,} new profiles")
    return 0


def _export(parser: Parser, words: list[str]) -> int:
    add, moment = parser.add_argument, checked(parse_moment)
    add("-S", "--since", type=moment, metavar="WHEN", help="not jobs that ended before: 2h, 30d, today, 2027-03-01")
    add("-E", "--until", type=moment, metavar="WHEN", help="not jobs that were submitted after")
    parser.add_json()
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        exported = export_history(client, flags.since, flags.until)
    jobs = ",\n".join(map(json.dumps, exported.pop("jobs")))
    profiles = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in exported.pop("profiles").items())
    print(f'{json.dumps(exported)[:-1]},\n"jobs": [\n{jobs}\n],\n"profiles": {{\n{profiles}\n}}}}')
    if exported["left_out"]:
        say(f"left out: {tally(exported['left_out'])}")
    return 0


_ACTIONS: dict[str, tuple[Callable[[Parser, list[str]], int], str, str]] = {
    "check": (_check, "FILE...", "report every fault of the files"),
    "simulate": (_simulate, "FILE...", "schedule them in virtual time, as a cluster would"),
    "replay": (_replay, "FILE...", "run them as real processes on the cluster"),
    "add": (_add, "NAME FILE", "give more jobs and profiles to a replay that is running"),
    "export": (_export, "", "print the cluster's history as a workload"),
}


def workload(words: list[str]) -> int:
    summaries = {name: (operands, summary) for name, (_, operands, summary) in _ACTIONS.items()}
    action, parser, rest = choose_action("workload", "Try a workload, in virtual time or for real.", summaries, words)
    try:
        return _ACTIONS[action][0](parser, rest)
    except InvalidWorkload as error:
        say(str(error))
        return 1
