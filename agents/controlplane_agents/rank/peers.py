"""Who the ranks of a step are, and where."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from controlplane_agents.bootstrap.stepmap import StepMap
from controlplane_schemas.ranks import rank_map


class Peer(NamedTuple):
    step: int
    rank: int
    app_number: int
    """Which of the launch's programs it runs."""
    local_rank: int
    """Among its step's ranks on its node."""
    node_rank: int
    """Among the ranks that the job has had on its node, in all steps."""
    node_index: int
    """Its node's place among those of its step."""
    node: str
    """The name of its agent."""
    host: str
    address: str
    locality: Literal["node", "machine", "remote"]
    """From the rank that asks: under the same agent, under another on the same machine, or elsewhere."""


class Step:
    """The ranks of one step, as a sequence of `Peer`."""

    def __init__(self, stepmap: StepMap, own_node: str, own_machine: str) -> None:
        self.id = stepmap["step"]
        self.key = stepmap["key"]
        """Unique to this attempt at this step, in any cluster."""
        self._map = stepmap
        self._own = (own_node, own_machine)
        self._app_ends = list(itertools.accumulate(stepmap["app_sizes"]))
        self.ranks_by_node = dict(
            zip(stepmap["nodes"], rank_map(stepmap["counts"], stepmap["distribution"]), strict=True)
        )
        self._seats = {
            rank: (position, local_rank)
            for position, ranks in enumerate(self.ranks_by_node.values())
            for local_rank, rank in enumerate(ranks)
        }

    def __len__(self) -> int:
        return len(self._seats)

    def __iter__(self) -> Iterator[Peer]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, rank: int) -> Peer:
        if rank not in self._seats:
            raise IndexError(f"step {self.id} has ranks 0 to {len(self) - 1}, and no rank {rank!r}")
        position, local_rank = self._seats[rank]
        node, place = self._map["nodes"][position], self._map["places"][position]
        return Peer(
            self.id,
            rank,
            bisect.bisect_right(self._app_ends, rank),
            local_rank,
            self._map["earlier"][position] + local_rank,
            position,
            node,
            place["host"],
            place["address"],
            "node" if node == self._own[0] else "machine" if place["machine"] == self._own[1] else "remote",
        )

    def __repr__(self) -> str:
        return f"<step {self.id}: {len(self)} ranks>"
