"""Chooses what to stop so that a request that outranks it can start."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from operator import attrgetter

from controlplane.scheduling.accounts import Account, Amounts, Group, dominant, plus
from controlplane.scheduling.explanations import asks_for
from controlplane.scheduling.fairshare import FairQueue
from controlplane.scheduling.future import Future
from controlplane.scheduling.model import Holding
from controlplane.scheduling.placement import Placement, Shape, room, suits
from controlplane.scheduling.queue import Entry

_MOST_ALLOCATIONS = 32
"""That room is made for at one time."""


class Preemption:
    """One round for one user's requests. Whatever is leaving already counts as gone."""

    def __init__(self, queue: FairQueue, first: Entry, head: Shape | None = None) -> None:
        """With a `head` that comes before it, only nodes that are of no use to that one are cleared."""
        self._head = head
        self._queue, self._pool, self._first = queue, queue.pool, first
        self._claimant = queue.account_of(first.request)
        self._future = Future(self._pool, dict(self._pool.free))
        self._held: dict[Account | Group, Amounts] = {}
        self._gone: set[Holding] = set()
        for holding in self._pool.leaving:
            self._stop(holding, 1)

    def victims(self) -> list[Holding] | None:
        """None if the first request cannot be helped, and [] if it needs no more help."""
        own = self._claimant
        losers = set(filter(self._has_more, set(self._queue.preemptible.values())))
        others = [holding for holding, account in self._queue.preemptible.items() if account in losers]
        others.sort(key=attrgetter("started", "serial"), reverse=True)
        victims: list[Holding] | None = None
        for entry in islice(self._allocations(), _MOST_ALLOCATIONS):
            shape = entry.request.shape
            if not (idle := self._pool.place_when_idle(shape)):
                continue
            self._charge(own, idle, 1)
            stopped = self._make_room(shape, others)
            if stopped is None:
                break
            victims = (victims or []) + stopped
        return victims

    def _has_more(self, other: Account) -> bool:
        """Whether any of its holdings could be outranked."""
        own = self._claimant
        if other.group.priority != own.group.priority:
            return other.group.priority > own.group.priority
        if other.group is own.group:
            return self._share(other) > self._share(own)
        return self._share(other.group) / other.group.weight > self._share(own.group) / own.group.weight

    def _allocations(self) -> Iterator[Entry]:
        rest = (entry for entry in self._claimant.line[:_MOST_ALLOCATIONS] if entry is not self._first)
        return chain.from_iterable(repeat(entry, entry.count) for entry in chain([self._first], rest))

    def _make_room(self, shape: Shape, others: list[Holding]) -> list[Holding] | None:
        pool, future = self._pool, self._future
        if placement := pool.place_in(shape, future.free):
            future.take(placement)
            return []
        stopped = []
        rooms = {node: room(shape, free, pool.usable[node]) for node, free in future.free.items()}
        tasks = sum(rooms.values())
        for holding in others:
            if holding in self._gone or not self._is_outranked(holding) or not self._is_in_the_way(holding, shape):
                continue
            self._stop(holding, 1)
            stopped.append(holding)
            for node in [share.node for share in holding.placement if share.node in pool.usable]:
                fitting = room(shape, future.free[node], pool.usable[node])
                tasks += fitting - rooms.get(node, 0)
                rooms[node] = fitting
            if (tasks >= shape.tasks or shape.overcommit) and (placement := pool.place_in(shape, future.free)):
                break
        if placement is None:
            return None
        needed = []
        for holding in reversed(stopped):  # Spare the most invested of those that turn out not to matter.
            self._stop(holding, -1)
            if not future.holds(placement):
                self._stop(holding, 1)
                needed.append(holding)
        future.take(placement)
        return needed[::-1]

    def _is_in_the_way(self, holding: Holding, shape: Shape) -> bool:
        usable, head = self._pool.usable, self._head
        if head and any(self._could_use(head, share.node) for share in holding.placement):
            return False
        nodes = (share.node for share in holding.placement if not shape.nodelist or share.node in shape.nodelist)
        return any(node in usable and suits(shape, usable[node]) for node in nodes)

    def _could_use(self, shape: Shape, node: str) -> bool:
        whole = self._pool.usable.get(node)
        if whole is None or (shape.nodelist and node not in shape.nodelist) or not suits(shape, whole):
            return False
        return whole.gpus > 0 or not asks_for(shape)[1]

    def _is_outranked(self, holding: Holding) -> bool:
        """The loser must keep at least the winner's new share, so that it can never take the resources back."""
        loser, winner = self._queue.preemptible[holding], self._claimant
        if loser.group.priority != winner.group.priority:
            return True
        if loser.out_of_turn is holding:
            return False
        if loser.group is winner.group:
            return self._share(loser, holding.placement) >= self._share(winner)
        kept, won = self._share(loser.group, holding.placement), self._share(winner.group)
        return kept * winner.group.weight >= won * loser.group.weight - 1e-9

    def _share(self, holder: Account | Group, without: Placement = ()) -> float:
        return dominant(plus(self._held.get(holder, holder.held), without, -1), self._pool.total)

    def _stop(self, holding: Holding, sign: int) -> None:
        (self._gone.add if sign > 0 else self._gone.remove)(holding)
        self._future.give_back(holding.placement, sign)
        self._charge(self._queue.account_of(holding.request), holding.placement, -sign)

    def _charge(self, account: Account, placement: Placement, sign: int) -> None:
        for holder in (account, account.group):
            self._held[holder] = plus(self._held.get(holder, holder.held), placement, sign)
