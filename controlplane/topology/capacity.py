"""Whether a topology can fit, as far as its declarations show. It costs nothing for each instance."""

from collections.abc import Mapping
from typing import NamedTuple

from controlplane.errors import UsageError
from controlplane.topology.checks import instances_of
from controlplane_schemas.events.definition import Definition, Family, Program
from controlplane_schemas.limits import MAX_TASKS_PER_NODE

_LEAST_SOCKET_BYTES = 110
"""The names of a socket's fields take more than this in JSON."""


class _Unit(NamedTuple):
    """One instance of a family."""

    devices: int
    cpus: int
    sockets: int


def _unit(family: Family, programs: list[Program], sockets: list[int]) -> _Unit:
    parts = [(part["program"], part["count"] or 1) for part in family["parts"]] or [(family["program"] or 0, 1)]
    return _Unit(
        sum(count for _, count in parts),
        sum(count * programs[at]["cpus"] for at, count in parts),
        sum(count * sockets[at] for at, count in parts),
    )


class Demand:
    def __init__(self, definition: Definition) -> None:
        """`definition` must have been checked."""
        programs = definition["programs"]
        sockets = [sum(channel["count"] for channel in program["channels"]) for program in programs]
        self._units = [(each, _unit(each, programs, sockets)) for each in definition["families"] if instances_of(each)]
        self.least_bytes = _LEAST_SOCKET_BYTES * sum(
            instances_of(family) * unit.sockets for family, unit in self._units
        )
        """Of its members in JSON."""

    def require_room(self, free: Mapping[str, int], matches: Mapping[str, str], overcommit: bool) -> None:
        """Passing this does not mean that it can be placed."""
        cpus = sum(instances_of(family) * unit.cpus for family, unit in self._units)
        if not free:
            raise UsageError(f"it needs {cpus} CPUs, and no node is available")
        by_pattern: dict[str | None, list[tuple[Family, _Unit]]] = {None: self._units}
        for family, unit in self._units:
            if family["node"]:
                by_pattern.setdefault(family["node"], []).append((family, unit))
        for pattern, units in by_pattern.items():
            names = free if pattern is None else matches.get(pattern, "").split()
            _require_room(units, pattern, [free[name] for name in names if name in free], overcommit)


def _first(family: Family) -> str:
    return family["path"] if family["count"] is None else f"{family['path']}_0"


def _require_room(units: list[tuple[Family, _Unit]], pattern: str | None, free: list[int], overcommit: bool) -> None:
    if not free:
        raise UsageError(f"{_first(units[0][0])} needs a node named {pattern}, and none is available")
    nodes, most = f"{len(free)} nodes" + (f" named {pattern}" if pattern else ""), max(free)
    cpus = sum(instances_of(family) * unit.cpus for family, unit in units)
    devices = sum(instances_of(family) * unit.devices for family, unit in units)
    if cpus > sum(free) and not overcommit:
        raise UsageError(f"it needs {cpus} CPUs, and {sum(free)} are available on {nodes}")
    if devices > MAX_TASKS_PER_NODE * len(free):
        raise UsageError(f"it has {devices:,} devices for {nodes}, and a node takes {MAX_TASKS_PER_NODE:,}")
    for family, unit in units:
        name, limit = _first(family), family["per_node"]
        if unit.devices > MAX_TASKS_PER_NODE:
            raise UsageError(f"{name} has {unit.devices:,} devices, and a node takes {MAX_TASKS_PER_NODE:,}")
        if unit.cpus > most and not overcommit:
            raise UsageError(f"{name} needs {unit.cpus} CPUs on one of {nodes}; the most left is {most}")
        if limit and instances_of(family) > limit * len(free):
            count = f"{family['path']} has {instances_of(family):,} instances"
            raise UsageError(f"{count} for {nodes}, at most {limit} of its kind on each")
