"""Plays a trace rank by rank, to find how long it takes."""

from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf

from controlplane.workloads.faults import InvalidWorkload, fault
from controlplane.workloads.model import Action, Trace
from controlplane.workloads.platform import Platform

_EAGER_BYTES = 65536
"""A smaller send returns at once, as in SMPI."""
_TREE_PASSES = {"bcast": 1, "reduce": 1, "allreduce": 2}
_BARRIERS = ("barrier", "finalize")


@dataclass(eq=False, slots=True)
class _Pending:
    """A rank's side of a message or of a collective."""

    rank: int
    action: Action
    done: float = inf
    is_awaited: bool = False


def trace_seconds(trace: Trace, hosts: Sequence[int], platform: Platform) -> float:
    """`hosts` has the node of each rank."""
    return _Playback(trace, hosts, platform).seconds()


def _matches(wanted: Action, sent: Action) -> bool:
    assert wanted.route and sent.route
    return all(asked < 0 or asked == given for asked, given in zip(wanted.route, sent.route, strict=True))


class _Playback:
    """The rank whose clock is earliest acts next, so messages take the links in the order of time."""

    def __init__(self, trace: Trace, hosts: Sequence[int], platform: Platform) -> None:
        self._trace, self._hosts, self._platform = trace, hosts, platform
        self._ranks_on = Counter(hosts)
        self._now = 0.0
        self._due = [(0.0, rank) for rank in range(len(hosts))]
        self._sends: defaultdict[int, list[_Pending]] = defaultdict(list)
        self._receives: defaultdict[int, list[_Pending]] = defaultdict(list)
        """Both by destination: those that have not been matched."""
        self._gathered: list[_Pending] = []
        self._link_free: defaultdict[tuple[str, int], float] = defaultdict(float)
        self._backbone_free = 0.0

    def seconds(self) -> float:
        ranks = [self._play(rank) for rank in range(len(self._hosts))]
        blocked: dict[int, _Pending] = {}
        while self._due:
            self._now, rank = heappop(self._due)
            blocked.pop(rank, None)
            if (pending := next(ranks[rank], None)) is None:
                continue
            if pending.done < inf:
                heappush(self._due, (max(self._now, pending.done), rank))
            else:
                pending.is_awaited, blocked[rank] = True, pending
        if blocked:
            raise InvalidWorkload(
                [f"{self._place(each)}: this {each.action.name} waits for ever" for _, each in sorted(blocked.items())]
            )
        return self._now

    def _place(self, pending: _Pending) -> str:
        return f"{self._trace.files[pending.rank]}:{pending.action.line}"

    def _play(self, rank: int) -> Generator[_Pending, None, None]:
        """Yields each thing that the rank must wait for."""
        speed = self._platform.flops / self._ranks_on[self._hosts[rank]]
        requests: list[_Pending] = []
        for action in self._trace.ranks[rank]:
            name, pending = action.name, _Pending(rank, action)
            if name in ("send", "recv", "isend", "irecv"):
                self._post(pending)
                if name.startswith("i"):
                    requests.append(pending)
                else:
                    yield pending
            elif name == "waitall":
                yield from requests
                requests.clear()
            elif name == "wait":
                named = (each for each in requests if each.action.route == action.route)
                if request := next(named if action.route else reversed(requests), None):
                    requests.remove(request)
                    yield request
            elif name not in ("compute", "sleep"):
                self._join(pending)
                yield pending
            if action.flops or action.seconds:
                yield _Pending(rank, action, self._now + action.flops / speed + action.seconds)

    def _finish(self, pending: _Pending, time: float) -> None:
        pending.done = min(pending.done, time)
        if pending.is_awaited:
            heappush(self._due, (time, pending.rank))

    def _post(self, pending: _Pending) -> None:
        action = pending.action
        assert action.route
        sends, receives = self._sends[action.route[1]], self._receives[action.route[1]]
        if action.name.endswith("send"):
            if action.sent < _EAGER_BYTES:
                pending.done = self._now
            if receive := next((each for each in receives if _matches(each.action, action)), None):
                receives.remove(receive)
                self._transfer(pending, receive)
            else:
                sends.append(pending)
        elif send := next((each for each in sends if _matches(action, each.action)), None):
            sends.remove(send)
            self._transfer(send, pending)
        else:
            receives.append(pending)

    def _transfer(self, send: _Pending, receive: _Pending) -> None:
        platform, size, free = self._platform, send.action.sent, self._link_free
        links = ("out", self._hosts[send.rank]), ("in", self._hosts[receive.rank])
        self._backbone_free = max(self._backbone_free, self._now) + size / platform.backbone
        for link in links:
            free[link] = max(free[link], self._now) + size / platform.bandwidth
        arrives = max(self._backbone_free, *(free[link] for link in links)) + platform.latency
        self._finish(send, arrives)
        self._finish(receive, arrives)

    def _join(self, pending: _Pending) -> None:
        gathered = self._gathered
        if gathered and gathered[0].action.name != pending.action.name:
            other = f"{gathered[0].action.name} at {self._place(gathered[0])}"
            raise fault(self._place(pending), f"this {pending.action.name} meets a {other}")
        gathered.append(pending)
        if len(gathered) == len(self._hosts):
            ends = self._now + (self._collective_seconds() if len(gathered) > 1 else 0.0)
            for each in gathered:
                self._finish(each, ends)
            gathered.clear()

    def _collective_seconds(self) -> float:
        platform, name = self._platform, self._gathered[0].action.name
        if name in _BARRIERS:
            return 2 * platform.latency
        if name in _TREE_PASSES:
            size = max(each.action.sent for each in self._gathered)
            levels = (len(self._hosts) - 1).bit_length()
            return _TREE_PASSES[name] * levels * platform.seconds_for(0, size, size)
        loads: defaultdict[tuple[str, int], float] = defaultdict(float)
        for each in self._gathered:
            loads["out", self._hosts[each.rank]] += each.action.sent
            loads["in", self._hosts[each.rank]] += each.action.received
        return platform.seconds_for(0, max(loads.values()), sum(each.action.sent for each in self._gathered))
