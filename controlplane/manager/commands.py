"""Users' commands on jobs."""

import signal

from controlplane.manager import admission, dependencies, dispatch, lifecycle, losses
from controlplane.manager.arrays import parse_array
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Job
from controlplane.manager.state import State
from controlplane.manager.targets import check_access, element_position, known_job
from controlplane.store.rows import AllocationRow
from controlplane_schemas import causes, limits
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.jobs import Cancel, Hold, JobSpec, Rerun, Signal, Submit, SubmitMany, Submitted, Target
from controlplane_schemas.names import job_label

_SIGNALS_KEPT = 32


def submit(state: State, user: str, command: Submit) -> int:
    return _take_new(state, user, command["spec"], {})


def submit_many(state: State, user: str, command: SubmitMany) -> Submitted:
    shared = command.get("env", {})
    admission.check_environment(shared)
    reply: Submitted = {"type": "reply.submitted", "to": command["id"], "jobs": []}
    for spec in command["specs"]:
        try:
            reply["jobs"].append(_take_new(state, user, spec, shared))
        except Refusal as refusal:
            reply["jobs"].append(None)
            reply.setdefault("refusal", {"code": refusal.code, "message": str(refusal)})
    return reply


def _take_new(state: State, user: str, spec: JobSpec, shared: dict[str, str]) -> int:
    admission.check_environment(spec.get("env", {}))
    return _take_in(state, user, spec, spec.pop("env", shared))


def _take_in(state: State, user: str, spec: JobSpec, environment: dict[str, str]) -> int:
    indexes = admission.check(state, user, spec)
    dependencies.check(state, spec.get("dependencies", []))
    job = admission.admit(state, user, spec, environment, indexes)
    dependencies.enrol(state, job)
    if job.id in state.jobs:
        lifecycle.settle_job(state, job)
    return job.id


def rerun(state: State, user: str, command: Rerun) -> int:
    """A new job for the same owner, with the same environment, and no dependencies."""
    row, index = known_job(state, command["job"]), command.get("index")
    check_access(state, user, row)
    if row.get("is_topology"):
        raise Refusal("invalid", f"job {row['id']} is a topology; use `cplane topo up`")
    live = state.jobs.get(row["id"])
    if index is not None and live:
        element_position(row, live.indexes, index)
    has_ended = index is not None and not live.has_unfinished(index) if live else True
    if not has_ended or (index is None and state.ledger.pending("jobs", (row["id"],))):
        raise Refusal("not_ended", f"job {job_label(row['id'], index)} has not ended yet")
    if not command.get("force"):
        losses.check_is_gone(state, row["id"])
    stored = state.stored_spec(row["id"])
    spec, indexes = stored["spec"].copy(), parse_array(stored["spec"].get("array"))
    for attached_only in ("dependencies", "attached", "stdin", "terminal"):
        spec.pop(attached_only, None)  # type: ignore[misc]
    if "time_limit" in command:
        spec["time_limit"] = command["time_limit"]
    if "memory_per_node" in command:
        spec["memory_per_node"], spec["memory_per_task"] = command["memory_per_node"], 0
    if not spec.get("time_limit"):
        spec.pop("time_limit", None)
    if index is not None:
        element_position(row, indexes, index)
        indexes, spec["array"] = parse_array(str(index)), str(index)
    if command["failed"]:
        left = indexes.without(
            state.history.completed_indexes(row["id"]) if row["state"] != "failed" or row["is_array"] else []
        )
        if not left:
            raise Refusal("nothing_failed", f"all of job {job_label(row['id'], index)} has completed")
        if len(left) > limits.MIB:
            raise Refusal(
                "too_large", "the failed elements are too scattered to be listed; submit them as several jobs"
            )
        if row["is_array"]:
            spec["array"] = left
    return _take_in(state, row["owner"], spec, state.stored_environment(stored["environment"]))


def hold(state: State, user: str, command: Hold) -> int:
    job = _live_job(state, user, {"job": command["job"]})
    queued = [allocation for allocation in job.allocations.values() if allocation.row["started"] is None]
    if not (job.unassigned or queued or job.may_run_again):
        raise Refusal("running", f"job {job.id} is running, and nothing of it is left to hold")
    if "held_by" not in job.row or user != job.row["owner"]:
        job.row["held_by"] = user
    state.ledger.announce("job.held", job=job.id, user=user)
    dispatch.recall(state, queued)
    lifecycle.settle_job(state, job)
    return job.id


def release(state: State, user: str, command: Hold) -> int:
    job = _live_job(state, user, {"job": command["job"]})
    if "held_by" not in job.row:
        raise Refusal("not_held", f"job {job.id} is not held")
    if job.row["held_by"] != user:
        state.require_admin(user, f"lift a hold by {job.row['held_by']}")
    del job.row["held_by"]
    job.row.pop("may_have_run", None)
    state.ledger.announce("job.released", job=job.id, user=user)
    lifecycle.settle_job(state, job)
    return job.id


def _live_job(state: State, user: str, target: Target) -> Job:
    row = known_job(state, target["job"])
    check_access(state, user, row)
    if row["ended"] is not None:
        raise Refusal("ended", f"job {row['id']} has already ended ({row['state']})")
    return state.jobs[row["id"]]


def cancel(state: State, user: str, command: Cancel) -> int:
    job = _live_job(state, user, command)
    first_signal = command.get("signal", signal.SIGTERM)
    cause = causes.cause("cancelled", "cancelled", 128 + first_signal, f"cancelled by {user}")
    index = command.get("index")
    if index is None:
        lifecycle.cancel_job(state, job, cause, first_signal)
        return job.id
    position = element_position(job.row, job.indexes, index)
    if index in job.allocations:
        job.allocations[index].row["final"] = True
        state.save(job.allocations[index])
        lifecycle.stop(state, job.allocations[index], cause, first_signal)
    elif job.withdraw(index, position):
        _record_withdrawal(state, job, index, cause)
    else:
        raise Refusal("ended", f"job {job_label(job.id, index)} has already ended")
    return job.id


def _record_withdrawal(state: State, job: Job, index: int, cause: Cause) -> None:
    row: AllocationRow = {
        "id": state.ledger.next_id("launch"),
        "job": job.id,
        "index": index,
        "attempt": job.attempt_of(index),
        "slot": 0,
        "shares": [],
        "started": None,
        "ended": state.ledger.now,
        "cause": cause,
    }
    state.ledger.put("allocations", (row["id"],), row)
    lifecycle.record_end(state, job, row)


def send_signal(state: State, user: str, command: Signal) -> int:
    job = _live_job(state, user, command)
    index = command.get("index")
    if index is not None:
        element_position(job.row, job.indexes, index)
    running = [
        allocation
        for at, allocation in job.allocations.items()
        if index in (None, at) and allocation.row["started"] is not None
    ]
    if not running:
        raise Refusal("not_running", f"job {job_label(job.id, index)} is not running, so it cannot take a signal")
    for allocation in running:
        earlier = allocation.row.get("directive") or {"launch": allocation.id}
        signals = [*earlier.get("signals", ()), command["signal"]][-_SIGNALS_KEPT:]
        count = earlier.get("signal_count", 0) + 1
        lifecycle.direct(state, allocation, {"launch": allocation.id, "signals": signals, "signal_count": count})
    return job.id
