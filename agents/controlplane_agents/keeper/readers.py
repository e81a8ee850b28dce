"""Watches tasks' descriptors. The loop's own way of adding and removing one took a quarter of its time."""

import asyncio
import select
from collections.abc import Callable


class Readers:
    """A callback may find nothing to read, if its descriptor's number has just been reused."""

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._callbacks: dict[int, Callable[[int], object]] = {}
        asyncio.get_running_loop().add_reader(self._poll, self._dispatch)

    def add(self, descriptor: int, on_readable: Callable[[int], object]) -> None:
        if descriptor not in self._callbacks:
            self._poll.register(descriptor, select.EPOLLIN)
        self._callbacks[descriptor] = on_readable

    def discard(self, descriptor: int) -> None:
        """Before it is closed: a child that is being started may hold a copy, which would keep it registered."""
        if self._callbacks.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def _dispatch(self) -> None:
        for descriptor, _ in self._poll.poll(0):
            if on_readable := self._callbacks.get(descriptor):
                on_readable(descriptor)
