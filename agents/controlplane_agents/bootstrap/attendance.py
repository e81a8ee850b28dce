"""Notes who has entered which fence, so that one that can never complete is noticed."""

from typing import Literal

from controlplane_schemas.events.nodes import Leaver


class Attendance:
    """The manager compares `waiting` and `leaver` across all nodes of the step."""

    def __init__(self, rank_count: int) -> None:
        self._rank_count = rank_count
        self.waiting = 0
        """The number of the fence in which ranks of this node are waiting, or 0."""
        self.leaver: Leaver | None = None
        """Of the ranks that have ended, the one that entered the fewest fences."""
        self._entered: dict[int, int] = {}
        self._initialized: set[int] = set()
        self._unfinalized: set[tuple[int, str]] = set()
        self._protocols: set[str] = set()

    @property
    def progress(self) -> Literal["initialized", "finalized"] | None:
        if len(self._initialized) == self._rank_count and not self._unfinalized:
            return "finalized"
        return "initialized" if self._initialized else None

    def initialize(self, rank: int, protocol: str) -> None:
        self._initialized.add(rank)
        self._protocols.add(protocol)
        self._unfinalized.add((rank, protocol))

    def finalize(self, rank: int, protocol: str) -> None:
        self._unfinalized.discard((rank, protocol))

    def enter(self, rank: int) -> None:
        self.waiting = self._entered[rank] = self._entered.get(rank, 0) + 1

    def release(self) -> None:
        self.waiting = 0

    def leave(self, rank: int) -> bool:
        """Note that a rank has ended. False if it had initialized and not finalized."""
        fences = self._entered.get(rank, 0)
        if self.leaver is None or fences < self.leaver["fences"]:
            self.leaver = {"rank": rank, "fences": fences}
        return not any((rank, protocol) in self._unfinalized for protocol in self._protocols)
