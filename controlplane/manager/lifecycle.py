"""An allocation's life: assigned, started, told to stop, ended or given back."""

import bisect
import signal

from controlplane.manager import call_ends, retries
from controlplane.manager.model import Allocation, Job, Node, Slot, Step
from controlplane.manager.orders import directive_for
from controlplane.manager.state import State
from controlplane.store.rows import AllocationRow, PartRow, StepRow
from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.nodes import Directive, PartReport
from controlplane_schemas.names import job_label

_DEEPEST_QUEUE = 32
_QUEUED_SECONDS = 0.05
"""A slot is given about this much work in advance."""


def assign(state: State, job: Job, slot: Slot) -> None:
    """Give the job's next element to `slot`: to start at once if the slot is empty, else to follow."""
    number, index = state.ledger.next_id("launch"), job.take_index()
    row: AllocationRow = {
        "id": number,
        "job": job.id,
        "index": index,
        "attempt": job.attempt_of(index),
        "slot": slot.id,
        "shares": list(slot.placement),
        "seating": slot.seating,
        "started": None,
        "ended": None,
    }
    if job.may_run_again:
        row["lifeline"] = state.policy.lifeline
    allocation = state.add_allocation(row, job, slot)
    nodes = [share.node for share in slot.placement]
    counts = [1] + [0] * (len(nodes) - 1) if "batch" in job.spec else [share.tasks for share in slot.placement]
    launch_step(state, allocation, number, {"number": 0, "nodes": nodes, "counts": counts})
    state.save(allocation)
    if len(slot.chain) == 1:
        _start(state, allocation, state.ledger.now)


def launch_step(state: State, allocation: Allocation, launch: int, row: StepRow) -> None:
    send_step(state, state.add_step(launch, row, allocation, {}))


def send_step(state: State, step: Step) -> None:
    allocation, row = step.allocation, step.row
    step.open = {node: position for position, node in enumerate(row["nodes"])}
    if row["number"]:
        allocation.later[step.launch] = step
        if (directive := allocation.row.get("directive")) and "signal_count" in directive:
            row["signals_before"] = directive["signal_count"]
    state.ledger.put("steps", (allocation.id, step.launch), row)
    for node in state.nodes_of(step):
        node.steps[step.launch] = step
        state.orders.launch(node, step)


def time_left(state: State, allocation: Allocation) -> float | None:
    limit, now = allocation.job.spec.get("time_limit"), state.ledger.now
    return min(limit, max(0.0, limit - now + (allocation.row["started"] or now))) if limit else None


def _start(state: State, allocation: Allocation, when: float) -> None:
    job = allocation.job
    allocation.row["started"] = when
    state.save(allocation)
    job.count("running", 1)
    state.meters.tasks_started += job.row["tasks"]
    if allocation.id != allocation.slot.id:
        state.scheduler.renew(allocation.slot.holding, job.request, when)
    if allocation.row["attempt"] > 1 and not job.row["is_array"]:
        job.row["attempt"] = allocation.row["attempt"]
    known = job.row["nodes"]
    if job.row["is_array"]:
        known += [share.node for share in allocation.slot.placement if share.node not in known]
    else:
        known[:] = [share.node for share in allocation.slot.placement]
    if job.row["state"] == "pending":
        job.row["state"], job.row["started"] = "running", when
        if allocation.row["attempt"] == 1:
            state.meters.start_delays.observe(when - job.row["submitted"])
        state.ledger.announce("job.started", job=job.id, owner=job.row["owner"], state="running")


def direct(state: State, allocation: Allocation, change: Directive) -> None:
    allocation.row["directive"] = {**allocation.row.get("directive", change), **change}
    state.save(allocation)
    for step in allocation.live_steps:
        directive = directive_for(step)
        assert directive
        for name in step.open:
            state.orders.direct(state.nodes[name], directive)


def stop(state: State, allocation: Allocation, cause: Cause, first_signal: int = signal.SIGTERM) -> None:
    """End every task. The first cause stands; only SIGKILL overrides an earlier stop."""
    if (
        "cause" in allocation.row
        and allocation.row["cause"]["reason"] == retries.PREEMPTED
        and allocation.row.get("final")
    ):
        del allocation.row["cause"]  # It will not get the new attempt that preemption promises.
    if "cause" in allocation.row and first_signal != signal.SIGKILL:
        return
    if allocation.is_topology and cause["state"] == "lost":  # Its other devices go on, until no node is left.
        allocation.row["failure"] = cause
        state.save(allocation)
        return
    allocation.row.setdefault("cause", cause)
    grace = call_ends.grace_for(cause)
    direct(state, allocation, {"launch": allocation.id, "stop": int(first_signal), "grace": grace})
    if cause["state"] in ("completed", "failed"):
        cause = call_ends.cancellation("its job ended first")
    for step in [step for step in allocation.later.values() if "call" in step.row]:
        call_ends.stop(state, step, cause, first_signal, grace)


def fail(state: State, step: Step, cause: Cause) -> None:
    """A step with a caller fails alone, unless the cluster is at fault. Any other takes its job along."""
    row = step.allocation.row
    if "call" not in step.row and "cause" in row and causes.explains(cause, row["cause"]):
        row["cause"] = cause
        row.pop("stderr_tail", None)
        state.save(step.allocation)
    if "call" in step.row and cause["state"] != "lost":
        call_ends.stop(state, step, cause)
    else:
        stop(state, step.allocation, cause)


def take_report(state: State, node: Node, step: Step, report: PartReport) -> None:
    allocation = step.allocation
    is_open = node.name in step.open
    if report["state"] == "returned":
        if is_open:
            _take_returned(state, node, step)
        return
    call = step.row.get("call")
    if is_open and call and "failure" in report and "failure" not in call:
        call["failure"] = report["failure"]
        state.save_step(step)
    if is_open and not call and "failure" in report and "failure" not in allocation.row:
        allocation.row["failure"] = report["failure"]
        state.save(allocation)
    if is_open and not call and "stderr_tail" in report:
        _note_last_words(state, allocation, node, report["stderr_tail"])
    if is_open and report["state"] == "ended":
        for row in (allocation.row, allocation.job.row) if "cpu_seconds" in report else ():
            row["cpu_seconds"] = round(row.get("cpu_seconds", 0) + report["cpu_seconds"], 6)
            row["peak_mib"] = max(row.get("peak_mib", 0), report.get("peak_mib", 0))
        state.save(allocation)
        part: PartRow = {"exit_codes": report.get("exit_codes", []), "output": report.get("output", 0)}
        end_part(state, node, step, part, report.get("elapsed"))


def _note_last_words(state: State, allocation: Allocation, node: Node, tail: str) -> None:
    """Those of the node that the cause names, or if it names none, of the first that has any."""
    row = allocation.row
    cause = row.get("cause") or row.get("failure")
    if tail and cause and cause.get("node", None if "stderr_tail" in row else node.name) == node.name:
        row["stderr_tail"] = tail
        state.save(allocation)


def lose_part(state: State, node: Node, step: Step, why: str) -> None:
    stop(state, step.allocation, causes.node_fault("lost", "node_lost", node.name, f"node {node.name} {why}"))
    end_part(state, node, step, {"exit_codes": [], "output": None}, None)


def end_part(state: State, node: Node, step: Step, part: PartRow, elapsed: float | None) -> None:
    allocation = step.allocation
    position = step.open.pop(node.name)
    state.ledger.put("parts", (allocation.id, step.launch, position), part)
    if "call" in step.row and not part["exit_codes"]:
        step.row["call"].setdefault("silent", []).append(node.name)
        state.save_step(step)
    is_script = "batch" in allocation.job.spec and not (step.row["number"] or position)
    if is_script and (step.open or allocation.later):
        stop(state, allocation, allocation.row.get("failure") or causes.COMPLETED)
    call_ends.abandon(state, step, node.name)
    if step.open:
        return
    # Nodes hold on until now, because an ended part may still have to answer for the step's last fence. They hold
    # the first step until the very end, because the job's names and letters go with it.
    if step.row["number"]:
        _forget(state, step)
    if "call" in step.row:
        call_ends.conclude(state, step)
    allocation.later.pop(step.launch, None)
    state.ledger.touch(allocation.job)
    if not (allocation.steps[0].open or allocation.later):
        _forget(state, allocation.steps[0])
        _end(state, allocation, None if "call" in step.row else elapsed)


def _forget(state: State, step: Step) -> None:
    for member in state.nodes_of(step):
        member.steps.pop(step.launch, None)
        state.orders.forget(member, step.launch)


def _end(state: State, allocation: Allocation, elapsed: float | None) -> None:
    row, slot, now = allocation.row, allocation.slot, state.ledger.now
    if elapsed is not None and len(slot.placement) == 1:
        if row["started"] is None:
            _start(state, allocation, now)
        if slot.id != allocation.id and len(allocation.steps) == 1:
            row["started"] = now - elapsed  # The node started it, at a time that the manager did not see.
        slot.depth = min(2 * slot.depth + 1, _DEEPEST_QUEUE, int(_QUEUED_SECONDS / max(elapsed, 1e-4)))
    row.pop("directive", None)
    row.pop("seating", None)
    row["cause"] = row.get("cause") or row.get("failure") or causes.COMPLETED
    row["ended"] = now
    if row["started"] is not None:
        state.meters.tasks_ended[row["cause"]["state"]] += allocation.job.row["tasks"]
    state.save(allocation)
    _vacate(state, allocation)
    if not retries.run_again(state, allocation):
        record_end(state, allocation.job, row)


def _take_returned(state: State, node: Node, step: Step) -> None:
    """Work can go elsewhere only if it is still wanted, and no part of it can have run."""
    allocation = step.allocation
    if "cause" not in allocation.row and len(allocation.steps) == len(step.row["nodes"]) == 1:
        _take_back(state, allocation, node)
        return
    stop(state, allocation, causes.node_fault("lost", "node_lost", node.name, f"node {node.name} gave its tasks back"))
    end_part(state, node, step, {"exit_codes": [], "output": 0}, None)


def _take_back(state: State, allocation: Allocation, node: Node) -> None:
    (step,) = allocation.steps
    job, ledger = allocation.job, state.ledger
    step.open.clear()
    del node.steps[step.launch]
    state.orders.forget(node, step.launch)
    ledger.put("allocations", (allocation.id,), None)
    ledger.put("steps", (allocation.id, step.launch), None)
    _vacate(state, allocation)
    bisect.insort(job.row["progress"]["returned"], allocation.row["index"])
    if cancelled := job.row["cancelled"] or job.row.get("closed"):
        cancel_pending(state, job, cancelled)
        return
    if job.row["state"] == "running" and not any(job.row["progress"]["counts"].values()):
        job.row["state"], job.row["started"], job.row["nodes"] = "pending", None, []
        ledger.announce("job.requeued", job=job.id, owner=job.row["owner"], state="pending")
    ledger.touch(job)
    state.offer(job)


def _vacate(state: State, allocation: Allocation) -> None:
    slot, job = allocation.slot, allocation.job
    del job.allocations[allocation.row["index"]]
    if allocation.row["started"] is not None:
        job.count("running", -1)
    slot.chain.remove(allocation)
    slot.stalled = False
    state.vacated.append(allocation)
    state.changed_slots[slot.id] = slot


def start_successor(state: State, slot: Slot) -> None:
    """The node starts the next in a slot as soon as the one before it has ended."""
    first = slot.chain[0]
    if first.row["started"] is None and "cause" not in first.row:
        _start(state, first, state.ledger.now)


def record_end(state: State, job: Job, ended: AllocationRow) -> None:
    index, cause = ended["index"], ended["cause"]
    job.count(cause["state"], 1)
    if not job.row["is_array"]:
        job.row["cause"], job.row["culprit"] = cause, ended["id"]
    elif cause["state"] != "completed" and not job.row["cancelled"]:
        state.ledger.announce(
            "job.element_failed",
            job=job.id,
            index=index,
            state=cause["state"],
            reason=cause["reason"],
            exit_code=cause["exit_code"],
        )
        earlier = job.row["cause"]
        if earlier is None or (earlier["state"] == "cancelled" and cause["state"] != "cancelled"):
            job.row["cause"] = {**cause, "message": f"{job_label(job.id, index)}: {cause['message']}"}
            job.row["culprit"] = ended["id"]
    if job.row["is_array"]:
        state.endings[job.id, index] = cause["state"]
    settle_job(state, job)


def _drop_unassigned(job: Job, cause: Cause) -> None:
    job.row["cancelled"] = job.row["cancelled"] or cause
    job.count("cancelled", job.unassigned)
    progress = job.row["progress"]
    progress["cursor"], progress["returned"], progress["withdrawn"] = progress["size"], [], []


def cancel_job(state: State, job: Job, cause: Cause, first_signal: int = signal.SIGTERM) -> None:
    _drop_unassigned(job, cause)
    # Queued ones go first, so that none starts in the place of one that has just been stopped.
    for allocation in sorted(job.allocations.values(), key=lambda each: each.row["started"] is not None):
        stop(state, allocation, cause, first_signal)
    settle_job(state, job)


def cancel_pending(state: State, job: Job, cause: Cause) -> None:
    """Leave what is running, and start nothing more."""
    job.row["closed"] = cause
    if job.unassigned:
        _drop_unassigned(job, cause)
    settle_job(state, job)


def settle_job(state: State, job: Job) -> None:
    """End the job if nothing of it is left, and otherwise ask for what it still needs."""
    row = job.row
    state.ledger.touch(job)
    if job.allocations or job.unassigned:
        state.offer(job)
        return
    own = row["cause"] if row["cause"] and row["cause"]["reason"] != retries.PREEMPTED else None
    first, second = (row["cancelled"], row["cause"]) if row["is_array"] or not own else (own, row["cancelled"])
    cause = row["cause"] = first or second or causes.COMPLETED
    row["state"], row["ended"] = cause["state"], state.ledger.now
    state.drop_job(job)
    state.endings[job.id, None] = cause["state"]
    state.ledger.announce(
        "job.ended",
        job=job.id,
        owner=row["owner"],
        state=cause["state"],
        reason=cause["reason"],
        exit_code=cause["exit_code"],
    )
