"""Takes in the steps that a job's processes ask for, and starts each once there is room for it in the allocation."""

from controlplane.manager import admission, call_ends, choices, fitting, lifecycle
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Allocation, Need, Node, Step
from controlplane.manager.state import State
from controlplane.scheduling.placement import Placement
from controlplane.store.rows import CallRow, StepRow
from controlplane_schemas import causes, limits
from controlplane_schemas.events.calls import Call, Caller, StepRequest
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.frames import STREAM_NAMES
from controlplane_schemas.timing import warning_time

_LONGEST_COMMAND = 500


def take_calls(state: State, node: Node, parent: Step, calls: list[Call]) -> None:
    allocation = parent.allocation
    for call in calls:
        step = allocation.calls.get((parent.launch, node.name, call["number"]))
        if step is None and "request" in call:
            try:
                step = _take_in(state, node, parent, call["number"], call["request"])
            except Refusal as refusal:
                # Not recorded: the allocation never grows, so a repeat gets the same answer.
                answer = {"number": call["number"], "state": "refused", "message": str(refusal)}
                state.orders.answer(node, parent.launch, answer)  # type: ignore[arg-type]
        if step is None:
            continue
        if "stop" in call:
            cause = call_ends.cancellation("the command that started it was ended", call["stop"])
            call_ends.stop(state, step, cause, call["stop"])
        if call["state"] == "finished" and step.open and not step.finished:
            step.finished = True
            state.roomier[allocation.id] = allocation
        if call_ends.answer_of(step)["state"] != call["state"].replace("finished", "started"):
            call_ends.tell_caller(state, step)


def _take_in(state: State, node: Node, parent: Step, number: int, request: StepRequest) -> Step:
    allocation, spec = parent.allocation, request["spec"]
    if allocation.is_topology:
        raise Refusal("invalid", causes.NO_STEPS_IN_A_DEVICE)
    if "cause" in allocation.row:
        raise Refusal("ended", "the job is ending, so no step can start")
    if len(allocation.steps) >= limits.MAX_STEPS:
        raise Refusal("too_many", f"the job has had {limits.MAX_STEPS:,} steps, which is the limit")
    admission.check_text(spec)
    admission.check_environment(request["changes"]["set"])
    admission.check_demands(spec)
    if parent.row["number"] or spec.get("overcommit"):  # It would wait for what its own caller holds.
        request["overlap"] = True
    need = fitting.need_of(allocation, request)
    argv, job = spec["programs"][0]["argv"], allocation.job.spec
    caller: Caller = {
        "node": node.name,
        "number": number,
        "bare": request.get("bare", False),
        "copied": "batch" in job and job.get("output", "/dev/stdout") not in STREAM_NAMES,
    }
    call: CallRow = {
        "parent": parent.launch,
        "caller": caller,
        "name": choices.name_of(spec),
        "command": "\0".join(argv)[:_LONGEST_COMMAND].split("\0"),
        "tasks": need.shapes[0].tasks,
        "distribution": spec.get("distribution") or job.get("distribution", "block"),
        "started": None,
        "ended": None,
        "request": {**request, "changes": {"set": {}, "unset": []}},
    }
    row: StepRow = {"number": len(allocation.steps), "nodes": [], "counts": [], "call": call}
    row["changes"] = request["changes"]
    step = state.add_step(state.ledger.next_id("launch"), row, allocation, {})
    step.need = need
    state.save_step(step)
    state.roomier[allocation.id] = allocation
    return step


def start_waiting(state: State) -> None:
    """In the order of their calls. One that does not fit holds none of the others up."""
    allocations, state.roomier = state.roomier.values(), {}
    for allocation in allocations:
        if waiting := [step for step in allocation.later.values() if not step.row["nodes"]]:
            _start_what_fits(state, allocation, waiting)


def _start_what_fits(state: State, allocation: Allocation, waiting: list[Step]) -> None:
    capacity, free = fitting.capacity_of(allocation), fitting.free_in(allocation)
    too_big: set[Need] = set()
    for step in waiting:
        request = step.row["call"]["request"]
        need = step.need = step.need or fitting.need_of(allocation, request)
        if request.get("overlap"):
            placement = fitting.fit(need, capacity, capacity)
        else:
            placement = None if need in too_big else fitting.fit(need, free, capacity)
        if placement and (gone := [share.node for share in placement if share.node not in state.nodes]):
            cause = causes.node_fault("lost", "node_lost", gone[0], f"node {gone[0]} has been removed")
            call_ends.stop(state, step, cause)
        elif placement:
            _start(state, step, need, placement)
            free = fitting.free_in(allocation)
        else:
            too_big.add(need)


def _start(state: State, step: Step, need: Need, placement: Placement) -> None:
    allocation, call, shape = step.allocation, step.row["call"], need.shapes[0]
    request, job = call["request"], allocation.job.spec
    spec, overlaps = request["spec"], request.get("overlap", False)
    has_width = "cpus_per_task" in spec or "cpus_per_task" in job
    shares_cpus = overlaps or (job.get("exclusive", False) and not has_width)
    call["seating"] = fitting.seats_for(allocation, placement, overlaps, shares_cpus)
    if not overlaps:
        call["shares"] = list(placement)
    if "width" in request:
        spec["programs"][0]["tasks"] = shape.tasks
    if has_width or not job.get("exclusive"):
        spec["cpus_per_task"] = shape.cpus_per_task
    spec["gpus_per_task"], spec["exclusive"] = shape.gpus_per_task, shares_cpus
    if spec.get("memory_per_task") or spec.get("memory_per_node"):
        admission.settle_memory(state.policy, spec)
    _note_time(call["caller"], job, lifecycle.time_left(state, allocation))
    call["started"], step.need = state.ledger.now, None
    step.row["nodes"], step.row["counts"] = [each.node for each in placement], [each.tasks for each in placement]
    lifecycle.send_step(state, step)
    call_ends.tell_caller(state, step)
    state.ledger.touch(allocation.job)


def _note_time(caller: Caller, job: JobSpec, left: float | None) -> None:
    if left is None:
        return
    caller["time_left"] = left
    if (warning := job.get("warning")) and not (warning["script"] and "batch" in job):
        after = warning_time(job["time_limit"], warning["seconds"]) - (job["time_limit"] - left)
        if after > 0:
            caller["alarm"] = {"after": after, "signal": warning["signal"]}
