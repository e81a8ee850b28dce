"""What a node is told of one step."""

from controlplane.manager.model import Allocation, Step
from controlplane_schemas.events.calls import Extent
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.nodes import Launch

_MANAGERS_OWN = ("env", "nodelist", "exclude", "lines", "dependencies", "constraint")
_FROM_THE_JOB = ("name", "array", "reservation", "routing", "distribution", "batch")
_NOT_SPAWNED = ("distribution", "terminal", "input")


def spec_for(step: Step, node: str, margin_percent: int) -> JobSpec:
    """Without the environment."""
    row, job = step.row, step.allocation.job.spec
    spec = job.copy()
    if "call" in row:
        inherited = {name: job[name] for name in _FROM_THE_JOB if name in job}  # type: ignore[literal-required]
        spec = {**inherited, **row["call"]["request"]["spec"]}  # type: ignore[typeddict-item]
    spec["programs"], spec["cwd"] = row.get("programs", spec["programs"]), row.get("cwd", spec["cwd"])
    if "array" in spec:
        spec["array"] = "0"  # Nodes need to know only that it is one.
    if "batch" in spec and (row["number"] or node != row["nodes"][0]):
        spec["batch"] = {**spec["batch"], "script": ""}
    elif "batch" in spec and (limit := _memory_limit(step.allocation, node, margin_percent)):
        spec["memory_limit"] = {"mib": limit, "per": "node"}
    for name in (*_MANAGERS_OWN, *(_NOT_SPAWNED if "origin" in row else ())):
        spec.pop(name, None)  # type: ignore[misc]
    return spec


def _memory_limit(allocation: Allocation, node: str, margin_percent: int) -> int:
    return (
        next(share.memory for share in allocation.slot.placement if share.node == node) * (100 + margin_percent) // 100
    )


def _extent(allocation: Allocation, node: str, margin_percent: int) -> Extent:
    shares, each = allocation.slot.placement, allocation.job.spec.get("cpus_per_task", 1)
    extent: Extent = {
        "nodes": [share.node for share in shares],
        "tasks": [share.tasks for share in shares],
        "cpus": [*map(allocation.cpus_in, shares)],
    }
    if "batch" in allocation.job.spec and allocation.job.spec["batch"]["fills"]:
        extent["tasks"] = [cpus // each for cpus in extent["cpus"]]
    if limit := _memory_limit(allocation, node, margin_percent):
        extent["memory_limit_mib"] = limit
    return extent


def launch_for(step: Step, node: str, margin_percent: int) -> Launch:
    allocation, call = step.allocation, step.row.get("call")
    launch: Launch = {
        "id": step.launch,
        "allocation": allocation.id,
        "slot": allocation.slot.id,
        "nodes": step.row["nodes"],
        "counts": step.row["counts"],
    }
    if allocation.job.row["is_array"]:
        launch["index"] = allocation.row["index"]
    if "lines" in allocation.job.spec:
        launch["line"] = allocation.job.spec["lines"][allocation.row["index"] - 1]
    cpus, gpus = allocation.slot.seating.get(node, ([], []))
    if call:
        own_cpus, gpus = call["seating"][node]
        cpus = own_cpus or cpus
    if cpus:
        launch["cpu_ids"] = cpus
    if gpus:
        launch["gpu_ids"] = gpus
    if "lifeline" in allocation.row:
        launch["lifeline"] = allocation.row["lifeline"]
    if step.row["number"]:
        launch["step"] = step.row["number"]
    if allocation.is_topology:
        launch["topology"] = True
    if "origin" in step.row:
        launch["origin"] = step.row["origin"]
    if allocation.row["attempt"] > 1:
        launch["attempt"] = allocation.row["attempt"]
    if "changes" in step.row:
        launch["changes"] = step.row["changes"]
    if call:
        launch["caller"] = call["caller"]
    if call or "batch" in allocation.job.spec:
        launch["extent"] = _extent(allocation, node, margin_percent)
    return launch
