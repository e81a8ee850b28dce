"""Whether work that has ended runs again: after a failure with retries left, as a service, or after preemption."""

import bisect
import heapq

from controlplane.manager.model import Allocation
from controlplane.manager.state import State
from controlplane_schemas.events.fields import Cause

PREEMPTED = "preempted"
_SERVICE_FAILURES = 5
_SERVICE_WINDOW_SECONDS = 1800.0
_FIRST_PAUSE_SECONDS = 1.0


def run_again(state: State, allocation: Allocation) -> bool:
    """Put the allocation's element back among the pending ones, if it is to have another attempt."""
    job, row = allocation.job, allocation.row
    cause, attempts, key = row["cause"], job.row["progress"].get("attempts", {}), str(row["index"])
    _, failures = attempts.pop(key, (1, 0))
    if job.row["cancelled"] or "closed" in job.row or row.get("final") or job.spec.get("stdin"):
        return False
    if cause["reason"] == PREEMPTED and job.spec.get("no_requeue"):
        return False
    if cause["reason"] != PREEMPTED:
        failures += 1
        has_retry = cause["state"] in ("failed", "lost") and failures <= job.spec.get("retries", 0)
        if not (has_retry or (job.spec.get("service") and _restart_service(state, allocation))):
            return False
    row["is_retried"] = True
    job.row["progress"]["attempts"] = {**attempts, key: (row["attempt"] + 1, failures)}
    bisect.insort(job.row["progress"]["returned"], row["index"])
    details = {"index": row["index"]} if job.row["is_array"] else {}
    if not job.row["is_array"]:
        job.row["state"], job.row["culprit"], job.row["nodes"] = "pending", row["id"], []
    state.ledger.announce("job.requeued", job=job.id, owner=job.row["owner"], reason=cause["reason"], **details)  # type: ignore[arg-type]
    state.offer(job)
    return True


def _restart_service(state: State, allocation: Allocation) -> bool:
    """A service is meant to run for ever, so any end counts against it."""
    job, now = allocation.job, state.ledger.now
    ends = job.row["ends"] = [*(at for at in job.row.get("ends", ()) if at > now - _SERVICE_WINDOW_SECONDS), now]
    if len(ends) >= _SERVICE_FAILURES:
        allocation.row["cause"] = _given_up(allocation.row["cause"], len(ends))
        return False
    job.row["not_before"] = now + _FIRST_PAUSE_SECONDS * 2 ** (len(ends) - 1)
    heapq.heappush(state.sleepers, (job.row["not_before"], job.id))
    return True


def _given_up(last: Cause, count: int) -> Cause:
    how = last["message"][:7000] or "it exited with code 0"
    message = f"the service ended {count} times in {_SERVICE_WINDOW_SECONDS / 60:g} minutes; the last time, {how}"
    return {
        **last,
        "state": "failed",
        "reason": "service_gave_up",
        "exit_code": last["exit_code"] or 1,
        "message": message,
    }


def wake_sleepers(state: State) -> None:
    while state.sleepers and state.sleepers[0][0] <= state.ledger.now:
        if job := state.jobs.get(heapq.heappop(state.sleepers)[1]):
            job.row.pop("not_before", None)
            state.ledger.touch(job)
            state.offer(job)
