"""Fits the tasks of one request onto free CPUs, memory and GPUs."""

from collections.abc import Mapping
from typing import NamedTuple

from controlplane_schemas.limits import MAX_TASKS_PER_NODE


class Machine(NamedTuple):
    """What a node has, or what is left of it. Memory is in MiB."""

    cpus: int
    memory: int = 0
    gpus: int = 0
    labels: frozenset[str] = frozenset()
    reservation: str | None = None


class Shape(NamedTuple):
    """What one allocation needs. Memory is in MiB."""

    tasks: int
    cpus_per_task: int = 1
    nodes: int | None = None
    tasks_per_node: int | None = None
    nodelist: tuple[str, ...] = ()
    exclusive: bool = False
    overcommit: bool = False
    """If the cluster is too small, take whole nodes and put more tasks on them than they have CPUs."""
    memory_per_task: int = 0
    memory_per_node: int = 0
    gpus: int = 0
    """For the whole job. A node with tasks may get none."""
    gpus_per_node: int = 0
    gpus_per_task: int = 0
    constraint: tuple[frozenset[str], ...] = ()
    """A node needs one label of each set."""
    reservation: str | None = None


class Share(NamedTuple):
    node: str
    tasks: int
    cpus: int
    memory: int = 0
    gpus: int = 0


Placement = tuple[Share, ...]
Machines = Mapping[str, Machine]

_DEFAULTS = Shape(1)[1:]


def is_plain(shape: Shape) -> bool:
    """Whether it asks for one CPU a task and nothing else."""
    return shape[1:] == _DEFAULTS


def one_task(shape: Shape) -> tuple[int, int, int]:
    """The CPUs, memory and GPUs without which a node is of no use to the shape."""
    return shape.cpus_per_task, shape.memory_per_task + shape.memory_per_node, shape.gpus_per_task + shape.gpus_per_node


def suits(shape: Shape, machine: Machine) -> bool:
    if machine.reservation != shape.reservation:
        return False
    return not shape.constraint or not any(map(machine.labels.isdisjoint, shape.constraint))


def room(shape: Shape, free: Machine, whole: Machine) -> int:
    """How many of the shape's tasks fit in what is free of a node."""
    tasks = free.cpus // shape.cpus_per_task
    if tasks <= 0 or (shape.exclusive and free.cpus < whole.cpus):
        return 0
    return _room_but_for_cpus(shape, free, tasks)


def _room_but_for_cpus(shape: Shape, free: Machine, tasks: int) -> int:
    memory, gpus = free.memory - shape.memory_per_node, free.gpus - shape.gpus_per_node
    if memory < 0 or gpus < 0 or not suits(shape, free):
        return 0
    if shape.memory_per_task:
        tasks = min(tasks, memory // shape.memory_per_task)
    if shape.gpus_per_task:
        tasks = min(tasks, gpus // shape.gpus_per_task)
    return min(tasks, shape.tasks_per_node or tasks, MAX_TASKS_PER_NODE)


def place(shape: Shape, free: Machines, capacity: Machines, largest: Machine | None = None) -> Placement | None:
    """Pack onto few nodes, or spread evenly over the number that the shape asks for.

    If no node has more of anything than `largest`, the search stops once no better nodes can follow.
    """
    best = shape.tasks
    if largest:
        best = min(best, room(shape._replace(constraint=(), reservation=None), largest, largest)) or 1
    wanted = shape.nodes or -(-shape.tasks // best)
    # The job's GPUs are settled only by nodes that have as many as any.
    most_gpus = _spare_gpus(shape, largest, best) if largest else 0
    gpus_wanted = shape.gpus
    rooms: dict[str, int] = {}
    cpus, memory, gpus = one_task(shape)
    listed = [(node, free[node]) for node in shape.nodelist if node in free]
    for node, left in listed if shape.nodelist else free.items():
        if left[1] < memory or left[2] < gpus or left[0] < cpus or not (tasks := room(shape, left, capacity[node])):
            continue
        rooms[node] = tasks
        if tasks >= shape.tasks and shape.nodes in (None, 1) and _spare_gpus(shape, left, shape.tasks) >= shape.gpus:
            rooms = {node: tasks}
            break
        if tasks >= best:
            wanted -= 1
            if largest and left.gpus == largest.gpus:
                gpus_wanted -= most_gpus
            if wanted <= 0 and (not shape.gpus or gpus_wanted <= 0):
                break
    chosen = _choose(shape, rooms, free, shape.nodes)
    if chosen is None:
        return None
    counts = _spread(shape.tasks, chosen) if shape.nodes and not shape.tasks_per_node else _pack(shape.tasks, chosen)
    return _shares(shape, counts, free, whole_nodes=shape.exclusive)


def place_plain(tasks: int, free: Machines, most: int) -> Placement:
    """`place` for a plain shape that is known to fit, on unreserved nodes of at most `most` CPUs."""
    best, found = min(tasks, most), 0
    rooms = []
    for node, left in free.items():
        cpus = left[0]
        if cpus >= tasks:
            return (Share(node, tasks, tasks),)
        rooms.append((node, cpus))
        if cpus == best and (found := found + cpus) >= tasks:
            break
    if found < best * len(rooms):
        rooms.sort(key=lambda each: -each[1])
    shares = []
    for node, cpus in rooms:
        if cpus >= tasks:
            break
        shares.append(tuple.__new__(Share, (node, cpus, cpus, 0, 0)))  # Twice as fast as Share(...).
        tasks -= cpus
    return (*shares, Share(node, tasks, tasks))


def place_overcommitted(shape: Shape, capacity: Machines) -> Placement | None:
    """Spread over whole nodes, however few CPUs they have. Memory and GPUs must still suffice."""
    nodes = [node for node in shape.nodelist or capacity if node in capacity and capacity[node].cpus]
    nodes.sort(key=lambda node: -capacity[node].cpus)
    rooms = {node: tasks for node in nodes if (tasks := _room_but_for_cpus(shape, capacity[node], shape.tasks))}
    chosen = _choose(shape, rooms, capacity, shape.nodes or min(shape.tasks, len(rooms)) or 1)
    return _shares(shape, _spread(shape.tasks, chosen), capacity, whole_nodes=True) if chosen else None


def _choose(shape: Shape, rooms: dict[str, int], free: Machines, count: int | None) -> dict[str, int] | None:
    """Exactly `count` nodes, or else as few as will do, roomiest first."""
    if len(rooms) < (count or 1) or sum(rooms.values()) < shape.tasks:
        return None
    roomiest = sorted(rooms, key=rooms.__getitem__, reverse=True)
    if not shape.gpus:
        return _fill_up(shape.tasks, {}, roomiest, rooms, count)
    gpus = {node: _spare_gpus(shape, free[node], rooms[node]) for node in roomiest}
    richest: dict[str, int] = {}
    missing = shape.gpus
    for node in sorted(gpus, key=gpus.__getitem__, reverse=True)[: count or shape.tasks]:
        richest[node] = rooms[node]
        if (missing := missing - gpus[node]) <= 0:
            break
    else:
        return None
    # The nodes with most GPUs may lack the CPUs, so give them up one by one for roomier ones.
    while True:
        chosen = _fill_up(shape.tasks, dict(richest), roomiest, rooms, count)
        if chosen and sum(map(gpus.__getitem__, chosen)) >= shape.gpus:
            return {node: rooms[node] for node in roomiest if node in chosen}
        if not richest:
            return None
        richest.popitem()


def _fill_up(
    tasks: int, chosen: dict[str, int], roomiest: list[str], rooms: dict[str, int], count: int | None
) -> dict[str, int] | None:
    total = sum(chosen.values())
    for node in roomiest:
        if len(chosen) == count or (count is None and total >= tasks):
            break
        if node not in chosen:
            chosen[node] = rooms[node]
            total += rooms[node]
    return chosen if total >= tasks else None


def _pack(tasks: int, rooms: dict[str, int]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for node, most in rooms.items():
        owed_to_others = len(rooms) - len(counts) - 1
        counts[node] = min(most, tasks - owed_to_others)
        tasks -= counts[node]
    return counts


def _spread(tasks: int, rooms: dict[str, int]) -> dict[str, int]:
    """As evenly as the rooms allow. They come largest first, so the smallest is filled first."""
    counts = dict(rooms)
    for filled, node in enumerate(reversed(rooms)):
        counts[node] = min(rooms[node], tasks // (len(rooms) - filled))
        tasks -= counts[node]
    return counts


def _spare_gpus(shape: Shape, free: Machine, tasks: int) -> int:
    return free.gpus - shape.gpus_per_node - min(tasks, shape.tasks) * shape.gpus_per_task


def _shares(shape: Shape, counts: dict[str, int], free: Machines, whole_nodes: bool) -> Placement:
    dealt: dict[str, int] = {}
    if shape.gpus:
        spare = {node: _spare_gpus(shape, free[node], tasks) for node, tasks in counts.items()}
        dealt = _spread(shape.gpus, dict(sorted(spare.items(), key=lambda each: -each[1])))
    return tuple(
        Share(
            node,
            tasks,
            free[node].cpus if whole_nodes else tasks * shape.cpus_per_task,
            shape.memory_per_node + tasks * shape.memory_per_task,
            shape.gpus_per_node + tasks * shape.gpus_per_task + dealt.get(node, 0),
        )
        for node, tasks in counts.items()
    )
