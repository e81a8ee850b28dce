"""What will be free later, if everything runs to its time limit."""

from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf

from controlplane.scheduling.model import Holding
from controlplane.scheduling.placement import Machine, Placement, Shape, room
from controlplane.scheduling.pool import Pool, covers
from controlplane.scheduling.queue import Entry


class Future:
    def __init__(self, pool: Pool, free: dict[str, Machine]) -> None:
        self._pool = pool
        self.free = free
        """A node that is not here is as it is in the pool."""
        self.time = -inf
        self.steps = 0
        """How many placements it has counted: the cost of making it again."""

    def give_back(self, placement: Placement, sign: int = 1) -> None:
        self.steps += 1
        for node, _, cpus, memory, gpus in placement:
            if node in self._pool.usable:
                was = self.free.get(node) or self._pool.left(node)
                now = (was[0] + sign * cpus, was[1] + sign * memory, was[2] + sign * gpus, was[3], was[4])
                self.free[node] = tuple.__new__(Machine, now)

    def take(self, placement: Placement) -> None:
        self.give_back(placement, -1)

    def holds(self, placement: Placement) -> bool:
        return all(covers(self.free.get(share.node), share) for share in placement)

    def wait_for(self, shape: Shape, ends: list[tuple[float, int, Holding]]) -> Placement | None:
        """Let the holdings in the heap `ends` end, an instant at a time, until the shape fits."""
        pool = self._pool
        rooms: dict[str, tuple[int, int]] = {}
        tasks = gpus = 0
        listed = frozenset(shape.nodelist)
        changed: Iterable[str] = self.free
        while True:
            # Running totals spare a placement at every instant.
            for node in changed:
                if node in pool.usable and (not listed or node in listed):
                    free = self.free[node]
                    if fitting := room(shape, free, pool.usable[node]):
                        had_tasks, had_gpus = rooms.get(node, (0, 0))
                        rooms[node] = fitting, free.gpus
                        tasks += fitting - had_tasks
                        gpus += free.gpus - had_gpus
            promising = tasks >= shape.tasks and gpus >= shape.gpus and len(rooms) >= (shape.nodes or 1)
            if promising and (found := pool.place_in(shape, self.free)):
                return found
            if shape.overcommit and (whole := pool.place_when_idle(shape)) and self.holds(whole):
                return whole
            if not ends:
                return None
            self.time = ends[0][0]
            changed = nodes = set[str]()
            while ends and ends[0][0] == self.time:
                placement = heappop(ends)[2].placement
                self.give_back(placement)
                nodes.update([share[0] for share in placement])


def start_of_last(pool: Pool, entries: list[Entry], now: float, most: int) -> float | None:
    """When the last entry first starts, if all start in order and within `most` allocations."""
    if sum(entry.count for entry in entries[:-1]) > most:
        return None
    future, ends = Future(pool, dict(pool.free)), list(pool.by_end)
    serial = 0
    for entry in entries:
        if not pool.is_feasible(entry.request.shape):
            continue
        for _ in range(entry.count):
            placement = future.wait_for(entry.request.shape, ends)
            if placement is None:
                return None
            start = max(now, future.time)
            if entry is entries[-1]:
                return start
            future.take(placement)
            if entry.limit < inf:
                serial -= 1
                heappush(ends, (start + entry.limit, serial, Holding(entry.request, placement, start)))
    return None
