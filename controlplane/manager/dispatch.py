"""Turns the scheduler's grants into slots, and keeps busy slots supplied.

With short tasks the round trip to the manager would set the pace, so a slot whose tasks have been short is given its
next few in advance. They are recalled when the slot stalls, or when CPUs fall idle elsewhere.
"""

from controlplane.manager import lifecycle
from controlplane.manager.model import Allocation, Slot
from controlplane.manager.state import State


def dispatch(state: State) -> None:
    changed, state.changed_slots = list(state.changed_slots.values()), {}
    released = False
    for slot in changed:
        if slot.chain:
            lifecycle.start_successor(state, slot)
        elif not (slot.depth and _extend(state, slot)):
            del state.slots[slot.id]
            state.scheduler.release(slot.placement)
            released = True
    for request, placement in state.scheduler.decide():
        slot_id = state.ledger.counters["launch"] + 1  # That of its first allocation.
        slot = state.slots[slot_id] = Slot(slot_id, request, placement)
        lifecycle.assign(state, state.jobs[request.id], slot)
    hungry = [slot for slot in changed if slot.chain]
    while hungry := [slot for slot in hungry if len(slot.chain) <= slot.depth and _extend(state, slot)]:
        pass
    if released:
        _share_out(state)


def _extend(state: State, slot: Slot) -> bool:
    node = state.nodes.get(slot.placement[0].node)
    if node is None or node.session is None or node.row["state"] != "up":
        return False
    request = state.scheduler.successor(slot.request)
    if request:
        lifecycle.assign(state, state.jobs[request.id], slot)
    return request is not None


def _share_out(state: State) -> None:
    """Take work back from the longest queue if it could start elsewhere."""
    longest = max(state.slots.values(), key=lambda slot: len(slot.chain), default=None)
    if longest and len(longest.chain) > 1 and state.scheduler.has_room_for(longest.request.shape):
        recall(state, longest.chain[(len(longest.chain) + 1) // 2 :])


def recall_stalled(state: State) -> None:
    for slot in state.slots.values():
        if slot.stalled and len(slot.chain) > 1:
            slot.depth = 0  # Or what comes back would be queued here again.
            recall(state, slot.chain[1:])
        slot.stalled = True


def recall(state: State, queued: list[Allocation]) -> None:
    for allocation in queued:
        if "directive" not in allocation.row:
            lifecycle.direct(state, allocation, {"launch": allocation.id, "recall": True})
