"""What each node is told of a topology."""

from controlplane_schemas.events.members import Member, Placed
from controlplane_schemas.events.topologies import TopologyLayout
from controlplane_schemas.sockets import binders


def assignments_of(members: list[Member], layout: TopologyLayout) -> dict[str, list[Placed]]:
    nodes = layout["nodes"]
    by_node: dict[str, list[Placed]] = {}
    for member in members:
        placed: Placed = {
            **member,
            "number": layout["numbers"][member["path"]],
            "peer_nodes": {path: nodes[path] for path in binders(member)},
        }
        by_node.setdefault(nodes[member["path"]], []).append(placed)
    return by_node
