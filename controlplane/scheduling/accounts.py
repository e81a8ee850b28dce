"""Who holds how much, and in what order that puts them."""

from heapq import heapify, heappop, heappush

from controlplane.scheduling.model import Holding, JobClass
from controlplane.scheduling.placement import Machine, Placement
from controlplane.scheduling.queue import Entry

Amounts = tuple[int, int, int]
"""CPUs, memory and GPUs."""

NOTHING: Amounts = (0, 0, 0)


def plus(amounts: Amounts, placement: Placement, sign: int = 1) -> Amounts:
    cpus, memory, gpus = amounts
    for share in placement:
        cpus, memory, gpus = cpus + sign * share[2], memory + sign * share[3], gpus + sign * share[4]
    return cpus, memory, gpus


def dominant(amounts: Amounts, total: Machine) -> float:
    """The largest fraction of any one resource."""
    cpus, memory, gpus = amounts
    return max(cpus / (total[0] or 1), memory / (total[1] or 1), gpus / (total[2] or 1))


class Account:
    """One user in one class."""

    def __init__(self, group: "Group", owner: str, turn: int) -> None:
        self.group = group
        self.owner = owner
        self.line: list[Entry] = []
        self.held = NOTHING
        self.holdings = 0
        self.turn = turn
        """Breaks ties between equal shares: the lowest has waited longest."""
        self.rank: tuple[float, int, Account] | None = None
        """Its live item in the group's heap, while it waits."""
        self.laps = 0
        """How often a whole cluster's worth went to others while its first request waited."""
        self.out_of_turn: Holding | None = None


class Group:
    """The users of one class."""

    def __init__(self, name: str, job_class: JobClass) -> None:
        self.name = name
        self.priority, self.weight, self.preemptible = job_class
        self.held = NOTHING
        self.turn = 0.0
        self.waiting = 0
        self._ranks: list[tuple[float, int, Account]] = []

    def order(self, total: Machine) -> tuple[int, float, float]:
        return self.priority, dominant(self.held, total) / self.weight, self.turn

    def rerank(self, account: Account, total: Machine) -> None:
        """Its old item stays in the heap until it surfaces, or until such items are most of it."""
        account.rank = None
        if len(self._ranks) > 2 * self.waiting + 8:
            self._ranks = [rank for rank in self._ranks if rank[2].rank is rank]
            heapify(self._ranks)
        if account.line:
            account.rank = (dominant(account.held, total), account.turn, account)
            heappush(self._ranks, account.rank)

    def first(self) -> Account:
        while self._ranks[0][2].rank is not self._ranks[0]:
            heappop(self._ranks)
        return self._ranks[0][2]

    def foremost(self, most: int | None) -> list[Account]:
        """The top of the heap, which is roughly those with the least."""
        self.first()
        return [rank[2] for rank in self._ranks[:most] if rank[2].rank is rank]
