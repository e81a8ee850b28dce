"""The promise made to a blocked head, and what may pass it without breaking that promise.

When the head waits for work that has no time limit, no time can be promised. Requests with a limit may then pass, since
each will be gone in a known time. Those without may use only what the head can spare, and all that passed in this way
are counted as staying for ever. So the endless work in the head's way only ever shrinks.
"""

from collections.abc import Iterable
from math import inf

from controlplane.scheduling.future import Future
from controlplane.scheduling.model import Holding
from controlplane.scheduling.placement import Machines, Placement, Shape, Share, room
from controlplane.scheduling.pool import Pool, covers
from controlplane.scheduling.queue import Entry

_COST_OF_A_REFUSAL = 100
"""In nodes searched."""
_STEPS_FOR_EACH_RELEASE = 100
"""A promise that took more steps to work out is kept over several releases. It stays safe, but may not be earliest."""


class Promise:
    def __init__(self, pool: Pool, head: Entry, with_nodes: bool = False) -> None:
        self.head = head
        self.time = inf
        self.spare_cpus = 0
        self._pool = pool
        self._future: Future | None = None
        """None if counting CPUs is enough."""
        self._planned: dict[str, Share] = {}
        self._spare_tasks: int | None = None
        """How many more of the head's tasks the future has room for than it needs. Counted when first asked for."""
        self._outside_plan: tuple[int, Machines] = (-1, {})
        self._refused: set[Shape] = set()
        self._steps = 0
        if pool.can_count(head.request.shape) and not with_nodes:
            self._count()
        else:
            self._plan()

    def _count(self) -> None:
        pool = self._pool
        spare, time = pool.free_cpus - self.head.least_cpus, -inf
        for ends, _, holding in pool.by_end:
            if spare >= 0 and ends > time:
                break
            spare += holding.cpus
            time = ends
        if spare >= 0:
            self.time, self.spare_cpus = time, spare
        else:
            staying = sum(holding.cpus for holding in pool.endless_overtakers)
            self.spare_cpus = pool.total.cpus - staying - self.head.least_cpus

    def _plan(self) -> None:
        pool, shape = self._pool, self.head.request.shape
        future = Future(pool, dict(pool.free))
        if planned := future.wait_for(shape, list(pool.by_end)):
            self.time = future.time
        else:
            self._steps = future.steps
            future = Future(pool, dict(pool.usable))
            for holding in pool.endless_overtakers:
                future.take(holding.placement)
            planned = pool.place_in(shape, future.free)
        # If earlier overtakers leave it no room, keep new ones off the nodes that it would get on an idle cluster.
        self._future = future
        self._adopt(planned or pool.place_when_idle(shape) or ())
        self._steps += future.steps + len(future.free)
        self.spare_cpus = pool.total.cpus

    def _adopt(self, planned: Placement) -> None:
        self._planned = {share.node: share for share in planned}

    def survives_release(self, holding: Holding) -> bool:
        """Call it before the pool releases the holding."""
        self._steps -= _STEPS_FOR_EACH_RELEASE
        if self._future is None or self._steps < 0:
            return False
        if holding.ends > self.time or holding in self._pool.endless_overtakers:
            self._shift(self._future, holding.placement, 1)
        self._refused.clear()
        return True

    def count_as_taken(self, placement: Placement) -> None:
        if self._future:
            self._shift(self._future, placement, -1)

    def place_among(self, shape: Shape, free: Machines) -> Placement | None:
        """As `place_beside`, in a part of what is free."""
        placement = self._pool.place_in(shape, self.outside_plan(free))
        cpus = sum(share.cpus for share in placement or ())
        if placement is None or cpus > self.spare_cpus:
            return None
        self.spare_cpus -= 0 if self._future else cpus
        self.count_as_taken(placement)
        return placement

    def place_beside(self, shape: Shape) -> Placement | None:
        """A placement for work that will still be there when the head starts. It is counted as taken."""
        placement = None if self._refused and shape in self._refused else self._pool.place_now(shape)
        if placement is None:
            return None
        future = self._future
        if future is None:
            cpus = sum([share.cpus for share in placement])
            if cpus > self.spare_cpus:
                return None
            self.spare_cpus -= cpus
            return placement
        self._shift(future, placement, -1)
        if self._leaves_room(future, placement):
            return placement
        self._shift(future, placement, 1)
        if elsewhere := self._pool.place_in(shape, self._free_outside_plan()):
            self._shift(future, elsewhere, -1)
            return elsewhere
        self._pool.nodes_searched += 2 * len(self._pool.free) + _COST_OF_A_REFUSAL
        self._refused.add(shape)
        return None

    def _leaves_room(self, future: Future, taken: Placement) -> bool:
        """Whether the head still fits, where it was planned or elsewhere."""
        touched = (self._planned[share.node] for share in taken if share.node in self._planned)
        if all(covers(future.free.get(share.node), share) for share in touched):
            return True
        shape = self.head.request.shape
        if self._spare_tasks is None:
            self._spare_tasks = self._room(future, future.free) - shape.tasks
        if self._spare_tasks < 0 or not (planned := self._pool.place_in(shape, future.free)):
            return False
        self._adopt(planned)
        return True

    def _shift(self, future: Future, placement: Placement, sign: int) -> None:
        if self._spare_tasks is None:
            future.give_back(placement, sign)
            return
        nodes = [share.node for share in placement]
        before = self._room(future, nodes)
        future.give_back(placement, sign)
        self._spare_tasks += self._room(future, nodes) - before

    def _room(self, future: Future, nodes: Iterable[str]) -> int:
        shape, free, usable = self.head.request.shape, future.free, self._pool.usable
        return sum([room(shape, free[node], usable[node]) for node in nodes if node in free])

    def _free_outside_plan(self) -> Machines:
        if self._outside_plan[0] != self._pool.changes:
            self._outside_plan = self._pool.changes, self.outside_plan(self._pool.free)
        return self._outside_plan[1]

    def outside_plan(self, free: Machines) -> Machines:
        """What of `free` the head will not need."""
        outside = {}
        for node, now in free.items():
            if self._future and (share := self._planned.get(node)):
                then = self._future.free.get(node)
                if then is None or then.cpus <= share.cpus:
                    continue
                now = now._replace(
                    cpus=min(now.cpus, then.cpus - share.cpus),
                    memory=max(0, min(now.memory, then.memory - share.memory)),
                    gpus=max(0, min(now.gpus, then.gpus - share.gpus)),
                )
            outside[node] = now
        return outside
