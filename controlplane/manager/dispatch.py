"""Turns the scheduler's grants into slots, and keeps busy slots supplied.

With short tasks the round trip to the manager would set the pace, so a slot whose tasks have been short is given its
next few in advance. They are recalled when the slot stalls, or when CPUs fall idle elsewhere.
"""

import signal

from controlplane.manager import lifecycle, retries
from controlplane.manager.model import Allocation, Node, Slot
from controlplane.manager.state import State
from controlplane.scheduling.placement import Share
from controlplane_schemas import causes


def dispatch(state: State) -> None:
    changed, state.changed_slots = list(state.changed_slots.values()), {}
    released = False
    for slot in changed:
        if slot.chain:
            lifecycle.start_successor(state, slot)
        elif not (slot.depth and _extend(state, slot)):
            state.drop_slot(slot)
            released = True
    for holding in state.scheduler.decide(state.ledger.now):
        if len(holding.placement) > 1 and "batch" in state.jobs[holding.request.id].spec:
            holding.placement = tuple(sorted(holding.placement, key=_in_name_order))  # As scripts expect of Slurm.
        slot_id = state.ledger.counters["launch"] + 1  # That of its first allocation.
        slot = state.add_slot(slot_id, holding, state.seats.choose(holding.request.shape, holding.placement))
        lifecycle.assign(state, state.jobs[holding.request.id], slot)
    hungry = [slot for slot in changed if slot.chain]
    while hungry := [slot for slot in hungry if len(slot.chain) <= slot.depth and _extend(state, slot)]:
        pass
    if released:
        _share_out(state)


def _in_name_order(share: Share) -> tuple[str, int, str]:
    stem = share.node.rstrip("0123456789")
    return stem, int(share.node.removeprefix(stem) or 0), share.node


def _extend(state: State, slot: Slot) -> bool:
    node = state.nodes.get(slot.placement[0].node)
    if node is None or not node.takes_work or node.reservation != slot.holding.request.shape.reservation:
        return False
    request = state.scheduler.successor(slot.holding, state.ledger.now)
    if request:
        lifecycle.assign(state, state.jobs[request.id], slot)
    return request is not None


def preempt(state: State) -> None:
    victims = state.scheduler.victims(state.ledger.now)
    slots = {slot.holding: slot for slot in state.slots.values()} if victims else {}
    cause = causes.cause("cancelled", retries.PREEMPTED, 128 + signal.SIGTERM, "preempted for a job that outranks it")
    for slot in (slots[holding] for holding in victims):
        slot.depth = 0
        recall(state, slot.chain[1:])
        for allocation in slot.chain[:1]:
            lifecycle.stop(state, allocation, cause)


def _share_out(state: State) -> None:
    """Take work back from the longest queue if it could start elsewhere."""
    longest = max(state.slots.values(), key=lambda slot: len(slot.chain), default=None)
    if longest and len(longest.chain) > 1 and state.scheduler.has_room_for(longest.holding.request.shape):
        recall(state, longest.chain[(len(longest.chain) + 1) // 2 :])


def recall_stalled(state: State) -> None:
    for slot in state.slots.values():
        if slot.stalled and len(slot.chain) > 1:
            slot.depth = 0  # Or what comes back would be queued here again.
            recall(state, slot.chain[1:])
        slot.stalled = True


def recall_from(state: State, node: Node) -> None:
    recall(state, [step.allocation for step in node.steps.values() if step.allocation.row["started"] is None])


def recall(state: State, queued: list[Allocation]) -> None:
    for allocation in queued:
        if "directive" not in allocation.row:
            lifecycle.direct(state, allocation, {"launch": allocation.id, "recall": True})
