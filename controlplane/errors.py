"""The errors that the Client raises. Each message gives the cause and, where there is one, the remedy."""

from collections.abc import Sequence


class ControlPlaneError(Exception):
    """The base of them all."""

    submitted: Sequence[int] = ()
    """After `submit_many`: the jobs that were accepted all the same."""


class UsageError(ControlPlaneError, ValueError):
    """An argument or a setting is wrong. Nothing was sent."""


class Refused(ControlPlaneError):
    """The cluster answered, and said no. `code` is a stable name for the reason."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(ControlPlaneError):
    """Nothing answered in time. `maybe_applied` says whether a command could have taken effect even so."""

    def __init__(self, message: str, maybe_applied: bool = False) -> None:
        super().__init__(message)
        self.maybe_applied = maybe_applied
