"""Collects what is wrong with a workload, so that one run reports all of it."""

import json
from collections.abc import Sequence

from controlplane.errors import UsageError

MAX_FAULTS = 10_000
_FAULTS_IN_A_MESSAGE = 10
_LONGEST_QUOTE = 60


class InvalidWorkload(UsageError):
    """`faults` has each one, with its place."""

    def __init__(self, faults: Sequence[str]) -> None:
        more = len(faults) - _FAULTS_IN_A_MESSAGE
        super().__init__("\n".join([*faults[:_FAULTS_IN_A_MESSAGE], *([f"and {more:,} more"] if more > 0 else [])]))
        self.faults = list(faults)


def fault(place: str, cause: str) -> InvalidWorkload:
    """One after which nothing more of a file can be read."""
    return InvalidWorkload([f"{place}: {cause}"])


class Faults:
    """As a context, it raises all that were found, together with any that ended the block early."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, place: str, cause: str) -> None:
        if len(self.found) >= MAX_FAULTS:
            raise fault(place, f"gave up here, after {MAX_FAULTS:,} faults")
        self.found.append(f"{place}: {cause}")

    def __enter__(self) -> "Faults":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, InvalidWorkload):
            raise InvalidWorkload(self.found + error.faults) from None
        if self.found and error is None:
            raise InvalidWorkload(self.found)


def quoted(value: object) -> str:
    if isinstance(value, list | dict):
        return f"a list of {len(value):,}" if isinstance(value, list) else "an object"
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
