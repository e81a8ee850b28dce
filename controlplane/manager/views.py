"""How jobs look from outside."""

from controlplane.manager.model import Job
from controlplane.manager.state import State
from controlplane.scheduling.scheduler import Wait
from controlplane.store.rows import AllocationRow, JobRow, StoredStep
from controlplane_schemas.events.fields import Cause, JobState
from controlplane_schemas.events.jobs import FailureView, JobView, StepView, TaskGroup
from controlplane_schemas.events.output import Spools
from controlplane_schemas.names import job_label
from controlplane_schemas.ranks import rank_map

_LONGEST_STEP_MESSAGE = 500


def job_view(state: State, row: JobRow, trusted: bool) -> JobView:
    """Only a `trusted` viewer sees why a job ended, since that may quote its arguments."""
    elements = None
    if row["is_array"]:
        counts = {name: count for name, count in row["progress"]["counts"].items() if count}
        pending = row["progress"]["size"] - sum(counts.values())
        elements = {"pending": pending, **counts} if pending else counts
    live = state.jobs.get(row["id"])
    cause = None if live else row["cause"]
    first = next(iter(live.allocations.values()), None) if live else None
    if row["is_array"] and row["state"] == "running" and not row["cancelled"] and first:
        reason, message = "running", ""
    else:
        reason, message = _explain(state, row, first.row if first else None, cause)
    return {
        "id": row["id"],
        "index": None,
        "name": row["name"],
        "owner": row["owner"],
        "state": row["state"],
        "exit_code": cause["exit_code"] if cause else None,
        "reason": reason,
        "message": message if trusted or row["state"] == "pending" else "",
        "nodes": row["nodes"],
        "attempt": live.attempt_of(0) if live and not row["is_array"] else row.get("attempt", 1),
        "ntasks": row["tasks"],
        "memory_limit_mib": row.get("memory_limit_mib"),
        "submitted": row["submitted"],
        "started": row["started"],
        "ended": row["ended"],
        "elements": elements,
    }


def element_view(state: State, row: JobRow, index: int, allocation: AllocationRow | None, trusted: bool) -> JobView:
    live = state.jobs.get(row["id"])
    if allocation and allocation.get("is_retried"):
        allocation = None  # It waits for another attempt, or was cancelled before that.
    started = allocation["started"] if allocation else None
    ended = allocation["ended"] if allocation else (row["ended"] or state.ledger.now) if row["cancelled"] else None
    cause = None if ended is None else allocation["cause"] if allocation else row["cancelled"]
    name: JobState = cause["state"] if cause else "pending" if started is None else "running"
    reason, message = _explain(state, row, allocation, cause, index)
    return {
        **job_view(state, row, trusted),
        "index": index,
        "state": name,
        "exit_code": cause["exit_code"] if cause else None,
        "reason": reason,
        "message": message if trusted or name == "pending" else "",
        "nodes": [share[0] for share in allocation["shares"]] if allocation and started is not None else [],
        "attempt": allocation["attempt"] if allocation else live.attempt_of(index) if live else 1,
        "started": started,
        "ended": ended,
        "elements": None,
    }


def _why_pending(state: State, job: Job, index: int | None) -> Wait:
    row = job.row
    if "may_have_run" in row:
        return Wait("held", "the store was restored, and it may have run since; cancel it, or see `cplane release`")
    if "held_by" in row:
        return Wait("held", f"{row['held_by']} has held it; see `cplane release`")
    if job.unmet:
        (target, index), conditions = next(iter(job.unmet.items()))
        more = f", and {len(job.unmet) - 1} more" if len(job.unmet) > 1 else ""
        return Wait("dependency", f"it waits for {conditions[0]}:{job_label(target, index)}{more}")
    if "cooling" in row and (index in row["cooling"] or (index is None and not job.wanted)):
        return Wait(
            "lifeline", f"a lost attempt may still be running; its node ends it within {state.cooling[job.id]:.0f} s"
        )
    if "not_before" in row:
        left = max(0.0, row["not_before"] - state.ledger.now)
        return Wait("back_off", f"the service has ended {len(row['ends'])} times lately, and restarts in {left:.0f} s")
    if not job.wanted:
        return Wait("array_limit", f"the array runs at most {job.indexes.cap} elements at once")
    wait = state.scheduler.explain(job.request)
    holders = (each.row["name"] for each in state.topologies.values() if _holds_cpus(each))
    if wait.reason == "resources" and (holder := next(holders, None)):
        return wait._replace(message=f"{wait.message}; the topology {holder} holds CPUs for as long as it is up")
    return wait


def _holds_cpus(job: Job) -> bool:
    return any(share.cpus for allocation in job.allocations.values() for share in allocation.slot.placement)


def _explain(
    state: State, row: JobRow, allocation: AllocationRow | None, cause: Cause | None, index: int | None = None
) -> Wait:
    if cause:
        return Wait(cause["reason"], cause["message"])
    if allocation is None:
        return _why_pending(state, state.jobs[row["id"]], index)
    live = state.jobs[row["id"]].allocations[allocation["index"]]
    for name in (name for step in live.live_steps for name in step.open):
        node = state.nodes.get(name)
        if node and node.row["state"] != "up":
            left = max(0, round(state.policy.lost_after - node.silence))
            remedy = f"its tasks count as lost in {left} s, or at once with `cplane nodes remove {name}`"
            return Wait("node_silent", f"node {name} is {node.row['state']}; {remedy}")
    if "cause" in allocation:
        return Wait(
            "ending", f"its tasks are being stopped: {allocation['cause']['message'] or 'its script has ended'}"
        )
    if allocation["started"] is None:
        return Wait("queued", f"it is queued on {allocation['shares'][0][0]}, behind a short task")
    if awaited := sorted({node for step in live.live_steps for nodes in step.awaited.values() for node in nodes}):
        return Wait("fence", f"some ranks are waiting in a fence for those on {', '.join(awaited)}")
    return Wait("running", "a topology; see `cplane topo state`" if live.is_topology else "")


def failure_view(allocation: AllocationRow, lines: list[str] | None) -> FailureView:
    index, cause = allocation["index"], allocation["cause"]
    return {
        "index": index,
        "state": cause["state"],
        "exit_code": cause["exit_code"],
        "reason": cause["reason"],
        "message": cause["message"],
        "line": lines[index - 1] if lines else None,
    }


def task_groups(steps: list[StoredStep], distribution: str) -> list[TaskGroup]:
    groups: list[TaskGroup] = []
    for step in steps:
        row = step["row"]
        dealt = row["call"]["distribution"] if "call" in row else "block" if "origin" in row else distribution
        for position, ranks in enumerate(rank_map(row["counts"], dealt)):
            part = step["parts"].get(position)
            unknown: list[int | None] = [None] * len(ranks)
            codes = part["exit_codes"] if part and len(part["exit_codes"]) == len(ranks) else unknown
            node = step["row"]["nodes"][position]
            groups.append({"step": step["row"]["number"], "node": node, "ranks": ranks, "exit_codes": codes})
    return groups


def step_views(steps: list[StoredStep], trusted: bool) -> list[StepView]:
    views: list[StepView] = []
    for row, call in ((step["row"], step["row"]["call"]) for step in steps if "call" in step["row"]):
        cause = None if call["ended"] is None else call["cause"]
        waits = call["started"] is None and not cause
        message = "other steps hold what it needs" if waits else cause["message"] if cause and trusted else ""
        views.append(
            {
                "step": row["number"],
                "name": call["name"],
                "command": call["command"] if trusted else None,
                "state": cause["state"] if cause else "pending" if waits else "running",
                "exit_code": cause["exit_code"] if cause else None,
                "message": message[:_LONGEST_STEP_MESSAGE],
                "ntasks": call["tasks"],
                "nodes": row["nodes"],
                "started": call["started"],
                "ended": call["ended"],
            }
        )
    return views


def spools(job: JobRow, allocation: AllocationRow, steps: list[StoredStep]) -> Spools:
    ends: dict[str, int | None] = {share[0]: None for share in allocation["shares"]}
    if allocation["ended"] is not None:
        found: dict[str, list[int | None]] = {node: [0] for node in ends}
        for step in steps:
            for position, part in step["parts"].items():
                found[step["row"]["nodes"][position]].append(part["output"])
        ends = {node: None if None in each else max(end or 0 for end in each) for node, each in found.items()}
    return {
        "allocation": allocation["id"],
        "index": allocation["index"] if job["is_array"] else None,
        "state": "ended"
        if allocation["ended"] is not None
        else "queued"
        if allocation["started"] is None
        else "running",
        "ends": ends,
    }
