"""Reads Batsim's JSON, of any version up to 5."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

from controlplane.manager.policy import DEFAULT_CLASS
from controlplane.scheduling.scheduler import POLICIES
from controlplane.workloads.faults import Faults, fault, quoted
from controlplane.workloads.fields import Fields, repeated_keys
from controlplane.workloads.model import MAX_NODES, MAX_TIME, Document, Unmodelled, WorkloadJob
from controlplane.workloads.profiles import read_profile
from controlplane.workloads.traces import TraceReader

_HOSTS = "smpi_ranks_to_hosts_mapping"
_NO_LIMIT = (None, -1)


def read(content: object, source: str, folder: str, workload: str, faults: Faults, whole: bool) -> Document:
    """Traces are looked for in `folder`. A document that is not `whole` is an addition, and may leave parts out."""
    if not isinstance(content, Mapping):
        raise fault(source, f"a workload is an object with nb_res, jobs and profiles, not {quoted(content)}")
    top = Fields(content, source, faults)
    position_of: dict[str, int] = {}
    document = Document(source, lambda job: _job_place(source, position_of.get(job.id), job.id))
    if whole:
        document.nodes = top.whole("nb_res", 1, MAX_NODES)
    elif not (top.has("jobs") or top.has("profiles")):
        top.refuse("it has neither jobs nor profiles")
    if top.values.get("policy") in POLICIES:
        document.policy = top.values["policy"]
    traces = TraceReader(folder, faults)
    for name, described in _profiles(top, whole):
        place = f"{source}: profile {quoted(name)}"
        if isinstance(described, Mapping):
            document.profiles[name] = read_profile(Fields(described, place, faults), traces)
        else:
            faults.add(place, f"it must be an object, not {quoted(described)}")
            document.profiles[name] = Unmodelled("")
    for at, described in enumerate(_jobs(top, whole)):
        if not isinstance(described, Mapping):
            faults.add(f"{source}: jobs[{at}]", f"it must be an object, not {quoted(described)}")
            continue
        fields = Fields(described, f"{source}: jobs[{at}]", faults)
        job = _job(fields, workload)
        if job.id and position_of.setdefault(job.id, at) != at:
            fields.refuse(f"the id {quoted(job.id)} is that of jobs[{position_of[job.id]}] too")
        document.jobs.append(job)
        if document.policy and fields.has("recorded_start"):
            document.recorded_waits.append(fields.number("recorded_start", -MAX_TIME, MAX_TIME) - job.submit)
    document.jobs.sort(key=attrgetter("submit", "id"))
    return document


def _job_place(source: str, position: int | None, job_id: str) -> str:
    return f"{source}: a job without an id" if position is None else f"{source}: jobs[{position}] (id {quoted(job_id)})"


def _profiles(top: Fields, required: bool) -> Iterator[tuple[str, Any]]:
    profiles = top.values.get("profiles")
    if isinstance(profiles, Mapping):
        for name in repeated_keys(profiles):
            top.refuse(f"profile {quoted(name)} is defined twice")
        yield from ((str(name), described) for name, described in profiles.items())
    elif required or profiles is not None:
        top.wrong("profiles", "an object that maps names to profiles")


def _jobs(top: Fields, required: bool) -> list[Any]:
    jobs = top.values.get("jobs")
    if isinstance(jobs, list):
        return jobs
    if required or jobs is not None:
        top.wrong("jobs", "a list")
    return []


def _job(fields: Fields, workload: str) -> WorkloadJob:
    prefix, bang, job_id = fields.name("id").rpartition("!")
    if bang and (prefix != workload or not job_id):
        given = quoted(fields.values["id"])
        fields.refuse(f"the id {given} is not {workload}!ID; to give the workload another name, write NAME=FILE")
    size = fields.whole("res", 1, MAX_NODES)
    limit = None if fields.values.get("walltime") in _NO_LIMIT else fields.positive("walltime", MAX_TIME)
    hosts = tuple(fields.list_of(_HOSTS, (int,), "whole numbers")) if fields.has(_HOSTS) else ()
    if hosts and size and not 0 <= min(hosts) <= max(hosts) < size:
        fields.refuse(f"res is {size:,}, so {_HOSTS} must hold numbers from 0 to {size - 1:,}")
    return WorkloadJob(
        workload,
        job_id,
        fields.number("subtime", -MAX_TIME, MAX_TIME),
        size,
        fields.name("profile"),
        limit,
        fields.positive("recorded_limit", MAX_TIME) if fields.has("recorded_limit") else limit,
        str(fields.values["user"]) if type(fields.values.get("user")) in (str, int) else "",
        fields.values["class"] if type(fields.values.get("class")) is str else DEFAULT_CLASS,
        hosts,
    )
