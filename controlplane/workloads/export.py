"""A cluster's history as a Batsim 4 workload."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from controlplane.client.client import Client
from controlplane_schemas.events.workloads import Run

_TICK = 2.0**-22
"""The step of a Unix time in a float. Times are not rounded, so that what happened at one instant still does."""


def export_history(client: Client, since: float | None = None, until: float | None = None) -> dict[str, Any]:
    """Every attempt that has ended, of the jobs that existed between two Unix times. A node in it is one CPU."""
    bounds = {name: time for name, time in (("since", since), ("until", until)) if time is not None}
    runs: list[Run] = []
    left_out: Counter[str] = Counter()
    page: dict[str, Any] = {"more": True, "after_job": 0, "after_allocation": 0}
    while page["more"]:
        position = {name: page[name] for name in ("after_job", "after_allocation")}
        page = client.session.call({"type": "history.read", **bounds, **position})
        runs += page["runs"]
        left_out.update(page["left_out"])
    return workload_of(runs, sum(node.cpus for node in client.nodes()), client.status().policy, left_out)


def _limits(run: Run, delay: float) -> dict[str, float]:
    """A job holds its CPUs until the manager hears of its end, which may be a little past its limit."""
    limit = run["time_limit"]
    if limit is None:
        return {}
    walltime = delay if run["state"] == "timeout" else max(limit, delay + _TICK)
    return {"walltime": limit} if walltime == limit else {"walltime": walltime, "recorded_limit": limit}


def workload_of(runs: list[Run], cpus: int, policy: str, left_out: Mapping[str, int]) -> dict[str, Any]:
    origin = min((run["eligible"] for run in runs), default=0.0)
    # Batsim serves equal submit times by id as text, so the numbers are padded.
    job_width = len(str(max((run["job"] for run in runs), default=0)))
    index_width = len(str(max((run["index"] or 0 for run in runs), default=0)))
    jobs, profiles = [], {}
    for run in runs:
        job_id = f"{run['job']:0{job_width}}"
        job_id += "" if run["index"] is None else f"_{run['index']:0{index_width}}"
        job_id += "" if run["attempt"] == 1 else f".{run['attempt']}"
        delay = max(run["ended"] - run["started"], _TICK)
        profiles[job_id] = {"type": "delay", "delay": delay, **({"ret": run["exit_code"]} if run["exit_code"] else {})}
        jobs.append(
            {
                "id": job_id,
                "subtime": run["eligible"] - origin,
                "res": run["cpus"],
                **_limits(run, delay),
                "profile": job_id,
                "name": run["name"],
                "user": run["owner"],
                "class": run["job_class"],
                "recorded_start": run["started"] - origin,
            }
        )
    return {
        "nb_res": max([cpus, 1, *(run["cpus"] for run in runs)]),
        "policy": policy,
        "unix_start_time": origin,
        "left_out": dict(left_out),
        "jobs": jobs,
        "profiles": profiles,
    }
