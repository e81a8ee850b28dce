"""Traffic between the nodes of one job. It needs no manager."""

from typing import Annotated, Literal, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.events.fields import Between, Length, Name, Natural, NodeName, Seconds, Token

Key = Annotated[str, Length(1, 2 * limits.MAX_KEY_LENGTH)]
Outcome = Literal["ok", "missing", "exists", "full"]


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


class Receipt(Traffic):
    """All letters before `seq` have arrived."""

    type: Literal["letter.receipt"]
    seq: Natural


class Letter(Traffic):
    """Numbered, and repeated until there is a receipt. `launch` is the allocation's, and positions are in that."""

    source: Natural
    target: Natural
    seq: Natural
    hops: Annotated[int, Between(1, 64)]
    """How many more it may make."""


class RankMessage(Letter):
    type: Literal["rank.message"]
    step: Natural
    rank: Natural
    from_step: Natural
    from_rank: Natural
    tag: Natural
    data: bytes


class Question(Letter):
    request: Natural


class AboutRank(Question):
    """`rank.watch` is answered when the rank has ended, and `rank.modex` with what it gave PMIx."""

    type: Literal["rank.watch", "rank.modex"]
    step: Natural
    rank: Natural


class Publish(Question):
    type: Literal["name.publish"]
    name: Key
    mode: Literal["new", "replace", "once"]
    """`once`: the first lookup withdraws it."""
    data: bytes


class Lookup(Question):
    type: Literal["name.lookup"]
    name: Key
    wait: Seconds


class Unpublish(Question):
    type: Literal["name.unpublish"]
    name: Key


class Answer(Question):
    type: Literal["letter.answer"]
    outcome: Outcome
    data: bytes
