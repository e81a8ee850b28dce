"""Ends the work that may be run again elsewhere, before a manager that cannot reach this node does so."""

import asyncio
from collections.abc import Callable

from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause


class Lifelines:
    def __init__(self, node: str, cut: Callable[[int, Cause], None]) -> None:
        self._node = node
        self._cut = cut
        self._loop = asyncio.get_running_loop()
        self._seconds: dict[int, float] = {}
        """By launch."""
        self._heard = float("-inf")
        self._timer: asyncio.TimerHandle | None = None

    def pulse(self, heard: float) -> None:
        self._heard = max(self._heard, min(heard, self._loop.time()))

    def add(self, launch: int, seconds: float) -> None:
        self._seconds[launch] = seconds
        self._check_by(max(0.0, self._heard + seconds))

    def discard(self, launch: int) -> None:
        self._seconds.pop(launch, None)

    def check_if_due(self) -> None:
        """A keeper that was held up may come to start a task before its timer has run."""
        if self._timer and self._timer.when() <= self._loop.time():
            self._timer.cancel()
            self._check()

    def _check_by(self, when: float) -> None:
        if self._timer is None or when < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._check)

    def _check(self) -> None:
        self._timer = None
        now = self._loop.time()
        for launch, seconds in list(self._seconds.items()):
            if self._heard + seconds <= now:
                self.discard(launch)
                message = f"node {self._node} ended it after {seconds:g} s without word from the manager"
                self._cut(launch, causes.node_fault("lost", "lifeline", self._node, message))
        if self._seconds:
            self._check_by(self._heard + min(self._seconds.values()))
