"""Times that more than one component relies on."""

HOLD_SECONDS = 3.0
"""How long a request that waits for news is held before it is answered without any."""

HEARTBEAT_SECONDS = 1.5

GRACE_SECONDS = 5.0
"""From the signal that cancels a job, or ends it at its time limit, to SIGKILL."""

FAILURE_GRACE_SECONDS = 0.5
"""The same for the other ranks of one that has failed."""


def warning_time(limit: float, seconds_before: float) -> float:
    """Counted from the start. A warning at the very start would come before its handler has been set."""
    return limit - seconds_before if seconds_before < limit else limit / 2
