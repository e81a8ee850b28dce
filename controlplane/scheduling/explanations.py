"""Says in words and numbers what a shape needs and what the nodes offer."""

from controlplane.scheduling.placement import Machines, Shape, place_overcommitted, suits
from controlplane.scheduling.pool import place_on_idle


def why_never(shape: Shape, machines: Machines) -> str | None:
    if unknown := [node for node in shape.nodelist if node not in machines]:
        return f"the cluster has no node named {unknown[0]}; see `cplane nodes`"
    nodes = {node: machines[node] for node in shape.nodelist or machines}
    whose = "the listed nodes have" if shape.nodelist else "the cluster has"
    if shape.reservation is None:
        nodes = {node: each._replace(reservation=None) if each.reservation else each for node, each in nodes.items()}
    else:
        nodes = {node: each for node, each in nodes.items() if each.reservation == shape.reservation}
        whose = f"reservation {shape.reservation} has"
        if not nodes:
            return f"{whose} {'none of the listed nodes' if shape.nodelist else 'no nodes'}"
    if place_on_idle(shape, nodes):
        return None
    if shape.constraint:
        labels = ", ".join(sorted({label for each in nodes.values() for label in each.labels})) or "none"
        suitable = {node: each for node, each in nodes.items() if suits(shape, each)}
        if not suitable:
            return (
                f"the job needs a node labelled {_labels(shape)}, but {whose} no such node "
                f"among {count(len(nodes), 'node')} (labels: {labels}); see `cplane nodes`"
            )
        nodes, whose = suitable, "the nodes with those labels have"
    remedy = "ask for less, or add -O to overcommit" if place_overcommitted(shape, nodes) else "ask for less"
    return f"the job needs {needs(shape)}, but {whose} {offers(shape, nodes)}; {remedy}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def needs(shape: Shape) -> str:
    text = count(shape.tasks * shape.cpus_per_task, "CPU")
    if shape.cpus_per_task > 1:
        text += f" ({shape.cpus_per_task} for each task)"
    if shape.nodes:
        text += f" on {count(shape.nodes, 'idle node' if shape.exclusive else 'node')}"
    elif shape.exclusive:
        text += " on idle nodes"
    extras = [
        shape.tasks_per_node and f"at most {count(shape.tasks_per_node, 'task')} on each node",
        shape.memory_per_task and f"{shape.memory_per_task} MiB for each task",
        shape.memory_per_node and f"{shape.memory_per_node} MiB on each node",
        shape.gpus and count(shape.gpus, "GPU"),
        shape.gpus_per_node and f"{count(shape.gpus_per_node, 'GPU')} on each node",
        shape.gpus_per_task and f"{count(shape.gpus_per_task, 'GPU')} for each task",
        shape.constraint and f"nodes labelled {_labels(shape)}",
    ]
    asked = " and ".join(extra for extra in extras if isinstance(extra, str))
    return f"{text}, with {asked}" if asked else text


def asks_for(shape: Shape) -> tuple[bool, bool]:
    """Whether it wants memory, and whether GPUs."""
    memory = shape.memory_per_task or shape.memory_per_node
    return bool(memory), bool(shape.gpus or shape.gpus_per_node or shape.gpus_per_task)


def offers(shape: Shape, nodes: Machines) -> str:
    """Only the kinds of resource that the shape asks for."""
    if not nodes:
        return "0 CPUs"
    cpus, memory, gpus, _, _ = zip(*nodes.values(), strict=True)
    totals, largest = [count(sum(cpus), "CPU")], [count(max(cpus), "CPU")]
    wants_memory, wants_gpus = asks_for(shape)
    if wants_memory:
        totals.append(f"{sum(memory)} MiB")
        largest.append(f"{max(memory)} MiB")
    if wants_gpus:
        totals.append(count(sum(gpus), "GPU"))
        largest.append(count(max(gpus), "GPU"))
    text = f"{', '.join(totals)} on {count(len(nodes), 'node')}"
    return text if len(nodes) == 1 else f"{text} (at most {', '.join(largest)} on one)"


def _labels(shape: Shape) -> str:
    return "&".join("|".join(sorted(choices)) for choices in shape.constraint)


class Offers:
    """Sums up a set of nodes once for each kind of shape, since a page of jobs asks again and again."""

    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._texts: dict[object, str] = {}

    def forget(self) -> None:
        self._texts.clear()

    def to(self, shape: Shape) -> str:
        kind = (shape.nodelist, shape.constraint, shape.reservation, asks_for(shape))
        if kind not in self._texts:
            named = ((node, self._machines.get(node)) for node in shape.nodelist or self._machines)
            self._texts[kind] = offers(shape, {node: each for node, each in named if each and suits(shape, each)})
        return self._texts[kind]
