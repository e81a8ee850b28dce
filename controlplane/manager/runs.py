"""The history as runs: who held how many CPUs, and when."""

from collections import Counter

from controlplane.manager.policy import DEFAULT_CLASS
from controlplane.manager.retries import PREEMPTED
from controlplane.store.rows import AllocationRow, JobRow
from controlplane.store.sqlite import Store
from controlplane_schemas.events.jobs import JobSpec, ListJobs
from controlplane_schemas.events.workloads import HistoryPage, ReadHistory, Run

PAGE_ROWS = 500


def history_page(store: Store, request: ReadHistory) -> HistoryPage:
    after_job, after_allocation = request.get("after_job", 0), request.get("after_allocation", 0)
    wanted: ListJobs = {"type": "job.list", "id": request["id"], "ended": True, "after": after_job}
    if "since" in request:
        wanted["since"] = request["since"]
    if "until" in request:
        wanted["until"] = request["until"]
    jobs, after_page = store.jobs(wanted, PAGE_ROWS)
    runs: list[Run] = []
    left_out: Counter[str] = Counter()
    room = PAGE_ROWS
    for job in jobs:
        allocations = store.allocations_after(job["id"], after_allocation, room)
        if allocations:
            runs += _runs(store, job, allocations, left_out)
        elif not after_allocation:
            left_out["never started"] += 1
        room -= len(allocations)
        if not room:
            after_page, after_allocation = job["id"] - 1, allocations[-1]["id"]
            break
        after_allocation = 0
    return {
        "type": "reply.history",
        "to": request["id"],
        "runs": runs,
        "left_out": dict(left_out),
        "after_job": after_page or 0,
        "after_allocation": after_allocation,
        "more": after_page is not None,
    }


def _runs(store: Store, job: JobRow, allocations: list[AllocationRow], left_out: Counter[str]) -> list[Run]:
    spec = store.spec(job["id"])["spec"]
    runs: list[Run] = []
    free_to_start = _dependencies_ended(store, job, spec)
    for row in allocations:
        started, ended, cause = row["started"], row["ended"], row.get("cause")
        if ended is None:
            left_out["not ended"] += 1
        elif started is None or cause is None:
            if cause:  # Otherwise a node gave it back, and it has another row.
                left_out["never started"] += 1
        elif cause["reason"] == PREEMPTED:
            left_out["preempted attempts"] += 1
        else:
            runs.append(
                {
                    "job": job["id"],
                    "index": row["index"] if job["is_array"] else None,
                    "attempt": row["attempt"],
                    "name": job["name"],
                    "owner": job["owner"],
                    "job_class": spec.get("job_class", DEFAULT_CLASS),
                    "cpus": sum(share[2] for share in row["shares"]),
                    "time_limit": spec.get("time_limit") or None,
                    "eligible": min(started, max(free_to_start, _earlier_attempt_ended(store, row))),
                    "started": started,
                    "ended": ended,
                    "state": cause["state"],
                    "exit_code": cause["exit_code"],
                }
            )
    return runs


def _dependencies_ended(store: Store, job: JobRow, spec: JobSpec) -> float:
    ends = [job["submitted"]]
    for dependency in spec.get("dependencies", ()):
        index = dependency.get("index")
        rows = [store.job(dependency["job"])] if index is None else store.attempts(dependency["job"], index)
        ends += [row["ended"] or 0.0 for row in rows if row]
    return max(ends)


def _earlier_attempt_ended(store: Store, row: AllocationRow) -> float:
    """A preempted one does not count: a simulation makes its own preemptions."""
    earlier = store.attempts(row["job"], row["index"]) if row["attempt"] > 1 else []
    failed = [each for each in earlier if each["id"] < row["id"] and "cause" in each]
    return max((each["ended"] or 0.0 for each in failed if each["cause"]["reason"] != PREEMPTED), default=0.0)
