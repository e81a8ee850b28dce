"""Fits the tasks of one request onto free CPUs."""

from collections.abc import Mapping
from typing import NamedTuple

from controlplane_schemas.limits import MAX_TASKS_PER_NODE


class Shape(NamedTuple):
    """What one allocation needs."""

    tasks: int
    cpus_per_task: int = 1
    nodes: int | None = None
    tasks_per_node: int | None = None
    nodelist: tuple[str, ...] = ()
    exclusive: bool = False
    overcommit: bool = False
    """If the cluster is too small, take whole nodes and put more tasks on them than they have CPUs."""


class Share(NamedTuple):
    node: str
    tasks: int
    cpus: int


Placement = tuple[Share, ...]


def place(shape: Shape, free: Mapping[str, int], capacity: Mapping[str, int]) -> Placement | None:
    """Pack onto few nodes, or spread evenly over the number that the shape asks for."""
    most = min(shape.tasks_per_node or MAX_TASKS_PER_NODE, MAX_TASKS_PER_NODE)
    rooms: dict[str, int] = {}
    for node in shape.nodelist or free:
        cpus = free.get(node, 0)
        if cpus < shape.cpus_per_task or (shape.exclusive and cpus < capacity[node]):
            continue
        rooms[node] = min(cpus // shape.cpus_per_task, most)
        if rooms[node] >= shape.tasks and shape.nodes in (None, 1):
            rooms = {node: rooms[node]}
            break
    roomiest = sorted(rooms, key=rooms.__getitem__, reverse=True)[: shape.nodes]
    rooms = {node: rooms[node] for node in roomiest}
    if sum(rooms.values()) < shape.tasks or len(rooms) < (shape.nodes or 1):
        return None
    counts = _spread(shape.tasks, rooms) if shape.nodes and not shape.tasks_per_node else _pack(shape, rooms)
    return tuple(
        Share(node, tasks, capacity[node] if shape.exclusive else tasks * shape.cpus_per_task)
        for node, tasks in counts.items()
    )


def place_overcommitted(shape: Shape, capacity: Mapping[str, int]) -> Placement | None:
    """Spread over whole nodes, however few CPUs they have."""
    nodes = [node for node in shape.nodelist or capacity if node in capacity]
    nodes = sorted(nodes, key=capacity.__getitem__, reverse=True)[: shape.nodes or shape.tasks]
    most = min(shape.tasks_per_node or MAX_TASKS_PER_NODE, MAX_TASKS_PER_NODE)
    if len(nodes) < (shape.nodes or 1) or most * len(nodes) < shape.tasks:
        return None
    counts = _spread(shape.tasks, dict.fromkeys(nodes, most))
    return tuple(Share(node, tasks, capacity[node]) for node, tasks in counts.items())


def _pack(shape: Shape, rooms: dict[str, int]) -> dict[str, int]:
    counts: dict[str, int] = {}
    left = shape.tasks
    for node, room in rooms.items():
        owed_to_others = max(0, (shape.nodes or 0) - len(counts) - 1)
        counts[node] = min(room, left - owed_to_others)
        left -= counts[node]
        if not left:
            break
    return counts


def _spread(tasks: int, rooms: dict[str, int]) -> dict[str, int]:
    """As evenly as the rooms allow. They come largest first, so the smallest is filled first."""
    counts = dict(rooms)
    for filled, node in enumerate(reversed(rooms)):
        counts[node] = min(rooms[node], tasks // (len(rooms) - filled))
        tasks -= counts[node]
    return counts
