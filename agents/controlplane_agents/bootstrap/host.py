"""What the bootstrap needs of the process that runs the ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from controlplane_schemas.events.fields import Cause


class Timer(Protocol):
    def cancel(self) -> None: ...


Later = Callable[[float, Callable[[], None]], Timer]
Transmit = Callable[[dict[str, Any], list[str]], None]
"""Sends an event to the named nodes."""


class Host(NamedTuple):
    transmit: Transmit
    fail: Callable[[Cause], None]
    """Ends the whole job."""
    has_news: Callable[[bool], None]
    """There is something for the next report. The argument says whether a rank is waiting for its effect."""
    later: Later


class RankError(Exception):
    """A rank asked for something that must end its job. The message says what it did."""


class Repeater:
    """Calls `action` ever less often, for as long as it returns true."""

    FIRST_SECONDS = 0.5
    LONGEST_SECONDS = 4.0

    def __init__(self, later: Later, action: Callable[[float], bool]) -> None:
        """`action` gets the time since the last `restart`."""
        self._later = later
        self._action = action
        self._timer: Timer | None = None

    @property
    def running(self) -> bool:
        return self._timer is not None

    def restart(self) -> None:
        self.stop()
        self._wait(self.FIRST_SECONDS, 0.0)

    def _wait(self, seconds: float, waited: float) -> None:
        def fire() -> None:
            self._timer = None
            if self._action(waited + seconds) and not self.running:
                self._wait(min(2 * seconds, self.LONGEST_SECONDS), waited + seconds)

        self._timer = self._later(seconds, fire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
