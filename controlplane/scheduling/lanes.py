"""Promises for jobs that wait for other nodes than the head does.

With only the head's, a queue for the GPUs or in a reservation would leave every wide job elsewhere to starve.
"""

from math import inf

from controlplane.scheduling.backfill import Promise
from controlplane.scheduling.explanations import asks_for
from controlplane.scheduling.placement import Machines, Placement, Shape
from controlplane.scheduling.pool import Pool
from controlplane.scheduling.queue import Entry, Queue

_MOST_LANES = 4
_ANY_NODE = (None, (), (), False)


def lane_of(shape: Shape) -> tuple[object, ...]:
    return shape.reservation, shape.constraint, shape.nodelist, asks_for(shape)[1]


class Lanes:
    def __init__(self, pool: Pool, queue: Queue) -> None:
        self.are_several = False
        """Some request has asked for particular nodes since the queue was last empty."""
        self._pool, self._queue = pool, queue
        self._heads: dict[tuple[object, ...], Entry] = {}
        """Each stays until it starts."""
        self._promises: dict[Entry, Promise] = {}

    def note(self, shape: Shape, is_alone: bool) -> None:
        self.are_several = (self.are_several and not is_alone) or lane_of(shape) != _ANY_NODE

    def forget_promises(self) -> None:
        self._promises.clear()

    def heads(self, first: Entry, depth: int | None) -> list[Entry]:
        """The foremost request of each lane but that of `first`."""
        own = lane_of(first.request.shape)
        heads = self._heads = {
            lane: head for lane, head in self._heads.items() if head.count and lane != own and self._is_feasible(head)
        }
        for entry in self._queue.in_order(depth):
            lane = lane_of(entry.request.shape)
            is_open = self._queue.outranks(entry, heads[lane]) if lane in heads else len(heads) < _MOST_LANES
            if lane != own and is_open and self._is_feasible(entry):
                heads[lane] = entry
        return list(heads.values())

    def _is_feasible(self, entry: Entry) -> bool:
        return self._pool.is_feasible(entry.request.shape)

    def in_the_way_of(self, entry: Entry, now: float) -> list[Promise]:
        """The promises that it could break. Among heads, the earlier has the right of way."""
        found = []
        for head in self._heads.values():
            if head is entry:
                break
            if head.count and not self._queue.outranks(entry, head):
                if head not in self._promises:
                    self._promises[head] = Promise(self._pool, head, with_nodes=True)
                if entry.limit == inf or now + entry.limit > self._promises[head].time:
                    found.append(self._promises[head])
        return found

    def free_beside(self, promises: list[Promise]) -> Machines:
        free: Machines = self._pool.free
        for promise in promises:
            free = promise.outside_plan(free)
        return free

    def count_as_taken(self, entry: Entry, promises: list[Promise], placement: Placement) -> None:
        if entry in self._heads.values():
            self._heads.pop(lane_of(entry.request.shape))
            self.forget_promises()
        for promise in promises:
            promise.count_as_taken(placement)
