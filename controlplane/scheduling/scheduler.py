"""The one scheduler, for the live cluster and for simulations alike."""

from collections.abc import Mapping
from math import inf

from controlplane.scheduling import explanations
from controlplane.scheduling.backfill import Promise
from controlplane.scheduling.explanations import Offers, needs
from controlplane.scheduling.fairshare import FairQueue
from controlplane.scheduling.future import start_of_last
from controlplane.scheduling.lanes import Lanes
from controlplane.scheduling.model import Holding, JobClass, Request, Wait
from controlplane.scheduling.placement import Machine, Placement, Shape, Share
from controlplane.scheduling.pool import Pool
from controlplane.scheduling.preemption import Preemption
from controlplane.scheduling.queue import Entry, Queue

__all__ = ["BACKFILL_DEPTH", "DEFAULT_POLICY", "POLICIES", "Holding", "JobClass", "Request", "Scheduler", "Wait"]

POLICIES = ("fcfs", "easy", "fairshare")
DEFAULT_POLICY = "fairshare"
BACKFILL_DEPTH = 1000

_MOST_AHEAD_IN_A_FORECAST = 100
_NODES_SEARCHED_FOR_EACH_REQUEST = 2


class Scheduler:
    def __init__(
        self,
        policy: str = DEFAULT_POLICY,
        classes: Mapping[str, JobClass] | None = None,
        backfill_depth: int | None = BACKFILL_DEPTH,
    ) -> None:
        """A backfill pass looks at `backfill_depth` requests. With None it looks at all, and is exact."""
        if policy not in POLICIES:
            raise ValueError(f"there is no policy {policy!r}; choose from {', '.join(POLICIES)}")
        if weightless := [name for name, each in (classes or {}).items() if each.weight <= 0]:
            raise ValueError(f"the weight of class {weightless[0]} must be above 0")
        self.policy = policy
        self._depth = backfill_depth
        self._pool = Pool()
        self._queue = FairQueue(self._pool, classes or {}) if policy == "fairshare" else Queue(self._pool)
        self._promise: Promise | None = None
        self._lanes = Lanes(self._pool, self._queue)
        self._preemption_is_due = False
        self._entries: dict[int, Entry] = {}
        self._parked: dict[int, Entry] = {}
        self._serial = 0
        self._nodes_changed = False
        self._undecided = False
        self._explained_at = 0
        self._free_offers, self._idle_offers = Offers(self._pool.free), Offers(self._pool.usable)

    def set_node(self, node: str, machine: Machine, usable: bool) -> None:
        if self._pool.machines.get(node) != machine or usable != (node in self._pool.usable):
            self._pool.set_node(node, machine, usable)
            self._nodes_changed = self._undecided = True

    def count_only(self, cpus: int) -> None:
        """In place of any node: CPUs that have no location. Requests must then be for tasks of one CPU and no more."""
        self._pool.most_tasks_on_a_node = cpus
        self.set_node("all", Machine(cpus), usable=True)

    def remove_node(self, node: str) -> None:
        self._pool.set_node(node, None, usable=False)
        self._nodes_changed = self._undecided = True

    def _survey(self) -> None:
        """Put off until it is needed, so that a thousand nodes that join cost one survey."""
        if not self._nodes_changed:
            return
        self._nodes_changed = False
        self._promise = None
        self._pool.survey()
        self._queue.nodes_changed()
        self._idle_offers.forget()
        for entry in self._parked.values():
            entry.parked = False
            self._queue.insert(entry)
        self._parked.clear()

    def add(self, request: Request, count: int = 1) -> None:
        """Ask for `count` allocations of the request's shape, in place of any earlier count."""
        if entry := self._entries.get(request.id):
            if count and entry.request == request:
                self._undecided |= count > entry.count
                entry.count = count
                return
            self.remove(request.id)
        if count:
            entry = self._entries[request.id] = Entry(request, count)
            self._lanes.note(request.shape, is_alone=len(self._entries) == 1)
            self._queue.insert(entry)
            self._undecided = True

    def remove(self, request_id: int) -> None:
        if entry := self._entries.pop(request_id, None):
            entry.count = 0
            if entry.parked:
                del self._parked[request_id]
            else:
                self._queue.discard(entry)
            self._undecided = True

    def hold(self, request: Request, placement: Placement, started: float) -> Holding:
        """Count a placement that was made elsewhere, or before a restart. Its nodes need not be known yet."""
        self._undecided, self._promise = True, None
        return self._hold(request, placement, started)

    def _hold(self, request: Request, placement: Placement, started: float) -> Holding:
        self._serial += 1
        holding = Holding(request, placement, started, self._serial)
        self._pool.hold(holding)
        self._queue.charge(holding, 1)
        return holding

    def release(self, holding: Holding) -> None:
        if self._promise and not self._promise.survives_release(holding):
            self._promise = None
        self._pool.release(holding)
        self._queue.charge(holding, -1)
        self._undecided = True

    def renew(self, holding: Holding, request: Request, started: float) -> None:
        """The next allocation in the holding's slot has begun."""
        moves = request.job_class != holding.request.job_class or request.owner != holding.request.owner
        if moves:
            self._queue.charge(holding, -1)
        holding.request, holding.started = request, started
        if moves:
            self._queue.charge(holding, 1)
        ends = inf if request.time_limit is None else started + request.time_limit
        if ends != holding.ends and holding not in self._pool.leaving:
            self._pool.set_end(holding, ends)
            self._undecided, self._promise = True, None

    def decide(self, now: float) -> list[Holding]:
        """Everything that can start now. It is held until it is released."""
        if not self._undecided:
            return []
        self._survey()
        pool = self._pool
        started: list[Holding] = []
        while self._entries and pool.free_cpus and (head := self._head()):
            placement = pool.place_now(head.request.shape) if head.least_cpus <= pool.free_cpus else None
            if placement is None:
                if self.policy != "fcfs" and len(self._entries) > 1:
                    self._backfill(head, now, started)
                break
            self._promise = None
            started.append(self._start(head, placement, now))
        self._undecided, self._preemption_is_due = False, True
        return started

    def _backfill(self, head: Entry, now: float, started: list[Holding]) -> None:
        pool, depth, blocked = self._pool, self._depth, head.request.shape
        give_up_at = inf if depth is None else pool.nodes_searched + depth * _NODES_SEARCHED_FOR_EACH_REQUEST
        promise, lanes = None, self._lanes
        if has_lanes := lanes.are_several and bool(lanes.heads(head, depth)):
            lanes.forget_promises()
        for entry in self._queue.candidates(depth):
            shape = entry.request.shape
            if shape == blocked:
                continue
            if promise is None:
                if self._promise is None or self._promise.head is not head:
                    self._promise = Promise(pool, head)
                promise = self._promise
                self._queue.keep_first(head)
            ends_in_time = entry.limit < inf and now + entry.limit <= promise.time
            others = lanes.in_the_way_of(entry, now) if has_lanes and pool.place_now(shape) else None
            if others:
                free = lanes.free_beside(others)
                placement = pool.place_in(shape, free) if ends_in_time else promise.place_among(shape, free)
            elif ends_in_time:
                placement = pool.place_now(shape)
            elif entry.least_cpus <= promise.spare_cpus:
                placement = promise.place_beside(shape)
            else:
                continue
            if placement and others is not None:
                lanes.count_as_taken(entry, others, placement)
            if placement:
                started.append(self._start(entry, placement, now))
                if entry.limit == inf:
                    pool.endless_overtakers.add(started[-1])
            elif pool.nodes_searched > give_up_at:
                break

    def _start(self, entry: Entry, placement: Placement, now: float) -> Holding:
        holding = self._hold(entry.request, placement, now)
        self._take_one(entry, holding)
        return holding

    def _take_one(self, entry: Entry, holding: Holding) -> None:
        self._queue.served(entry, holding)
        entry.count -= 1
        if not entry.count:
            del self._entries[entry.id]
            self._queue.discard(entry)

    def _head(self) -> Entry | None:
        while (entry := self._queue.first()) and not self._pool.is_feasible(entry.request.shape):
            self._queue.discard(entry)
            entry.parked = True
            self._parked[entry.id] = entry
        return entry

    def victims(self, now: float) -> list[Holding]:
        """Holdings to preempt. Each is named once, and counts as leaving until it is released."""
        queue, pool = self._queue, self._pool
        if not (isinstance(queue, FairQueue) and queue.preemptible and (self._preemption_is_due or self._undecided)):
            return []
        self._preemption_is_due = False
        self._survey()
        head = self._head()
        claims: list[tuple[Entry, Shape | None]] = [(entry, None) for entry in queue.claimants()]
        if head and self._lanes.are_several:
            claims += [(entry, head.request.shape) for entry in self._lanes.heads(head, self._depth)]
        for entry, ahead in claims:
            victims = Preemption(queue, entry, ahead).victims() if pool.is_feasible(entry.request.shape) else None
            if victims is None:
                continue
            for holding in victims:
                pool.leaving.add(holding)
                pool.set_end(holding, now)
            if victims:
                if ahead is None:
                    queue.keep_first(entry)
                self._undecided, self._promise = True, None
            return victims
        return []

    def successor(self, holding: Holding, now: float) -> Request | None:
        """Take the request that would be served next, if it could use exactly this holding and so may follow it."""
        if not self._entries or holding in self._pool.leaving:
            return None
        self._survey()
        entry, held = self._queue.first_without(holding, self._head), holding.request
        if entry is None:
            return None
        request = entry.request
        if (request.shape, request.owner, request.job_class) != (held.shape, held.owner, held.job_class):
            return None
        usable = self._pool.usable
        for share in holding.placement:
            if share.node not in usable or usable[share.node].reservation != held.shape.reservation:
                return None
        self._take_one(entry, holding)
        self._undecided |= self._pool.free_cpus > 0
        return request

    def has_room_for(self, shape: Shape) -> bool:
        """Whether it would fit now, with nobody waiting."""
        self._survey()
        return self._head() is None and self._pool.place_now(shape) is not None

    def used(self, node: str) -> Share:
        return self._pool.used(node)

    def free_cpus(self) -> dict[str, int]:
        """For each usable node outside any reservation."""
        free = self._pool.free
        unreserved = (node for node, machine in self._pool.usable.items() if machine.reservation is None)
        return {node: free[node].cpus if node in free else 0 for node in unreserved}

    def why_never(self, shape: Shape) -> str | None:
        """Why the cluster could not run this shape even if every node were up and idle."""
        self._survey()
        machines = self._pool.machines
        if not machines or (all(node in machines for node in shape.nodelist) and self._pool.is_feasible(shape)):
            return None
        return explanations.why_never(shape, machines)

    def explain(self, request: Request) -> Wait:
        self._survey()
        shape = request.shape
        if not self._pool.machines:
            return Wait("no_nodes", "no node has joined the cluster; start one with `cplane agent`")
        if missing := [node for node in shape.nodelist if node not in self._pool.machines]:
            return Wait("nodes_down", f"it needs node {missing[0]}, which has been removed from the cluster")
        if not self._pool.is_feasible(shape):
            nodes = "not drained or reserved" if shape.reservation is None else f"in reservation {shape.reservation}"
            offer = self._idle_offers.to(shape)
            return Wait("nodes_down", f"it needs {needs(shape)}, and the nodes that are up and {nodes} have {offer}")
        head = self._head()
        if head and head.id != request.id and (wait := self._queue.why_behind(request, head.request)):
            return wait
        if self._explained_at != self._pool.changes:
            self._explained_at = self._pool.changes
            self._free_offers.forget()
        return Wait("resources", f"it needs {needs(shape)}; free now: {self._free_offers.to(shape)}")

    def expected_start(self, request: Request, now: float) -> float | None:
        """If every job runs to its time limit and nothing more arrives. None if that does not tell."""
        self._survey()
        self._head()
        entry = self._entries.get(request.id)
        if entry is None or not self._pool.is_feasible(request.shape):
            return None
        ahead = self._queue.ahead_of(entry, _MOST_AHEAD_IN_A_FORECAST)
        return None if ahead is None else start_of_last(self._pool, [*ahead, entry], now, _MOST_AHEAD_IN_A_FORECAST)
