"""Fits a step into its job's allocation, beside the steps that are running there."""

from collections.abc import Iterable, Iterator

from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Allocation, Need, shape_of
from controlplane.manager.seats import Seating
from controlplane.scheduling.explanations import count
from controlplane.scheduling.placement import Machine, Placement, Shape, Share, place, place_overcommitted
from controlplane.store.rows import CallRow
from controlplane_schemas.events.calls import StepRequest
from controlplane_schemas.names import job_label

_GPU_FIELDS = ("gpus", "gpus_per_node", "gpus_per_task")
_NODES_NAMED = 8


def capacity_of(allocation: Allocation) -> dict[str, Machine]:
    return {
        share.node: Machine(allocation.cpus_in(share), share.memory, share.gpus) for share in allocation.slot.placement
    }


def _holders(allocation: Allocation) -> Iterator[CallRow]:
    for step in allocation.later.values():
        if (call := step.row.get("call")) and "shares" in call and not step.finished:
            yield call


def free_in(allocation: Allocation) -> dict[str, Machine]:
    free = capacity_of(allocation)
    for call in _holders(allocation):
        for node, _, cpus, memory, gpus in call["shares"]:
            left = free[node]
            free[node] = Machine(left.cpus - cpus, max(0, left.memory - memory), max(0, left.gpus - gpus))
    return free


def need_of(allocation: Allocation, request: StepRequest) -> Need:
    """Refuses a step that would not fit even if the allocation were idle."""
    spec, job, capacity = request["spec"], allocation.job.spec, capacity_of(allocation)
    usable = _usable(allocation, request)
    if most_nodes := spec.pop("most_nodes", None):
        spec["nodes"] = min(most_nodes, len(usable))
    asked = shape_of(spec)._replace(nodelist=tuple(share.node for share in usable), exclusive=False)
    if not any(machine.memory for machine in capacity.values()):  # The job has no limit to share out.
        asked = asked._replace(memory_per_task=0, memory_per_node=0)
    inherits_gpus = not any(name in spec for name in _GPU_FIELDS)
    if inherits_gpus and not (request.get("bare") or asked.overcommit):
        asked = asked._replace(gpus_per_task=job.get("gpus_per_task", 0))
    all_gpus = inherits_gpus and not asked.gpus_per_task
    cpus, shape = sum(capacity[share.node].cpus for share in usable), asked
    for tasks in _widths(allocation, request, usable):
        # The job's -c is only a default, which gives way to a step with more tasks than the job.
        most = max(1, min(job.get("cpus_per_task", 1), cpus // tasks))
        for each in [spec["cpus_per_task"]] if "cpus_per_task" in spec else range(most, 0, -1):
            shape = asked._replace(tasks=tasks, cpus_per_task=each)
            need = Need(_arrangements(allocation, shape), all_gpus)
            if fit(need, capacity, capacity):
                return need
    raise Refusal("too_wide", _too_wide(allocation, shape, [capacity[share.node] for share in usable]))


def _usable(allocation: Allocation, request: StepRequest) -> list[Share]:
    spec, shares = request["spec"], allocation.slot.placement
    names = [share.node for share in shares]
    listed, excluded = set(spec.get("nodelist", names)), set(spec.get("exclude", ()))
    if strangers := listed.difference(names):
        has = ", ".join(names[:_NODES_NAMED]) + (", ..." if names[_NODES_NAMED:] else "")
        raise Refusal("too_wide", f"the step asks for node {min(strangers)}, but {_job(allocation)} has only {has}")
    wanted = listed - excluded
    usable = [share for share in shares[request.get("first_node", 0) :] if share.node in wanted]
    if len(usable) < (nodes := spec.get("nodes", 1)):
        left = f", of which its flags leave {len(usable)}" if len(usable) < len(shares) else ""
        has = f"{_job(allocation)} has {len(shares):,}{left}"
        raise Refusal("too_wide", f"the step needs {count(nodes, 'node')}, but {has}")
    return usable


def _widths(allocation: Allocation, request: StepRequest, usable: list[Share]) -> list[int]:
    """The numbers of tasks that would do, the best first."""
    spec, job = request["spec"], allocation.job.spec
    span = usable[: spec.get("nodes")]
    if "width" not in request:
        return [sum(program["tasks"] for program in spec["programs"])]
    if "tasks_per_node" in spec:
        return [len(span) * spec["tasks_per_node"]]
    fills = "batch" in job and job["batch"]["fills"]
    if fills and (request["width"] == "slots" or "cpus_per_task" in spec):
        each = spec.get("cpus_per_task") or job.get("cpus_per_task", 1)
        return [sum(max(1, share.cpus // each) for share in span)]
    return [sum(share.tasks for share in shares) for shares in ((span,) if fills else (usable, span))]


def _arrangements(allocation: Allocation, shape: Shape) -> tuple[Shape, ...]:
    """Without -N, a step is spread over all of the nodes if it can be, and else goes wherever there is room."""
    shares, job = allocation.slot.placement, allocation.job.spec
    if shape.nodes:
        return (shape._replace(nodes=min(shape.nodes, shape.tasks)),)
    if shape.tasks_per_node:
        return (shape,)
    spread = shape._replace(nodes=min(shape.tasks, len(shape.nodelist)))
    was_packed = "nodes" not in job or "tasks_per_node" in job
    if was_packed and (shape.tasks, spread.nodes) == (allocation.job.row["tasks"], len(shares)):
        spread = spread._replace(tasks_per_node=max(share.tasks for share in shares))
    return (spread, shape)


def fit(need: Need, free: dict[str, Machine], capacity: dict[str, Machine]) -> Placement | None:
    """Its shares, in the order of the job's nodes."""
    if need.all_gpus:
        free = {node: left for node, left in free.items() if left.gpus == capacity[node].gpus}
    for shape in need.shapes:
        found = place(shape, free, capacity) or (place_overcommitted(shape, free) if shape.overcommit else None)
        if found:
            shares = {each.node: each._replace(gpus=free[each.node].gpus) if need.all_gpus else each for each in found}
            return tuple(shares[node] for node in capacity if node in shares)
    return None


def seats_for(allocation: Allocation, placement: Placement, overlaps: bool, shares_cpus: bool) -> Seating:
    """Which of the allocation's CPUs and GPUs the step gets."""
    others = [] if overlaps else [call["seating"] for call in _holders(allocation)]
    seating: Seating = {}
    for share in placement:
        cpus, gpus = allocation.slot.seating.get(share.node, ([], []))
        taken = [each[share.node] for each in others if share.node in each]
        own_cpus = [] if shares_cpus else _untaken(cpus, (ids for ids, _ in taken))[: share.cpus]
        seating[share.node] = (own_cpus, _untaken(gpus, (ids for _, ids in taken))[: share.gpus])
    return seating


def _untaken(ids: list[int], taken: Iterable[list[int]]) -> list[int]:
    gone = set[int]().union(*taken)
    return [each for each in ids if each not in gone]


def _job(allocation: Allocation) -> str:
    job = allocation.job
    return f"job {job_label(job.id, allocation.row['index'] if job.row['is_array'] else None)}"


def _too_wide(allocation: Allocation, shape: Shape, machines: list[Machine]) -> str:
    nodes = min(shape.nodes or len(machines), shape.tasks)
    needs, has = [count(shape.tasks * shape.cpus_per_task, "CPU")], [count(sum(m.cpus for m in machines), "CPU")]
    if memory := shape.tasks * shape.memory_per_task + nodes * shape.memory_per_node:
        needs.append(f"{memory:,} MiB")
        has.append(f"{sum(machine.memory for machine in machines):,} MiB")
    if gpus := shape.gpus + shape.tasks * shape.gpus_per_task + nodes * shape.gpus_per_node:
        needs.append(count(gpus, "GPU"))
        has.append(count(sum(machine.gpus for machine in machines), "GPU"))
    where = f" on {count(nodes, 'node')}" if shape.nodes else ""
    if shape.tasks_per_node:
        where += f", at most {shape.tasks_per_node:,} a node"
    most = f", with at most {count(max(m.cpus for m in machines), 'CPU')} on one" if machines[1:] else ""
    return (
        f"the step needs {' and '.join(needs)} for {count(shape.tasks, 'task')}{where}, "
        f"but {_job(allocation)} has {' and '.join(has)} on {count(len(machines), 'node')}{most}"
    )
