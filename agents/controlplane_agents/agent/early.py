"""Holds a quick peer's first messages, which can overtake the order that they belong to."""

from collections.abc import Callable
from typing import Any

from controlplane_schemas.limits import MIB

_KEEP_SECONDS = 2.0
_MOST_BYTES = 64 * MIB


def _weight(event: Any) -> int:
    return len(event.get("data", b"")) + 1024


class EarlyTraffic:
    def __init__(self, deliver: Callable[[Any], bool]) -> None:
        self._deliver = deliver
        self._held: list[tuple[float, Any]] = []
        self._bytes = 0

    def offer(self, event: Any, now: float) -> None:
        if not self._deliver(event) and self._bytes < _MOST_BYTES:
            self._held.append((now + _KEEP_SECONDS, event))
            self._bytes += _weight(event)

    def retry(self) -> None:
        if self._held:
            self._keep([(until, event) for until, event in self._held if not self._deliver(event)])

    def expire(self, now: float) -> None:
        self._keep([(until, event) for until, event in self._held if until > now])

    def _keep(self, held: list[tuple[float, Any]]) -> None:
        self._held, self._bytes = held, sum(_weight(event) for _, event in held)
