"""Routes between the members 0 to size - 1 of a group. Member 0 is the root."""

from abc import ABC, abstractmethod

OVERLAY_FROM = 64
"""The number of nodes from which fences merge on their way to the root. See docs/performance.md."""


class Routing(ABC):
    def __init__(self, size: int) -> None:
        self.size = size

    @abstractmethod
    def next_hop(self, here: int, target: int) -> int: ...

    @abstractmethod
    def parent(self, member: int) -> int | None: ...

    @abstractmethod
    def children(self, member: int) -> range: ...

    def subtree(self, member: int) -> list[int]:
        """`member` and everyone below it."""
        found = [member]
        for each in found:
            found += self.children(each)
        return found


class Direct(Routing):
    def next_hop(self, here: int, target: int) -> int:
        return target

    def parent(self, member: int) -> int | None:
        return 0 if member else None

    def children(self, member: int) -> range:
        return range(0) if member else range(1, self.size)


class DeBruijn(Routing):
    """The generalised de Bruijn graph, with an edge from u to (degree * u + j) mod size for each j below degree.

    It has exactly `size` members, needs no table, and every route is a shortest one.
    """

    def __init__(self, size: int, degree: int | None = None) -> None:
        super().__init__(size)
        self.degree = degree or (2 if size < 8 else 4 if size < 128 else 16)

    def next_hop(self, here: int, target: int) -> int:
        # After k hops, the members within reach are the degree**k that follow here * degree**k.
        reach = 1
        while (offset := (target - here * reach) % self.size) >= reach:
            reach *= self.degree
        return here if reach == 1 else (here * self.degree + offset // (reach // self.degree)) % self.size

    def parent(self, member: int) -> int | None:
        return member // self.degree if member else None

    def children(self, member: int) -> range:
        return range(max(1, member * self.degree), min(self.size, (member + 1) * self.degree))


def for_fences(forced: str | None, size: int) -> Routing:
    return DeBruijn(size) if forced == "debruijn" or (forced is None and size >= OVERLAY_FROM) else Direct(size)


def for_letters(forced: str | None, size: int) -> Routing:
    """Letters do not merge, and a broker reaches any node in one hop. So only a job that asks has them relayed."""
    return DeBruijn(size) if forced == "debruijn" else Direct(size)
