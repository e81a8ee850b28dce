"""A fence between nodes: each brings some bytes, and each gets everyone's.

Pieces merge on their way up the routing tree, and the root broadcasts the whole. Any message may be lost, so a node
that is still waiting repeats its own piece, straight to the root: a dead relay costs time, never the fence.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from controlplane_agents.collective.gather import Gather
from controlplane_agents.collective.routing import Routing
from controlplane_schemas import wire
from controlplane_schemas.events.bootstrap import FenceDone, FencePart, Pieces
from controlplane_schemas.limits import MAX_FENCE_BYTES


class Outgoing(NamedTuple):
    event: dict[str, Any]
    """Without the fields that every traffic event has."""
    to: Sequence[int]
    """Positions of nodes."""


class FenceError(Exception):
    """The fence cannot complete."""


class Fence:
    """One node's side of a series of rounds among a fixed set of nodes."""

    def __init__(self, name: str, members: Sequence[int], position: int, routing: Routing, whole: bool) -> None:
        self.result: list[bytes] | None = None
        """The pieces of the round just ended, in the order of the members, until they are taken."""
        self._name = name
        self._members = members
        self._whole = whole
        self._position = position
        place = members.index(position)
        parent = routing.parent(place)
        self._parent = None if parent is None else members[parent]
        self._below = [members[each] for each in routing.subtree(place)]
        self._round = 0
        self._own: bytes | None = None
        self._gathers: dict[int, Gather[int, bytes]] = {}
        self._last_done: dict[str, Any] | None = None

    @property
    def waiting(self) -> bool:
        return self._own is not None

    @property
    def answers_for_others(self) -> bool:
        return self._last_done is not None and len(self._members) > 1

    @property
    def missing(self) -> list[int]:
        """At the root, once a round has begun: the nodes that it waits for."""
        gather = self._gathers.get(self._round)
        return gather.missing if gather and self._parent is None else []

    def enter(self, data: bytes) -> list[Outgoing]:
        self._own = data
        return self._add(self._round, {self._position: data})

    def take_part(self, part: FencePart) -> list[Outgoing]:
        if part["round"] == self._round - 1 and part["repeat"] and self._last_done:
            return [Outgoing(self._last_done, [each for each in part["positions"] if each in self._members])]
        # A child may be one round ahead, if the broadcast reached it first.
        if self._round <= part["round"] <= self._round + 1:
            return self._add(part["round"], _unpack(part))
        return []

    def take_done(self, done: FenceDone) -> None:
        if done["round"] == self._round and self.waiting and done["positions"] == list(self._members):
            self._finish(list(_unpack(done).values()))

    def repeat(self) -> list[Outgoing]:
        if self._own is None or self._parent is None:
            return []
        return [Outgoing(self._part(self._round, {self._position: self._own}, repeat=True), self._members[:1])]

    def _add(self, number: int, pieces: dict[int, bytes]) -> list[Outgoing]:
        gather = self._gathers.get(number) or self._gathers.setdefault(number, Gather(self._below))
        added = [gather.add(position, data) for position, data in pieces.items()]
        if not (any(added) and gather.complete):
            return []
        if self._parent is not None:
            return [Outgoing(self._part(number, gather.answers, repeat=False), [self._parent])]
        ordered = {member: gather.answers[member] for member in self._members}
        self._last_done = {"type": "fence.done", **self._pack(number, ordered)}
        self._finish(list(ordered.values()))
        return [Outgoing(self._last_done, self._members[1:])] if len(self._members) > 1 else []

    def _finish(self, pieces: list[bytes]) -> None:
        self._gathers.pop(self._round, None)
        self._round, self._own, self.result = self._round + 1, None, pieces

    def _part(self, number: int, pieces: dict[int, bytes], repeat: bool) -> dict[str, Any]:
        members = None if self._whole else list(self._members)
        return {"type": "fence.part", "members": members, "repeat": repeat, **self._pack(number, pieces)}

    def _pack(self, number: int, pieces: dict[int, bytes]) -> dict[str, Any]:
        sizes = [len(data) for data in pieces.values()]
        if sum(sizes) > MAX_FENCE_BYTES:
            raise FenceError(f"its ranks brought {sum(sizes):,} bytes to a fence, and the limit is {MAX_FENCE_BYTES:,}")
        data = b"".join(pieces.values())
        return {"fence": self._name, "round": number, "positions": list(pieces), "sizes": sizes, "data": data}


def _unpack(pieces: Pieces) -> dict[int, bytes]:
    return dict(zip(pieces["positions"], wire.split(pieces["data"], pieces["sizes"]), strict=False))


class Fences:
    """All the fences of one step, as one of its nodes sees them."""

    def __init__(self, node_count: int, position: int, routing_for: Callable[[int], Routing]) -> None:
        self.by_name: dict[str, Fence] = {}
        self._everyone = range(node_count)
        self._position = position
        self._routing_for = routing_for

    def get(self, name: str, members: Sequence[int] | None) -> Fence:
        """`members` are positions in rising order, or None for every node."""
        if name not in self.by_name:
            group = self._everyone if members is None else members
            if self._position not in group or not all(member in self._everyone for member in members or ()):
                raise FenceError("a fence names nodes that the step does not have")
            self.by_name[name] = Fence(name, group, self._position, self._routing_for(len(group)), members is None)
        return self.by_name[name]
