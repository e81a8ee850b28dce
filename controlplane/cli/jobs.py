"""`wait`, `jobs`, `show`, `cancel` and `signal`."""

import itertools
import shlex
import time
from collections.abc import Iterator
from typing import Any

from controlplane.cli.attach import outcome
from controlplane.cli.parsing import Parser, checked, client_for
from controlplane.cli.terminal import clock, duration, print_json, print_json_list, print_table, say, tally
from controlplane.client.client import target
from controlplane.client.results import Job, JobDetail
from controlplane.client.waiting import wait_for
from controlplane.errors import Refused
from controlplane.units import parse_signal

_NODES_SHOWN = 3
_LONGEST_NAME = 32
_FAILURES_SHOWN = 20


def job_json(job: Job) -> dict[str, Any]:
    return {"index" if name == "element" else name: value for name, value in job._asdict().items()}


def wait(words: list[str]) -> int:
    parser = Parser("wait", "Wait for jobs to end. The exit code is that of the first listed job that failed.")
    parser.add_argument("jobs", nargs="*", metavar="ID")
    parser.add_argument("--all", action="store_true", help="all of your jobs that have not ended yet")
    parser.add_json()
    flags = parser.parse_intermixed_args(words)
    if bool(flags.jobs) == flags.all:
        parser.error("give either job ids or --all")
    with client_for(flags) as client:
        ended = client.wait_many(flags.jobs)
        while flags.all and (live := client.jobs(own=True)):
            ended += wait_for(client.session, [target(job.id) for job in live], known=True)
    if flags.json:
        print_json_list(map(job_json, ended))
    failed = [job for job in ended if job.state != "completed"]
    codes = [outcome(job) for job in failed[:_FAILURES_SHOWN]]
    if len(failed) > len(codes):
        say(f"{len(failed) - len(codes)} more did not complete; see `cplane jobs --all`")
    return codes[0] if codes else 0


def _elapsed(job: Job) -> str:
    return "-" if job.started is None else duration((job.ended or time.time()) - job.started)


def _row(job: Job) -> list[object]:
    more = len(job.nodes) - _NODES_SHOWN
    nodes = ",".join(job.nodes[:_NODES_SHOWN]) + (f",+{more}" if more > 0 else "")
    note = tally(job.elements) if job.elements and job.state != "pending" else job.message
    name = job.name if len(job.name) <= _LONGEST_NAME else job.name[: _LONGEST_NAME - 3] + "..."
    return [job.id, name, job.owner, job.state, job.ntasks, _elapsed(job), nodes or "-", note]


def jobs(words: list[str]) -> int:
    parser = Parser("jobs", "List the jobs that are pending or running.")
    parser.add_argument("-a", "--all", action="store_true", help="and those that have ended")
    parser.add_argument("--me", action="store_true", help="only your own")
    parser.add_json()
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        found = client.iter_jobs(flags.all, flags.me)
        if flags.json:
            print_json_list(map(job_json, found))
        else:
            print_table(("ID", "NAME", "OWNER", "STATE", "TASKS", "TIME", "NODES", "NOTE"), map(_row, found))
    return 0


def _facts(detail: JobDetail) -> Iterator[tuple[str, object]]:
    job, spec = detail.job, detail.spec or {}
    yield from (("job", job.label), ("name", job.name), ("owner", job.owner), ("state", job.state))
    if job.reason != job.state or job.message:
        yield "reason", f"{job.reason}: {job.message}" if job.message else job.reason
    if job.exit_code is not None:
        yield "exit code", job.exit_code
    if job.elements:
        yield "elements", tally(job.elements)
    yield from (("command", shlex.join(program["argv"])) for program in spec.get("programs", ()))
    shown = {"cwd": "folder", "array": "array", "output": "output", "error": "error", "cpus_per_task": "CPUs a task"}
    yield from ((label, spec[name]) for name, label in shown.items() if name in spec)
    if "time_limit" in spec:
        yield "time limit", duration(spec["time_limit"])
    yield "tasks", job.ntasks
    for label, moment in (("submitted", job.submitted), ("started", job.started), ("ended", job.ended)):
        if moment is not None:
            yield label, clock(moment)
    if job.started is not None:
        yield from (("elapsed", _elapsed(job)), ("nodes", ",".join(job.nodes)))


def show(words: list[str]) -> int:
    parser = Parser("show", "Say what a job is, what it waits for, or why it ended.")
    parser.add_argument("job", metavar="ID")
    parser.add_json()
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        detail = client.show(flags.job)
    if flags.json:
        print_json({**job_json(detail.job), "spec": detail.spec, "tasks": [task._asdict() for task in detail.tasks]})
        return 0
    print_table((), _facts(detail))
    if len(detail.tasks) > 1:
        print()
        rows = []
        for (step, node, code), group in itertools.groupby(detail.tasks, lambda t: (t.step, t.node, t.exit_code)):
            ranks = [task.rank for task in group]
            rows.append(
                (step, f"{ranks[0]}-{ranks[-1]}" if ranks[1:] else ranks[0], node, "-" if code is None else code)
            )
        print_table(("STEP", "RANKS", "NODE", "EXIT"), rows)
    return 0


def cancel(words: list[str]) -> int:
    parser = Parser("cancel", "End jobs. Their tasks get SIGTERM, and SIGKILL 5 s later.")
    parser.add_argument("jobs", nargs="+", metavar="ID")
    parser.add_argument("-s", "--signal", type=checked(parse_signal), default="TERM", help="send this first instead")
    flags = parser.parse_intermixed_args(words)
    requests = [{"type": "job.cancel", **target(job), "signal": flags.signal} for job in flags.jobs]
    code = 0
    with client_for(flags) as client:
        for call in client.session.complete(requests):
            try:
                call.result()
            except Refused as refusal:
                say(str(refusal))
                code = code or int(refusal.code != "ended")  # That job is as its owner wants it.
    return code


def signal(words: list[str]) -> int:
    parser = Parser("signal", "Send a signal to the process group of each of a job's tasks.")
    parser.add_argument("signal", type=checked(parse_signal), metavar="SIGNAL", help="such as USR1, SIGUSR1 or 10")
    parser.add_argument("job", metavar="ID")
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        client.signal(flags.job, flags.signal)
    return 0
