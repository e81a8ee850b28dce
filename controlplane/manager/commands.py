"""Submit, cancel and signal."""

import posixpath
import signal

from controlplane.manager import lifecycle
from controlplane.manager.arrays import Indexes, parse_array
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Job
from controlplane.manager.state import State, shape_of
from controlplane.store.rows import AllocationRow, JobRow, SpecRow
from controlplane_schemas import causes, limits
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.jobs import Cancel, JobSpec, Signal, Submit, Target
from controlplane_schemas.names import job_label
from controlplane_schemas.trust import may_act_on

_SIGNALS_KEPT = 32


def submit(state: State, user: str, command: Submit) -> int:
    spec = command["spec"]
    environment = spec.pop("env", {})
    check_text(spec, environment)
    if state.policy.overcommit:
        spec["overcommit"] = True
    tasks = _check_shape(state, spec)
    try:
        indexes = parse_array(spec.get("array"))
    except ValueError as error:
        raise Refusal("invalid", str(error)) from None
    job = admit(state, user, spec, environment, tasks, indexes)
    lifecycle.settle_job(state, job)
    return job.id


def admit(state: State, user: str, spec: JobSpec, environment: dict[str, str], tasks: int, indexes: Indexes) -> Job:
    name = spec.setdefault(
        "name", posixpath.basename(spec["programs"][0]["argv"][0])[: limits.MAX_NAME_LENGTH] or "job"
    )
    ledger = state.ledger
    row: JobRow = {
        "id": ledger.next_id("job"),
        "owner": user,
        "name": name,
        "is_array": "array" in spec,
        "tasks": tasks,
        "state": "pending",
        "revision": 0,
        "submitted": ledger.now,
        "started": None,
        "ended": None,
        "nodes": [],
        "progress": {"size": len(indexes), "cursor": 0, "returned": [], "withdrawn": [], "counts": {}},
        "cancelled": None,
        "cause": None,
    }
    stored: SpecRow = {"spec": spec, "environment": state.keep_environment(environment)}
    job = state.add_job(row, spec, stored["environment"], indexes)
    ledger.put("specs", (job.id,), stored)
    ledger.announce("job.submitted", job=job.id, owner=user, state="pending")
    return job


def check_text(spec: JobSpec, environment: dict[str, str]) -> None:
    if any("\0" in "".join(program["argv"]) for program in spec["programs"]):
        raise Refusal("invalid", "an argument contains a NUL character")
    if not all(program["argv"][0] for program in spec["programs"]):
        raise Refusal("invalid", "the program's name is empty")
    names = "".join(environment)
    if "" in environment or "=" in names or "\0" in names or "\0" in "".join(environment.values()):
        raise Refusal("invalid", "an environment variable has an empty name, '=' in its name, or a NUL character")
    if not spec["cwd"].startswith("/"):
        raise Refusal("invalid", "the working folder must be an absolute path")
    if "array" in spec and spec.get("stdin"):
        raise Refusal("invalid", "an array cannot read standard input")


def _check_shape(state: State, spec: JobSpec) -> int:
    shape = shape_of(spec)
    if shape.tasks > limits.MAX_TASKS:
        raise Refusal("too_large", f"the job has {shape.tasks:,} tasks, and the limit is {limits.MAX_TASKS:,}")
    if shape.nodes and shape.nodes > shape.tasks:
        raise Refusal("invalid", f"{shape.tasks} tasks cannot fill {shape.nodes} nodes")
    if shape.nodes and shape.tasks_per_node and shape.nodes * shape.tasks_per_node < shape.tasks:
        raise Refusal("invalid", f"{shape.tasks} tasks do not fit {shape.nodes} nodes at {shape.tasks_per_node} a node")
    if why := state.scheduler.why_never(shape):
        raise Refusal("too_wide", why)
    return shape.tasks


def known_job(state: State, job: int) -> JobRow:
    row = state.job_row(job)
    if row is None:
        raise Refusal("unknown_job", f"there is no job {job}; see `cplane jobs --all`")
    return row


def check_access(state: State, user: str, row: JobRow) -> None:
    if not may_act_on(state.policy.trust, user, row["owner"]):
        raise Refusal("forbidden", f"job {row['id']} belongs to {row['owner']}, and {user} is not an admin")


def element_position(row: JobRow, indexes: Indexes, index: int) -> int:
    position = indexes.position(index) if row["is_array"] else None
    if position is None:
        detail = f"has no element {index}" if row["is_array"] else "is not an array"
        raise Refusal("unknown_job", f"there is no job {job_label(row['id'], index)}: job {row['id']} {detail}")
    return position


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
        cancel_job(state, job, cause, first_signal)
        return job.id
    position = element_position(job.row, job.indexes, index)
    if index in job.allocations:
        lifecycle.stop(state, job.allocations[index], cause, first_signal)
    elif job.withdraw(index, position):
        _record_withdrawal(state, job, index, cause)
    else:
        raise Refusal("ended", f"job {job_label(job.id, index)} has already ended")
    return job.id


def cancel_job(state: State, job: Job, cause: Cause, first_signal: int = signal.SIGTERM) -> None:
    job.row["cancelled"] = job.row["cancelled"] or cause
    job.count("cancelled", job.unassigned)
    progress = job.row["progress"]
    progress["cursor"], progress["returned"], progress["withdrawn"] = progress["size"], [], []
    # Queued ones go first, so that none starts in the place of one that has just been stopped.
    for allocation in sorted(job.allocations.values(), key=lambda each: each.row["started"] is not None):
        lifecycle.stop(state, allocation, cause, first_signal)
    lifecycle.settle_job(state, job)


def _record_withdrawal(state: State, job: Job, index: int, cause: Cause) -> None:
    row: AllocationRow = {
        "id": state.ledger.next_id("launch"),
        "job": job.id,
        "index": index,
        "attempt": 1,
        "slot": 0,
        "shares": [],
        "started": None,
        "ended": state.ledger.now,
        "cause": cause,
    }
    state.ledger.put("allocations", (row["id"],), row)
    lifecycle.record_end(state, job, index, cause)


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
