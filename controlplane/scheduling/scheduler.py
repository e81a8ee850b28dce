"""First come, first served, by CPUs."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from controlplane.scheduling.placement import Placement, Shape, place, place_overcommitted


class Request(NamedTuple):
    id: int
    """A lower id came earlier."""
    owner: str
    shape: Shape


class Grant(NamedTuple):
    request: Request
    placement: Placement


class Wait(NamedTuple):
    reason: str
    message: str


class Scheduler:
    def __init__(self) -> None:
        self._capacity: dict[str, int] = {}
        self._usable: dict[str, int] = {}
        self._used: dict[str, int] = {}
        self._free: dict[str, int] = {}
        """Usable nodes that have a CPU free."""
        self._free_cpus = 0
        self._requests: dict[int, Request] = {}
        self._counts: dict[int, int] = {}
        self._queue: list[int] = []
        self._in_queue: set[int] = set()
        self._parked: set[int] = set()
        """Requests that the usable nodes could not hold even if idle. They hold nobody up."""
        self._idle_fits: dict[Shape, Placement | None] = {}

    def set_node(self, node: str, cpus: int, usable: bool) -> None:
        self._capacity[node] = cpus
        if usable:
            self._usable[node] = cpus
        else:
            self._usable.pop(node, None)
        self._nodes_changed(node)

    def remove_node(self, node: str) -> None:
        del self._capacity[node]
        self._usable.pop(node, None)
        self._nodes_changed(node)

    def _nodes_changed(self, node: str) -> None:
        self._use(node, 0)
        self._idle_fits.clear()
        for request_id in self._parked:
            self._enqueue(request_id)
        self._parked.clear()

    def _use(self, node: str, cpus: int) -> None:
        used = self._used[node] = self._used.get(node, 0) + cpus
        free = max(0, self._usable.get(node, 0) - used)
        self._free_cpus += free - self._free.get(node, 0)
        if free:
            self._free[node] = free
        else:
            self._free.pop(node, None)

    def free_cpus(self) -> dict[str, int]:
        """For each usable node."""
        return {node: self._free.get(node, 0) for node in self._usable}

    def used(self, node: str) -> int:
        return self._used.get(node, 0)

    def add(self, request: Request, count: int = 1) -> None:
        """Ask for `count` allocations of the request's shape, in place of any earlier count."""
        if not count:
            self.remove(request.id)
            return
        self._requests[request.id] = request
        self._counts[request.id] = count
        if request.id not in self._parked:
            self._enqueue(request.id)

    def _enqueue(self, request_id: int) -> None:
        if request_id not in self._in_queue:
            self._in_queue.add(request_id)
            heapq.heappush(self._queue, request_id)

    def remove(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        self._counts.pop(request_id, None)
        self._parked.discard(request_id)

    def hold(self, placement: Placement) -> None:
        for share in placement:
            self._use(share.node, share.cpus)

    def release(self, placement: Placement) -> None:
        for share in placement:
            self._use(share.node, -share.cpus)

    def decide(self) -> list[Grant]:
        """Everything that can start now. Its CPUs are held until they are released."""
        grants = []
        while (request := self._head()) and (placement := self._place(request.shape)):
            self.hold(placement)
            self._take_one(request)
            grants.append(Grant(request, placement))
        return grants

    def successor(self, holder: Request) -> Request | None:
        """Take the next request if it could use exactly what `holder` has, and so may follow it."""
        request = self._head()
        if request is None or request.shape != holder.shape or request.owner != holder.owner:
            return None
        self._take_one(request)
        return request

    def has_room_for(self, shape: Shape) -> bool:
        return self._head() is None and self._place(shape) is not None

    def _take_one(self, request: Request) -> None:
        self._counts[request.id] -= 1
        if not self._counts[request.id]:
            self.remove(request.id)

    def _head(self) -> Request | None:
        while self._queue:
            request = self._requests.get(self._queue[0])
            if request and self._fit_when_idle(request.shape):
                return request
            if request:
                self._parked.add(request.id)
            self._in_queue.remove(heapq.heappop(self._queue))
        return None

    def _fit_when_idle(self, shape: Shape) -> Placement | None:
        if shape not in self._idle_fits:
            if len(self._idle_fits) > 1000:
                self._idle_fits.clear()
            self._idle_fits[shape] = _fit(shape, self._usable)
        return self._idle_fits[shape]

    def _place(self, shape: Shape) -> Placement | None:
        if self._free_cpus >= shape.tasks * shape.cpus_per_task and (found := place(shape, self._free, self._usable)):
            return found
        if shape.overcommit and (whole := self._fit_when_idle(shape)):
            return whole if all(self._free.get(share.node, 0) >= share.cpus for share in whole) else None
        return None

    def why_never(self, shape: Shape) -> str | None:
        """Why the cluster could not run this shape even if every node were up and idle."""
        if not self._capacity:
            return None
        if unknown := [node for node in shape.nodelist if node not in self._capacity]:
            return f"the cluster has no node named {unknown[0]}; see `cplane nodes`"
        if self._fit_when_idle(shape) or _fit(shape, self._capacity):
            return None
        nodes = {node: self._capacity[node] for node in shape.nodelist or self._capacity}
        whose = "the listed nodes have" if shape.nodelist else "the cluster has"
        remedy = "ask for less, or add -O to overcommit" if place_overcommitted(shape, nodes) else "ask for less"
        return f"the job needs {_needs(shape)}, but {whose} {_offers(nodes)}; {remedy}"

    def explain(self, request: Request) -> Wait:
        shape = request.shape
        if not self._capacity:
            return Wait("no_nodes", "no node has joined the cluster; start one with `cplane agent`")
        if not self._fit_when_idle(shape):
            up = _offers(self._usable) if self._usable else "none"
            return Wait("nodes_down", f"it needs {_needs(shape)}, and the nodes that are up have {up}")
        head = self._head()
        if head and head.id < request.id:
            return Wait("priority", f"job {head.id} came first, and is waiting for {_needs(head.shape)}")
        return Wait("resources", f"it needs {_needs(shape)}, and {_plural(self._free_cpus, 'CPU')} free")


def _fit(shape: Shape, capacity: Mapping[str, int]) -> Placement | None:
    return place(shape, capacity, capacity) or (place_overcommitted(shape, capacity) if shape.overcommit else None)


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun} is" if count == 1 else f"{count} {noun}s are"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _needs(shape: Shape) -> str:
    text = _count(shape.tasks * shape.cpus_per_task, "CPU")
    if shape.cpus_per_task > 1:
        text += f" ({shape.cpus_per_task} for each task)"
    if shape.nodes:
        text += f" on {_count(shape.nodes, 'idle node' if shape.exclusive else 'node')}"
    elif shape.exclusive:
        text += " on idle nodes"
    if shape.tasks_per_node:
        text += f", with at most {_count(shape.tasks_per_node, 'task')} on each node"
    return text


def _offers(nodes: Mapping[str, int]) -> str:
    text = f"{_count(sum(nodes.values()), 'CPU')} on {_count(len(nodes), 'node')}"
    return text if len(nodes) == 1 else f"{text} (the largest has {max(nodes.values())})"
