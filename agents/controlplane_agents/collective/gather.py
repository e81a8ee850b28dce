"""Collects one answer from each member of a set."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)
Answer = TypeVar("Answer")


class Gather(Generic[Member, Answer]):
    def __init__(self, members: Iterable[Member]) -> None:
        self.answers: dict[Member, Answer] = {}
        self._missing = dict.fromkeys(members)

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
