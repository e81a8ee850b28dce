"""Traffic between the nodes of one step. It needs no manager."""

from typing import Literal, TypedDict

from controlplane_schemas.events.fields import Name, Natural, NodeName, Token


class Traffic(TypedDict):
    cluster: Token
    launch: Natural
    node: NodeName
    """The sender."""


class Pieces(Traffic):
    """What some nodes bring to one round of a fence: `sizes[i]` bytes of `data` are from node `positions[i]`."""

    fence: Name
    round: Natural
    positions: list[int]
    sizes: list[int]
    data: bytes


class FencePart(Pieces):
    type: Literal["fence.part"]
    members: list[int] | None
    """The positions of the nodes that take part; null for all."""
    repeat: bool


class FenceDone(Pieces):
    type: Literal["fence.done"]
