"""Which ranks of a step run on which node."""

from collections.abc import Sequence


def ranks_at(counts: Sequence[int], position: int, distribution: str = "block") -> list[int]:
    """The ranks of the node at `position`, given how many each node runs."""
    if distribution == "block":
        first = sum(counts[:position])
        return list(range(first, first + counts[position]))
    return rank_map(counts, distribution)[position]


def rank_map(counts: Sequence[int], distribution: str = "block") -> list[list[int]]:
    """For each node, its ranks. `cyclic` deals them round, leaving out nodes that are full."""
    seats = [(turn, position) for position, count in enumerate(counts) for turn in range(count)]
    if distribution == "cyclic":
        seats.sort()
    ranks: list[list[int]] = [[] for _ in counts]
    for rank, (_, position) in enumerate(seats):
        ranks[position].append(rank)
    return ranks
