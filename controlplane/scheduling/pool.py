"""The nodes, and what is held on them until when."""

from bisect import bisect_left, insort
from collections import OrderedDict
from math import inf

from controlplane.scheduling.model import Holding
from controlplane.scheduling.placement import (
    Machine,
    Machines,
    Placement,
    Shape,
    Share,
    is_plain,
    place,
    place_overcommitted,
    place_plain,
    room,
)
from controlplane_schemas.limits import MAX_TASKS_PER_NODE

_MOST_SHAPES_REMEMBERED = 20_000
_UNUSED = (0, 0, 0, 0)


class Pool:
    def __init__(self) -> None:
        self.machines: dict[str, Machine] = {}
        self.usable: dict[str, Machine] = {}
        self.free: dict[str, Machine] = OrderedDict()
        """What is left of each usable node that has a CPU free. A plain dict is slow to scan after many removals."""
        self.free_cpus = 0
        self.total = Machine(0)
        """Of the usable nodes."""
        self.largest = Machine(0)
        """No usable node has more of anything."""
        self.most_tasks_on_a_node = MAX_TASKS_PER_NODE
        self.counts_suffice = True
        """Whether a plain shape fits whenever enough CPUs are free, and a released CPU is always a free one."""
        self.by_end: list[tuple[float, int, Holding]] = []
        """The holdings that have a time limit."""
        self.endless_overtakers: set[Holding] = set()
        """Holdings that were backfilled and have no time limit."""
        self.leaving: set[Holding] = set()
        self._used: dict[str, tuple[int, ...]] = {}
        self._overdrawn: set[str] = set()
        """Nodes on which more CPUs are held than are usable."""
        self._idle_fits: dict[Shape, Placement | None] = {}
        self._misfits: set[Shape] = set()
        self._most_free: Machine | None = None
        """Like the misfits, it holds until something is released."""
        self.most_free_memory = inf
        """No node with a free CPU has more."""
        self.changes = 0
        self.nodes_searched = 0
        """In vain. It measures work without a clock."""

    def set_node(self, node: str, machine: Machine | None, usable: bool) -> None:
        """Call `survey` before the next placement."""
        if machine:
            self.machines[node] = machine
        else:
            self.machines.pop(node, None)
        if machine and usable:
            self.usable[node] = machine
        else:
            self.usable.pop(node, None)
        self._use((Share(node, 0, 0),), 1)

    def survey(self) -> None:
        self._idle_fits.clear()
        self._forget_misfits()
        cpus, memory, gpus, _, reservations = zip(Machine(0), *self.usable.values(), strict=True)
        self.total = Machine(sum(cpus), sum(memory), sum(gpus))
        self.largest = Machine(max(cpus), max(memory), max(gpus))
        self.counts_suffice = not any(reservations) and self.largest.cpus <= self.most_tasks_on_a_node

    def can_count(self, shape: Shape) -> bool:
        """Whether counting CPUs tells when the shape will fit."""
        return self.counts_suffice and not self._overdrawn and is_plain(shape)

    def used(self, node: str) -> Share:
        return Share(node, *self._used.get(node, _UNUSED))

    def left(self, node: str) -> Machine:
        """Of a usable node. Negative where more is held than it has."""
        whole, (_, cpus, memory, gpus) = self.usable[node], self._used.get(node, _UNUSED)
        return Machine(whole.cpus - cpus, whole.memory - memory, whole.gpus - gpus, whole.labels, whole.reservation)

    def hold(self, holding: Holding) -> None:
        holding.cpus = self._use(holding.placement, 1)
        limit = holding.request.time_limit
        if limit is not None:
            holding.ends = holding.started + limit
            insort(self.by_end, (holding.ends, holding.serial, holding))

    def release(self, holding: Holding) -> None:
        self._use(holding.placement, -1)
        self.set_end(holding, inf)
        self.leaving.discard(holding)
        if self._most_free:
            self._forget_misfits()

    def _forget_misfits(self) -> None:
        self._misfits.clear()
        self._most_free, self.most_free_memory = None, inf

    def set_end(self, holding: Holding, ends: float) -> None:
        if holding.ends < inf:
            del self.by_end[bisect_left(self.by_end, (holding.ends, holding.serial))]
        else:
            self.endless_overtakers.discard(holding)
        holding.ends = ends
        if ends < inf:
            insort(self.by_end, (ends, holding.serial, holding))

    def _use(self, placement: Placement, sign: int) -> int:
        """Returns the placement's CPUs. A simulation spends most of its time here, hence the shortcuts."""
        used, free, usable = self._used, self.free, self.usable
        total = gained = 0
        for share in placement:
            node, amounts = share[0], share[1:]
            total += amounts[1]
            whole, before = usable.get(node), used.pop(node, None)
            if whole and amounts[1] == whole[0] > 0:
                if sign > 0 and before is None:
                    used[node] = amounts
                    gained -= free.pop(node)[0]
                    continue
                if sign < 0 and before == amounts:
                    free[node] = whole
                    gained += whole[0]
                    continue
            tasks, cpus, memory, gpus = before or _UNUSED
            cpus, memory, gpus = cpus + sign * share[2], memory + sign * share[3], gpus + sign * share[4]
            if (after := (tasks + sign * share[1], cpus, memory, gpus)) != _UNUSED:
                used[node] = after
            spare = (whole[0] if whole else 0) - cpus
            if node in free:
                gained -= free[node][0]
            if whole and spare > 0:
                gained += spare
                memory, gpus = whole[1] - memory, whole[2] - gpus
                left = (spare, memory if memory > 0 else 0, gpus if gpus > 0 else 0, whole[3], whole[4])
                free[node] = tuple.__new__(Machine, left)
            else:
                free.pop(node, None)
            if spare < 0:
                self._overdrawn.add(node)
            elif self._overdrawn:
                self._overdrawn.discard(node)
        self.free_cpus += gained
        self.changes += 1
        return total

    def place_now(self, shape: Shape) -> Placement | None:
        if shape.tasks * shape.cpus_per_task > self.free_cpus and not shape.overcommit:
            return None
        if self.counts_suffice and is_plain(shape):
            return place_plain(shape.tasks, self.free, self.largest.cpus)
        if most := self._most_free:
            most = Machine(most.cpus, most.memory, most.gpus, frozenset().union(*shape.constraint), shape.reservation)
            if shape in self._misfits or not (shape.overcommit or room(shape, most, most)):
                return None
        found = self.place_in(shape, self.free)
        if found is None:
            self._misfits.add(shape)
            if self._most_free is None:
                cpus, memory, gpus, _, _ = zip(Machine(0), *self.free.values(), strict=True)
                self._most_free = Machine(max(cpus), max(memory), max(gpus))
                self.most_free_memory = max(memory)
        return found

    def place_in(self, shape: Shape, free: Machines) -> Placement | None:
        found = place(shape, free, self.usable, self.largest)
        self.nodes_searched += 0 if found else len(shape.nodelist or free)
        if found is None and shape.overcommit and (whole := self.place_when_idle(shape)):
            return whole if all(covers(free.get(share.node), share) for share in whole) else None
        return found

    def is_feasible(self, shape: Shape) -> bool:
        """Whether the usable nodes could hold it if they were idle."""
        if self.counts_suffice and is_plain(shape):
            return shape.tasks <= self.total.cpus
        return self.place_when_idle(shape) is not None

    def place_when_idle(self, shape: Shape) -> Placement | None:
        if shape not in self._idle_fits:
            if len(self._idle_fits) > _MOST_SHAPES_REMEMBERED:
                self._idle_fits.clear()
            if self.counts_suffice and is_plain(shape) and shape.tasks <= self.total.cpus:
                self._idle_fits[shape] = place_plain(shape.tasks, self.usable, self.largest.cpus)
            else:
                self._idle_fits[shape] = place_on_idle(shape, self.usable, self.largest)
        return self._idle_fits[shape]


def place_on_idle(shape: Shape, machines: Machines, largest: Machine | None = None) -> Placement | None:
    found = place(shape, machines, machines, largest)
    return found or (place_overcommitted(shape, machines) if shape.overcommit else None)


def covers(free: Machine | None, share: Share) -> bool:
    return free is not None and free.cpus >= share.cpus and free.memory >= share.memory and free.gpus >= share.gpus
