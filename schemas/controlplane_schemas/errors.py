"""What is raised for bad input, wherever it is read."""

from collections.abc import Sequence


class ControlPlaneError(Exception):
    """The base of them all."""

    submitted: Sequence[int] = ()
    """After `submit_many`: the jobs that were accepted all the same."""


class UsageError(ControlPlaneError, ValueError):
    """An argument or a setting is wrong. Nothing was sent."""
