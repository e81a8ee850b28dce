"""Spreads a topology's units over nodes."""

import heapq
from collections import Counter
from collections.abc import Mapping

from controlplane.errors import UsageError
from controlplane_schemas.events.members import Member
from controlplane_schemas.limits import MAX_TASKS_PER_NODE


def place(
    members: list[Member],
    free: Mapping[str, int],
    matches: Mapping[str, str],
    before: Mapping[str, str],
    overcommit: bool,
) -> dict[str, str]:
    """Each member's node, by path. A unit stays where it was `before` if it can; the others go where most is free."""
    needed, available = sum(member["cpus"] for member in members), sum(free.values())
    if not free:
        raise UsageError(f"it needs {needed} CPUs, and no node is available")
    if needed > available and not overcommit:
        raise UsageError(f"it needs {needed} CPUs, and {available} are available on {len(free)} nodes")
    units: dict[str, list[Member]] = {}
    for member in members:
        units.setdefault(member["unit"], []).append(member)
    farm = _Farm(free, {pattern: set(names.split()) for pattern, names in matches.items()}, overcommit)
    homeless = []
    for unit in units.values():
        old = next((before[member["path"]] for member in unit if member["path"] in before), None)
        if old is None or old not in free or not farm.put(unit, old):
            homeless.append(unit)
    # The choosy and the large go first, while there is room.
    for unit in sorted(homeless, key=lambda unit: (not _patterns(unit), not unit[0]["per_node"], -_cpus(unit))):
        farm.put_anywhere(unit)
    return farm.nodes


def _cpus(unit: list[Member]) -> int:
    return sum(member["cpus"] for member in unit)


def _patterns(unit: list[Member]) -> frozenset[str]:
    return frozenset(member["node"] for member in unit if member["node"])


class _Farm:
    def __init__(self, free: Mapping[str, int], matches: dict[str, set[str]], overcommit: bool) -> None:
        self.nodes: dict[str, str] = {}
        self._free = dict(free)
        self._matches = matches
        self._overcommit = overcommit
        self._tasks: Counter[str] = Counter()
        self._instances: Counter[tuple[str, str]] = Counter()
        self._candidates: dict[object, list[tuple[int, int, str]]] = {}
        """For each kind of unit, a heap of the nodes that may still take one."""

    def _allows(self, unit: list[Member], node: str) -> bool:
        return all(node in self._matches.get(pattern, ()) for pattern in _patterns(unit))

    def put(self, unit: list[Member], node: str) -> bool:
        family, most = unit[0]["family"], unit[0]["per_node"]
        fits = (self._overcommit or _cpus(unit) <= self._free[node]) and self._tasks[node] + len(
            unit
        ) <= MAX_TASKS_PER_NODE
        if not (fits and self._allows(unit, node)) or (most and self._instances[family, node] >= most):
            return False
        self._free[node] -= _cpus(unit)
        self._tasks[node] += len(unit)
        self._instances[family, node] += 1
        self.nodes.update((member["path"], node) for member in unit)
        return True

    def _rank(self, node: str) -> tuple[int, int, str]:
        return -self._free[node], self._tasks[node], node

    def put_anywhere(self, unit: list[Member]) -> None:
        kind = (_patterns(unit), _cpus(unit), len(unit), unit[0]["per_node"] and unit[0]["family"])
        if kind not in self._candidates:
            self._candidates[kind] = sorted(self._rank(node) for node in self._free if self._allows(unit, node))
        heap = self._candidates[kind]
        while heap:
            entry = heapq.heappop(heap)
            placed = entry == self._rank(entry[2]) and self.put(unit, entry[2])
            if placed or entry != self._rank(entry[2]):
                heapq.heappush(heap, self._rank(entry[2]))
            if placed:
                return
        raise UsageError(self._why_not(unit))

    def _why_not(self, unit: list[Member]) -> str:
        first, allowed = unit[0], [node for node in self._free if self._allows(unit, node)]
        if not allowed:
            return f"{first['unit']} needs a node named {' and '.join(sorted(_patterns(unit)))}, and none is available"
        limit = f", at most {first['per_node']} of its kind on each" if first["per_node"] else ""
        most = max(self._free[node] for node in allowed)
        return (
            f"{first['unit']} needs {_cpus(unit)} CPUs on one of {len(allowed)} nodes{limit}; the most left is {most}"
        )
