"""The promise made to a blocked head, and what may pass it without breaking that promise.

When the head waits for work that has no time limit, no time can be promised. Requests with a limit may then pass, since
each will be gone in a known time. Those without may use only what the head can spare, and all that passed in this way
are counted as staying for ever. So the endless work in the head's way only ever shrinks.
"""

from math import inf

from controlplane.scheduling.future import Future
from controlplane.scheduling.model import Holding
from controlplane.scheduling.placement import Machine, Placement, Shape
from controlplane.scheduling.pool import Pool
from controlplane.scheduling.queue import Entry

_STEPS_FOR_EACH_RELEASE = 100
"""A promise that took more steps to work out is kept over several releases. It stays safe, but may not be earliest."""


class Promise:
    def __init__(self, pool: Pool, head: Entry) -> None:
        self.head = head
        self.time = inf
        self.spare_cpus = 0
        self._pool = pool
        self._future: Future | None = None
        """None if counting CPUs is enough."""
        self._planned: Placement = ()
        self._refused: set[Shape] = set()
        self._steps = 0
        if pool.can_count(head.request.shape):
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
        self._future, self._planned = future, planned or pool.place_when_idle(shape) or ()
        self._steps += future.steps + len(future.free)
        self.spare_cpus = pool.total.cpus

    def survives_release(self, holding: Holding) -> bool:
        """Call it before the pool releases the holding."""
        self._steps -= _STEPS_FOR_EACH_RELEASE
        if self._future is None or self._steps < 0:
            return False
        if holding.ends > self.time or holding in self._pool.endless_overtakers:
            self._future.give_back(holding.placement)
        self._refused.clear()
        return True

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
        future.take(placement)
        if all(future.holds((share,)) for share in self._planned_on(placement)):
            return placement
        future.give_back(placement)
        if elsewhere := self._pool.place_in(shape, self._free_outside_plan(future)):
            future.take(elsewhere)
            return elsewhere
        future.take(placement)
        if planned := self._pool.place_in(self.head.request.shape, future.free):
            self._planned = planned
            return placement
        future.give_back(placement)
        self._refused.add(shape)
        return None

    def _planned_on(self, placement: Placement) -> Placement:
        nodes = {share.node for share in placement}
        return tuple(share for share in self._planned if share.node in nodes)

    def _free_outside_plan(self, future: Future) -> dict[str, Machine]:
        free = dict(self._pool.free)
        for share in self._planned:
            if now := free.get(share.node):
                then = future.free[share.node]
                free[share.node] = now._replace(
                    cpus=min(now.cpus, then.cpus - share.cpus),
                    memory=max(0, min(now.memory, then.memory - share.memory)),
                    gpus=max(0, min(now.gpus, then.gpus - share.gpus)),
                )
        return free
