"""What each node is told of a topology."""

from controlplane_schemas.events.members import Member, Placed
from controlplane_schemas.events.topologies import TopologyLayout


def assignments_of(members: list[Member], layout: TopologyLayout) -> dict[str, list[Placed]]:
    nodes = layout["nodes"]
    by_node: dict[str, list[Placed]] = {}
    for member in members:
        peers = (key.partition(" ")[0] for socket in member["sockets"] for key in socket["peers"])
        placed: Placed = {
            **member,
            "number": layout["numbers"][member["path"]],
            "peer_nodes": {p: nodes[p] for p in peers},
        }
        by_node.setdefault(nodes[member["path"]], []).append(placed)
    return by_node
