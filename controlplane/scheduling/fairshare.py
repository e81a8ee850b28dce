"""Orders requests by class priority, then class weight, then equally between users."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from itertools import count

from controlplane.scheduling.accounts import NOTHING, Account, Group, dominant, plus
from controlplane.scheduling.explanations import needs
from controlplane.scheduling.model import Holding, JobClass, Request, Wait
from controlplane.scheduling.pool import Pool
from controlplane.scheduling.queue import Entry, Queue, join, leave

_LAPS_FOR_ANY_REQUEST = 1000
"""A request wider than those that pass it is served out of turn after one lap, and any other after this many."""
_LEAST_DEPTH_FOR_A_USER = 5


class Level:
    """The classes of one priority. A lap has passed when they were given a whole cluster's worth."""

    def __init__(self) -> None:
        self.laps = 0.0
        self.turn = 0.0
        self.waiting_since: OrderedDict[Account, float] = OrderedDict()
        self.kept: Entry | None = None
        """It stays first, whatever the shares, until it starts."""
        self.kept_out_of_turn = False
        self.next_out_of_turn = 0.0


class FairQueue(Queue):
    def __init__(self, pool: Pool, classes: Mapping[str, JobClass]) -> None:
        super().__init__(pool)
        self._classes = classes
        self._groups: dict[str, Group] = {}
        self._waiting_groups: list[Group] = []
        self._levels: dict[int, Level] = {}
        self._accounts: dict[tuple[str, str], Account] = {}
        self._turns = count()
        self.preemptible: dict[Holding, Account] = {}

    def group_of(self, request: Request) -> Group:
        name = request.job_class
        if name not in self._groups:
            group = self._groups[name] = Group(name, self._classes.get(name, JobClass()))
            self._levels.setdefault(group.priority, Level())
        return self._groups[name]

    def account_of(self, request: Request) -> Account:
        key = (request.job_class, request.owner)
        if key not in self._accounts:
            self._accounts[key] = Account(self.group_of(request), request.owner, next(self._turns))
        return self._accounts[key]

    def _close_if_idle(self, account: Account) -> None:
        if not account.line and not account.holdings:
            del self._accounts[account.group.name, account.owner]

    def insert(self, entry: Entry) -> None:
        account = self.account_of(entry.request)
        join(account.line, entry)
        if len(account.line) == 1:
            group, level = account.group, self._levels[account.group.priority]
            level.waiting_since[account] = level.laps
            group.waiting += 1
            group.rerank(account, self.pool.total)
            if group.waiting == 1:
                group.turn = max(group.turn, level.turn)
                self._waiting_groups.append(group)

    def discard(self, entry: Entry) -> None:
        account = self.account_of(entry.request)
        group, level = account.group, self._levels[account.group.priority]
        leave(account.line, entry)
        if level.kept is entry:
            level.kept, level.kept_out_of_turn = None, False
        if not account.line:
            del level.waiting_since[account]
            account.rank, account.laps = None, 0
            group.waiting -= 1
            if not group.waiting:
                self._waiting_groups.remove(group)
            self._close_if_idle(account)

    def charge(self, holding: Holding, sign: int) -> None:
        account = self.account_of(holding.request)
        account.holdings += sign
        self._shift(account, holding, sign, next(self._turns))
        if sign < 0:
            self.preemptible.pop(holding, None)
            if account.out_of_turn is holding:
                account.out_of_turn = None
            self._close_if_idle(account)
        elif account.group.preemptible:
            self.preemptible[holding] = account

    def _shift(self, account: Account, holding: Holding, sign: int, turn: int) -> None:
        account.held = plus(account.held, holding.placement, sign)
        account.group.held = plus(account.group.held, holding.placement, sign)
        account.turn = turn
        account.group.rerank(account, self.pool.total)

    def nodes_changed(self) -> None:
        for account in self._accounts.values():
            account.group.rerank(account, self.pool.total)

    def _first_group(self) -> Group | None:
        groups = self._waiting_groups
        if len(groups) > 1:
            return min(groups, key=lambda group: group.order(self.pool.total))
        return groups[0] if groups else None

    def first(self) -> Entry | None:
        group = self._first_group()
        return (self._levels[group.priority].kept or group.first().line[0]) if group else None

    def claimants(self) -> list[Entry]:
        """Those that may preempt: the first, and the one that would be first by shares alone."""
        group, first = self._first_group(), self.first()
        if group is None or first is None:
            return []
        by_share = group.first().line[0]
        return [first] if by_share is first or self._levels[group.priority].kept_out_of_turn else [first, by_share]

    def first_without(self, holding: Holding, first: Callable[[], Entry | None]) -> Entry | None:
        if len(self._waiting_groups) == 1 and self._waiting_groups[0].waiting == 1:
            return first()
        account = self.account_of(holding.request)
        turn = account.turn
        self._shift(account, holding, -1, next(self._turns))
        entry = first()
        self._shift(account, holding, 1, turn)
        return entry

    def keep_first(self, entry: Entry) -> None:
        self._levels[self.group_of(entry.request).priority].kept = entry

    def served(self, entry: Entry, holding: Holding) -> None:
        account = self.account_of(entry.request)
        group, level = account.group, self._levels[account.group.priority]
        size = dominant(plus(NOTHING, holding.placement), self.pool.total)
        level.laps += size
        level.turn = max(level.turn, min(each.turn for each in self._waiting_groups if each.priority == group.priority))
        group.turn += size / group.weight
        if account.out_of_turn is holding:
            account.out_of_turn = None
        if level.kept is entry:
            if level.kept_out_of_turn:
                account.out_of_turn = holding
                level.next_out_of_turn = level.laps + 1
            level.kept, level.kept_out_of_turn = None, False
        if account.line[0] is entry:
            account.laps = 0
            level.waiting_since[account] = level.laps
            level.waiting_since.move_to_end(account)
        if level.kept is None and level.laps >= level.next_out_of_turn:
            self._keep_overdue(level, size)

    def _keep_overdue(self, level: Level, passing_size: float) -> None:
        """Shares alone would starve a user who holds much for long. Give them one allocation at a time beyond it."""
        account, since = next(iter(level.waiting_since.items()))
        if level.laps - since < 1:
            return
        account.laps += 1
        level.waiting_since[account] = level.laps
        level.waiting_since.move_to_end(account)
        entry = account.line[0]
        if account.out_of_turn or not account.group.held[0] or not (idle := self._size_when_idle(entry)):
            return
        if idle > passing_size or account.laps >= _LAPS_FOR_ANY_REQUEST:
            level.kept, level.kept_out_of_turn = entry, True

    def _size_when_idle(self, entry: Entry) -> float:
        return dominant(plus(NOTHING, self.pool.place_when_idle(entry.request.shape) or ()), self.pool.total)

    def _foremost(self, depth: int | None) -> tuple[list[Account], int | None]:
        """The users whom a pass looks at, and how many requests of each."""
        most_users = depth and max(1, depth // _LEAST_DEPTH_FOR_A_USER // len(self._waiting_groups))
        accounts = [account for group in self._waiting_groups for account in group.foremost(most_users)]
        return accounts, depth and max(1, depth // len(accounts))

    def in_order(self, depth: int | None) -> Iterator[Entry]:
        accounts, each_depth = self._foremost(depth)
        orders = {group: group.order(self.pool.total) for group in self._waiting_groups}
        accounts.sort(key=lambda account: (orders[account.group], account.rank))
        return (entry for account in accounts for entry in account.line[:each_depth])

    def outranks(self, entry: Entry, other: Entry) -> bool:
        return self.group_of(entry.request).priority < self.group_of(other.request).priority

    def candidates(self, depth: int | None) -> Iterator[Entry]:
        pool, groups = self.pool, self._waiting_groups
        accounts, each_depth = self._foremost(depth)
        orders = {group: group.order(pool.total) for group in groups}
        heap = []
        for account in accounts:
            if fitting := self._worth_trying(account.line[:each_depth]):
                heap.append((orders[account.group], account.rank, fitting[::-1], account))
        heapify(heap)
        while heap and pool.free_cpus:
            _, _, fitting, account = heappop(heap)
            while fitting:
                entry = fitting[-1]
                before = entry.count
                if before and entry.least_cpus <= pool.free_cpus:
                    yield entry
                if entry.count == before:
                    fitting.pop()
                    continue
                if account.line:  # Its share has grown, so another user may be next.
                    heappush(heap, (account.group.order(pool.total), account.rank, fitting, account))
                break

    def ahead_of(self, entry: Entry, most: int) -> list[Entry] | None:
        """A guess, in which the users of one priority take turns."""
        own = self.account_of(entry.request)
        position = bisect_left(own.line, entry.id, key=lambda each: each.id)
        ahead = []
        for group in self._waiting_groups:
            if group.priority > own.group.priority:
                continue
            order = group.order(self.pool.total)
            for account in group.foremost(None):
                sooner = (order, account.rank) < (own.group.order(self.pool.total), own.rank)
                line = account.line[: most + 1][: None if group.priority < own.group.priority else position + sooner]
                ahead += [((group.priority, at, order, account.rank), each) for at, each in enumerate(line)]
                if len(ahead) > most:
                    return None
        first = self.first()
        if first is None or first is entry:
            return []
        others = [each for _, each in sorted(ahead, key=lambda pair: pair[0]) if each is not first]
        return [first, *others]

    def why_behind(self, request: Request, head: Request) -> Wait | None:
        group, other = self.group_of(request), self.account_of(head)
        waiting = f"is waiting for {needs(head.shape)}"
        if other.group.priority != group.priority:
            if other.group.priority > group.priority:
                return None
            ranks = f"priority {other.group.priority}, before {group.name} at {group.priority}"
            return Wait("priority", f"job {head.id} is of class {other.group.name} ({ranks}), and {waiting}")
        if other.group is group and head.owner == request.owner:
            return super().why_behind(request, head)
        total = self.pool.total
        if other.group is group:
            own = self._accounts.get((request.job_class, request.owner))
            mine, theirs = dominant(own.held if own else NOTHING, total), dominant(other.held, total)
            shares = f"{request.owner} holds {mine:.0%} of the cluster and {head.owner} holds {theirs:.0%}"
        else:
            shares = " and ".join(
                f"class {each.name} holds {dominant(each.held, total):.0%} at weight {each.weight}"
                for each in (group, other.group)
            )
        return Wait("fair_share", f"{shares}; it is the turn of job {head.id}, which {waiting}")
