"""The requests that wait, first come first served."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from math import inf
from operator import attrgetter

from controlplane.scheduling.explanations import needs
from controlplane.scheduling.model import Holding, Request, Wait
from controlplane.scheduling.pool import Pool

_BY_ID = attrgetter("id")


class Entry:
    """A request that waits, with what a scan needs in order to pass over it quickly."""

    __slots__ = ("count", "id", "least_cpus", "least_memory", "limit", "parked", "request")

    def __init__(self, request: Request, count: int) -> None:
        shape = request.shape
        self.request = request
        self.id = request.id
        self.count = count
        self.least_cpus = 1 if shape.overcommit else shape.tasks * shape.cpus_per_task
        self.least_memory = shape.memory_per_task + shape.memory_per_node
        self.limit = inf if request.time_limit is None else request.time_limit
        self.parked = False
        """The usable nodes could not hold it even if idle, so it holds nobody up."""


def join(line: list[Entry], entry: Entry) -> None:
    if line and line[-1].id > entry.id:
        insort(line, entry, key=_BY_ID)
    else:
        line.append(entry)


def leave(line: list[Entry], entry: Entry) -> None:
    del line[0 if line[0] is entry else bisect_left(line, entry.id, key=_BY_ID)]


class Queue:
    """One line. The methods that do nothing here are for orders that depend on who holds what."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._line: list[Entry] = []

    def insert(self, entry: Entry) -> None:
        join(self._line, entry)

    def discard(self, entry: Entry) -> None:
        leave(self._line, entry)

    def first(self) -> Entry | None:
        return self._line[0] if self._line else None

    def candidates(self, depth: int | None) -> Iterator[Entry]:
        """Those worth trying to backfill, in order. The caller may start each before it asks for the next."""
        pool = self.pool
        for entry in self._worth_trying(islice(self._line, 1, depth)):
            while entry.count and entry.least_cpus <= pool.free_cpus:
                before = entry.count
                yield entry
                if entry.count == before:
                    break

    def in_order(self, depth: int | None) -> Iterable[Entry]:
        return islice(self._line, depth)

    def outranks(self, entry: Entry, other: Entry) -> bool:
        return False

    def _worth_trying(self, entries: Iterable[Entry]) -> list[Entry]:
        cpus, memory = self.pool.free_cpus, self.pool.most_free_memory
        return [entry for entry in entries if entry.least_cpus <= cpus and entry.least_memory <= memory]

    def ahead_of(self, entry: Entry, most: int) -> list[Entry] | None:
        """Those to be served before it, unless they are more than `most`."""
        position = bisect_left(self._line, entry.id, key=_BY_ID)
        return self._line[:position] if position <= most else None

    def why_behind(self, request: Request, head: Request) -> Wait | None:
        if head.id > request.id:
            return None
        return Wait("priority", f"job {head.id} came first, and is waiting for {needs(head.shape)}")

    def first_without(self, holding: Holding, first: Callable[[], Entry | None]) -> Entry | None:
        """What `first` would give if the holding were released."""
        return first()

    def keep_first(self, entry: Entry) -> None:
        """Resources are being saved up for it, so it must stay first until it starts."""

    def served(self, entry: Entry, holding: Holding) -> None:
        pass

    def charge(self, holding: Holding, sign: int) -> None:
        pass

    def nodes_changed(self) -> None:
        pass
