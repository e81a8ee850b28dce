"""Jobs that wait for others to end. What each still waits for is worked out anew by each leader."""

from functools import cache

from controlplane.manager import lifecycle
from controlplane.manager.arrays import Indexes, parse_array
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Job
from controlplane.manager.state import State
from controlplane_schemas import causes
from controlplane_schemas.events.jobs import Dependency
from controlplane_schemas.names import job_label

_MOST_SPECS_READ = 8
"""Each may take 30 ms."""


def check(state: State, dependencies: list[Dependency]) -> None:
    indexes_of: dict[int, Indexes] = {}
    row_of = cache(state.job_row)
    for target, index in dict.fromkeys((each["job"], each.get("index")) for each in dependencies):
        row = row_of(target)
        exists = row is not None and (index is None or row["is_array"])
        if exists and index is not None and not state.history.attempts(target, index):
            if target not in state.jobs and target not in indexes_of:
                if len(indexes_of) == _MOST_SPECS_READ:
                    raise Refusal(
                        "too_large", f"the job depends on unstarted elements of over {_MOST_SPECS_READ} ended arrays"
                    )
                indexes_of[target] = parse_array(state.stored_spec(target)["spec"].get("array"))
            exists = (indexes_of.get(target) or state.jobs[target].indexes).position(index) is not None
        if not exists:
            raise Refusal("unknown_job", f"the job depends on job {job_label(target, index)}, and there is none")


def _outcome(state: State, target: int, index: int | None) -> str | None:
    """How it ended, if it has."""
    live = state.jobs.get(target)
    if index is None:
        row = state.job_row(target)
        return None if live or row is None else row["state"]
    if live and live.has_unfinished(index):
        return None
    if (target, index) in state.endings:
        return state.endings[target, index]
    attempts = state.history.attempts(target, index)
    return attempts[-1]["cause"]["state"] if attempts and "cause" in attempts[-1] else "cancelled"


def enrol(state: State, job: Job) -> None:
    """Before the job is first offered to the scheduler."""
    if "dependencies" not in job.spec or job.row["progress"]["cursor"]:
        return  # If some of it has run, they were all met.
    # One that has left the history was met: had it not been, this job would have been cancelled.
    dependencies = job.spec["dependencies"]
    known = set(filter(state.job_row, {each["job"] for each in dependencies}))
    for each in dependencies:
        if each["job"] in known:
            job.unmet.setdefault((each["job"], each.get("index")), []).append(each["when"])
    for target, index in list(job.unmet):
        if job.id not in state.jobs:
            return
        if (outcome := _outcome(state, target, index)) is None:
            state.dependents.setdefault(target, {}).setdefault(index, []).append(job.id)
        else:
            _meet(state, job, target, index, outcome)


def _meet(state: State, job: Job, target: int, index: int | None, outcome: str) -> None:
    for when in job.unmet.pop((target, index), ()):
        if when != "afterany" and (when == "afterok") != (outcome == "completed"):
            label = job_label(target, index)
            message = f"its dependency {when}:{label} can no longer be met: job {label} has ended as {outcome}"
            lifecycle.cancel_job(state, job, causes.cause("cancelled", "dependency_failed", 1, message))
            return
    if not job.unmet:
        lifecycle.settle_job(state, job)


def pass_on_endings(state: State) -> None:
    """A loop, and not recursion: a chain of jobs that are cancelled one by one can be of any length."""
    while state.endings:
        endings, state.endings = state.endings, {}
        for (target, index), outcome in endings.items() if state.dependents else ():
            waiting = state.dependents.get(target, {})
            # When a job ends, any element that has not had an ending of its own was cancelled unstarted.
            for awaited in [*waiting] if index is None else waiting.keys() & {index}:
                for job in filter(None, map(state.jobs.get, waiting.pop(awaited))):
                    _meet(state, job, target, awaited, outcome if awaited == index else "cancelled")
            if not waiting:
                state.dependents.pop(target, None)
