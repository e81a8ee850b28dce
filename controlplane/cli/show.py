"""`show`."""

import itertools
import shlex
import time
from collections.abc import Iterable, Iterator
from typing import Any

from controlplane.cli.asking import client_for
from controlplane.cli.jobs import elapsed, job_json
from controlplane.cli.parsing import Parser
from controlplane.cli.terminal import clock, duration, print_json, print_json_list, print_table, size, tally
from controlplane.client.client import Client
from controlplane.client.results import Failure, JobDetail, JobStep, Task
from controlplane_agents.steps.hostlists import nodelist
from controlplane_schemas.names import job_label, printable
from controlplane_schemas.units import parse_job_id

_AS_GIVEN = {
    "cwd": "folder",
    "array": "array",
    "line": "line",
    "output": "output",
    "error": "error",
    "job_class": "class",
    "reservation": "reservation",
    "retries": "retries",
    "cpus_per_task": "CPUs a task",
    "gpus": "GPUs",
    "gpus_per_node": "GPUs a node",
    "gpus_per_task": "GPUs a task",
}
_FAILURES_SHOWN = 20
_Facts = Iterator[tuple[str, object]]


def _request(spec: dict[str, Any]) -> _Facts:
    yield from (
        ("script" if "batch" in spec else "command", shlex.join(program["argv"]))
        for program in spec.get("programs", ())
    )
    yield from ((label, spec[name]) for name, label in _AS_GIVEN.items() if name in spec)
    if limit := spec.get("memory_limit"):
        asked = spec[f"memory_per_{limit['per']}"]
        yield "memory", f"{size(asked)} a {limit['per']}, with a limit of {limit['mib']} MiB"
    if "constraint" in spec:
        yield "labels", ", ".join(spec["constraint"])
    if "dependencies" in spec:
        each = (f"{it['when']}:{job_label(it['job'], it.get('index'))}" for it in spec["dependencies"])
        yield "depends on", ",".join(each)
    if "time_limit" in spec:
        yield "time limit", duration(spec["time_limit"])


def _facts(detail: JobDetail) -> _Facts:
    job = detail.job
    yield from (("job", job.label), ("name", job.name), ("owner", job.owner), ("state", job.state))
    if job.reason != job.state or job.message:
        yield "reason", f"{job.reason}: {job.message}" if job.message else job.reason
    if detail.expected_start is not None:
        yield "expected start", clock(detail.expected_start)
    if job.attempt > 1:
        yield "attempt", job.attempt
    if detail.cause and detail.cause["message"] not in job.message:
        yield "last failure", detail.cause["message"]
    if job.exit_code is not None:
        yield "exit code", job.exit_code
    if job.elements:
        yield "elements", tally(job.elements)
    yield from _request(detail.spec or {})
    yield "tasks", job.ntasks
    for label, moment in (("submitted", job.submitted), ("started", job.started), ("ended", job.ended)):
        if moment is not None:
            yield label, clock(moment)
    if job.started is not None and job.state != "pending":
        yield from (("elapsed", elapsed(job)), ("nodes", ",".join(job.nodes)))
    if detail.cpu_seconds is not None:
        yield from (
            ("CPU time", duration(detail.cpu_seconds)),
            ("peak memory", size(detail.peak_mib) if detail.peak_mib else "too small to measure"),
        )


def _task_rows(tasks: list[Task]) -> Iterator[tuple[object, ...]]:
    for (step, node, code), group in itertools.groupby(tasks, lambda task: (task.step, task.node, task.exit_code)):
        ranks = [task.rank for task in group]
        yield step, f"{ranks[0]}-{ranks[-1]}" if ranks[1:] else ranks[0], node, "-" if code is None else code


def _step_row(step: JobStep) -> tuple[object, ...]:
    took = "-" if step.started is None else duration((step.ended or time.time()) - step.started)
    code, command = "-" if step.exit_code is None else step.exit_code, shlex.join(step.command or [step.name])
    return step.step, step.state, code, step.ntasks, took, nodelist(step.nodes) or "-", command


def _print_failures(failures: Iterable[Failure]) -> None:
    rows = ((each.element, each.state, each.exit_code, each.line or "-", each.message) for each in failures)
    print_table(("ELEMENT", "STATE", "EXIT", "LINE", "WHY"), rows)


def _first_failures(client: Client, detail: JobDetail) -> list[Failure]:
    """One more than are shown, if there are more."""
    counts = detail.job.elements or {}
    known = sum(count for state, count in counts.items() if state not in ("pending", "running", "completed"))
    wanted = min(known, _FAILURES_SHOWN + 1) if detail.spec else 0
    return list(itertools.islice(client.failures(detail.job.id), wanted))


def _list_failures(client: Client, job: str, as_json: bool) -> int:
    failures = client.failures(parse_job_id(job)[0])
    if as_json:
        print_json_list(map(job_json, failures))
    else:
        _print_failures(failures)
    return 0


def show(words: list[str]) -> int:
    parser = Parser("show", "Say what a job is, what it waits for, or why it ended.")
    parser.add_argument("job", metavar="ID")
    parser.add_argument("--failed", action="store_true", help="list every element of an array that did not complete")
    parser.add_json()
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        if flags.failed:
            return _list_failures(client, flags.job, flags.json)
        detail = client.show(flags.job)
        failures = [] if flags.json else _first_failures(client, detail)
    if flags.json:
        rest = {name: value for name, value in detail._asdict().items() if name != "job"}
        lists = {name: [each._asdict() for each in rest[name]] for name in ("tasks", "steps")}
        print_json({**job_json(detail.job), **rest, **lists})
        return 0
    print_table((), _facts(detail))
    if failures:
        print()
        _print_failures(sorted(failures[:_FAILURES_SHOWN]))
    if failures[_FAILURES_SHOWN:]:
        print(f"`cplane show {detail.job.id} --failed` lists them all")
    if detail.steps:
        print()
        print_table(("STEP", "STATE", "EXIT", "TASKS", "TIME", "NODES", "COMMAND"), map(_step_row, detail.steps))
    elif len(detail.tasks) > 1:
        print()
        print_table(("STEP", "RANKS", "NODE", "EXIT"), _task_rows(detail.tasks))
    if detail.stderr_tail:
        print("\nlast lines of stderr:", *(printable(line) for line in detail.stderr_tail.splitlines()), sep="\n  ")
    return 0
