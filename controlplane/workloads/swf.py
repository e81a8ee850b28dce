"""Reads the Standard Workload Format, version 2."""

import re
from operator import itemgetter

from controlplane.manager.policy import DEFAULT_CLASS
from controlplane.workloads.faults import Faults, fault, quoted
from controlplane.workloads.model import MAX_NODES, MAX_TIME, Delay, Document, WorkloadJob
from controlplane.workloads.text import lines_of

_FIELDS = 18
_USED = {
    0: "job number",
    1: "submit time",
    3: "run time",
    4: "allocated processors",
    7: "requested processors",
    8: "requested time",
    10: "status",
    11: "user",
}
_used_fields = itemgetter(*_USED)
_PARTIAL_RUN = (2, 3, 4)
_MACHINE_SIZE = re.compile(
    r";+\s*(maxprocs|maxnodes)\s*:\s*(-?[0-9]{1,30})(?![0-9]|[.,'_][0-9])|;+\s*(maxprocs)\s*:\s*\S"
)


def read(text: str, source: str, workload: str, faults: Faults) -> Document:
    line_of: dict[str, int] = {}
    document = Document(source, lambda job: f"{source}:{line_of[job.id]}")
    jobs, profiles, dropped = document.jobs, document.profiles, document.dropped
    header: dict[str, int] = {}
    profile_of: dict[float, str] = {}
    users = {-1.0: ""}
    for at, line in enumerate(lines_of(text, source), 1):
        fields = line.partition(";")[0].split(None, _FIELDS)
        if not fields:
            _read_comment(line, header, f"{source}:{at}", faults)
            continue
        try:
            number, submit, run, allocated, wanted, limit, status, user = values = [*map(float, _used_fields(fields))]
            size = wanted if wanted > 0 else allocated
            if len(fields) != _FIELDS or not sum(map(abs, values)) <= MAX_TIME or size % 1 or number % 1:
                raise ValueError
        except (ValueError, IndexError):
            faults.add(f"{source}:{at}", _why_unreadable(fields))
            continue
        job_id = str(int(number))
        if line_of.setdefault(job_id, at) != at:
            if status in _PARTIAL_RUN:
                dropped["part of a job that an earlier line sums up"] += 1
            else:
                faults.add(f"{source}:{at}", f"job {job_id} is on line {line_of[job_id]} already")
        elif run <= 0:
            dropped["no run time"] += 1
        elif size <= 0:
            dropped["no processors"] += 1
        elif submit < 0:
            dropped["no submit time"] += 1
        elif size > header.get("maxprocs", MAX_NODES):
            dropped["more processors than the machine has"] += 1
        else:
            if run not in profile_of:
                profile_of[run] = f"run_{repr(run).removesuffix('.0')}"
                profiles[profile_of[run]] = Delay(run, loses_tie=False)
            if user not in users:
                users[user] = repr(user).removesuffix(".0")
            limits = (limit, limit) if limit > 0 else (None, run)
            job = (workload, job_id, submit, int(size), profile_of[run], *limits, users[user], DEFAULT_CLASS, ())
            jobs.append(tuple.__new__(WorkloadJob, job))
    if not (line_of or header or faults.found):
        raise fault(source, "it is empty: there is no Batsim JSON object, and no SWF job or header")
    # A node may have several processors, so MaxNodes is only a lower bound.
    document.nodes = header.get("maxprocs") or max([header.get("maxnodes", 1), *(job.size for job in jobs)])
    return document


def _read_comment(line: str, header: dict[str, int], place: str, faults: Faults) -> None:
    match = _MACHINE_SIZE.match(line.strip().lower())
    if match and (match[3] or int(match[2]) > MAX_NODES):
        faults.add(place, f"the machine's size must be plain digits, at most {MAX_NODES:,}: {quoted(line.strip())}")
    elif match and int(match[2]) > 0:
        header.setdefault(match[1], int(match[2]))


def _why_unreadable(fields: list[str]) -> str:
    if len(fields) != _FIELDS:
        found = "more" if len(fields) > _FIELDS else len(fields)
        return f"an SWF line has {_FIELDS} numbers between spaces, and this has {found}: {quoted(' '.join(fields))}"
    for at, name in _USED.items():
        try:
            value = float(fields[at])
        except ValueError:
            return f"field {at + 1} ({name}) is {quoted(fields[at])}, which is not a number such as 12 or 1.5"
        if value % 1 and (at == 0 or "processors" in name):
            return f"field {at + 1} ({name}) is {quoted(fields[at])}, which is not a whole number"
    return f"its numbers must be finite, and under {MAX_TIME:g}"
