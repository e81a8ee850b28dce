"""Routes between the members 0 to size - 1 of a group. Member 0 is the root."""

from abc import ABC, abstractmethod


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
