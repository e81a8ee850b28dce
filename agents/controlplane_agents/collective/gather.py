"""Collects one answer from each member of a set."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)
Answer = TypeVar("Answer")


class Gather(Generic[Member, Answer]):
    def __init__(self, members: Iterable[Member], deadline: float = float("inf")) -> None:
        self.answers: dict[Member, Answer] = {}
        self._missing = dict.fromkeys(members)
        self._deadline = deadline

    def add(self, member: Member, answer: Answer) -> bool:
        """Take a member's first answer. False for a repeat or a stranger."""
        if member not in self._missing:
            return False
        del self._missing[member]
        self.answers[member] = answer
        return True

    @property
    def complete(self) -> bool:
        return not self._missing

    @property
    def missing(self) -> list[Member]:
        return list(self._missing)

    def overdue(self, now: float) -> list[Member]:
        """Those who had not answered by the deadline."""
        return self.missing if now >= self._deadline else []
