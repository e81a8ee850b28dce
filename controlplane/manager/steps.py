"""What a step's bootstrap tells the manager: its progress, a fence that cannot end, and requests for new steps."""

from collections import Counter
from typing import Unpack

from controlplane.manager import calls, lifecycle
from controlplane.manager.model import Node, Step
from controlplane.manager.state import State
from controlplane.store.rows import StepRow
from controlplane_schemas import causes, limits
from controlplane_schemas.events.nodes import Origin, PartReport, Spawn
from controlplane_schemas.events.system import NoticeDetails, NoticeType


def take_report(state: State, node: Node, step: Step, report: PartReport) -> None:
    if "bootstrap" in report:
        _note_progress(state, node, step, report)
    if node.name in step.open and "cause" in report:
        lifecycle.fail(state, step, report["cause"])
    if node.name in step.open and "calls" in report:
        calls.take_calls(state, node, step, report["calls"])
    if step.open:
        _check_fence(state, node, step, report)
    if node.name in step.open and report["state"] == "running":
        for spawn in report.get("spawns", ()):
            _spawn(state, node, step, spawn)
    lifecycle.take_report(state, node, step, report)


def _note_progress(state: State, node: Node, step: Step, report: PartReport) -> None:
    _announce(state, step, "step.init")
    cause = report.get("cause")
    if cause and cause["reason"] == "aborted":
        _announce(state, step, "step.abort", rank=cause.get("rank", 0), node=node.name, exit_code=cause["exit_code"])
    if report["bootstrap"] == "finalized":
        step.finalized.add(node.name)
        if len(step.finalized) == sum(map(bool, step.row["counts"])):
            _announce(state, step, "step.finalize")


def _announce(state: State, step: Step, kind: NoticeType, /, **details: Unpack[NoticeDetails]) -> None:
    allocation, announced = step.allocation, step.row.setdefault("announced", [])
    if kind in announced:
        return
    announced.append(kind)
    state.ledger.put("steps", (allocation.id, step.launch), step.row)
    details.update({"job": allocation.job.id, "step": step.row["number"]})
    if allocation.job.row["is_array"]:
        details["index"] = allocation.row["index"]
    state.ledger.announce(kind, **details)


def _check_fence(state: State, node: Node, step: Step, report: PartReport) -> None:
    """Fail the job once some rank waits in a fence that another, now gone, never entered."""
    if awaited := report.get("awaited"):
        step.awaited[node.name] = [name for name in awaited if name in step.row["nodes"]]
    else:
        step.awaited.pop(node.name, None)
    step.waiting = max(step.waiting, report.get("waiting", 0))
    left = report.get("left")
    if left and (step.leaver is None or left["fences"] < step.leaver[0]["fences"]):
        step.leaver = (left, node.name)
    if step.leaver and step.leaver[0]["fences"] < step.waiting:
        leaver, where = step.leaver
        missed = "a fence" if leaver["fences"] else "MPI_Init or its first fence"
        what = f"ended before {missed}, where other ranks are waiting for it"
        cause = causes.rank_failure("left_early", 1, leaver["rank"], where, what, step.row["number"])
        lifecycle.fail(state, step, cause)


def _spawn(state: State, node: Node, parent: Step, spawn: Spawn) -> None:
    """The new ranks take no CPUs. They are spread over the job's nodes, beginning with the one that asked."""
    allocation = parent.allocation
    asked = (parent.launch, spawn["number"], node.name)
    earlier_requests = (
        (origin["launch"], origin["number"], step.row["nodes"][0])
        for step in reversed(allocation.steps)
        if (origin := step.row.get("origin"))
    )
    if "cause" in allocation.row or asked in earlier_requests:
        return
    tasks, job_nodes = sum(program["tasks"] for program in spawn["programs"]), allocation.steps[0].row["nodes"]
    at = job_nodes.index(node.name)
    others = [name for name in job_nodes[at + 1 :] + job_nodes[:at] if _is_up(state, name)]
    nodes = [node.name, *others][:tasks]
    counts = [tasks // len(nodes) + (position < tasks % len(nodes)) for position in range(len(nodes))]
    if len(allocation.steps) >= limits.MAX_STEPS or counts[0] > limits.MAX_TASKS_PER_NODE:
        what = f"spawned past the limit of {limits.MAX_STEPS:,} steps, or of {limits.MAX_TASKS_PER_NODE:,} tasks a node"
        cause = causes.rank_failure("bootstrap_limit", 1, spawn["rank"], node.name, what, parent.row["number"])
        lifecycle.fail(state, parent, cause)
        return
    ranks_on: Counter[str] = Counter()
    for step in allocation.steps:
        ranks_on.update(dict(zip(step.row["nodes"], step.row["counts"], strict=True)))
    new_origin: Origin = {
        "launch": parent.launch,
        "number": spawn["number"],
        "step": parent.row["number"],
        "rank": spawn["rank"],
        "keys": spawn["keys"],
        "job_nodes": job_nodes,
        "earlier": [ranks_on[name] for name in nodes],
    }
    if (left := lifecycle.time_left(state, allocation)) is not None:
        new_origin["time_left"] = left
    row: StepRow = {
        "number": len(allocation.steps),
        "nodes": nodes,
        "counts": counts,
        "programs": spawn["programs"],
        "origin": new_origin,
    }
    if "changes" in parent.row:
        row["changes"] = parent.row["changes"]
    if cwd := spawn.get("cwd") or ("call" in parent.row and parent.row["call"]["request"]["spec"]["cwd"]):
        row["cwd"] = cwd
    lifecycle.launch_step(state, allocation, state.ledger.next_id("launch"), row)
    state.ledger.touch(allocation.job)


def _is_up(state: State, name: str) -> bool:
    return name in state.nodes and state.nodes[name].row["state"] == "up"
