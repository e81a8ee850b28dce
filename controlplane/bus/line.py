"""What the synchronous client needs of its connection."""

import select
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from controlplane_schemas.wire import Event

ALARM = "the broker has an alarm"
"""Begins the `unavailable` reply that a line or a gateway gives in the broker's place."""


class LineDown(Exception):
    """The connection failed or was lost. Another try may succeed."""


class Line(Protocol):
    def fileno(self) -> int:
        """Readable when `receive` may have something."""

    def send(self, requests: Sequence[Event]) -> None: ...

    def receive(self) -> list[dict[str, Any]]:
        """The valid replies that have arrived, without waiting. A request that reached nobody gets `unroutable`."""

    def abandon(self) -> None:
        """It has fallen silent, so the next line should lead elsewhere if it can."""

    def close(self) -> None: ...


def readable(descriptors: Iterable[int], timeout: float) -> set[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(max(0.0, timeout) * 1000)}
