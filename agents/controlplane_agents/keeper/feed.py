"""A rank's standard input. Each chunk that is offered is taken once, however often it is sent."""

import asyncio
import os
import termios
from collections import deque
from collections.abc import Callable
from typing import Literal

from controlplane_schemas.events.jobs import Window
from controlplane_schemas.events.output import Write

_END_OF_FILE = b"\x04"
_REPEAT_SECONDS = 0.25


class Feed:
    def __init__(self, on_room: Callable[[], None]) -> None:
        self._on_room = on_room
        self._loop = asyncio.get_running_loop()
        self._pipe: int | None = None
        self._unwritten: deque[memoryview] = deque()
        self._taken = 0
        self.written = 0
        self._complete = False
        self._closed = False
        self._window: Window | None = None

    @property
    def backlog(self) -> int:
        return self._taken - self.written

    @property
    def is_over(self) -> bool:
        return self._closed or self._complete

    def connect(self, pipe: int) -> None:
        if self._closed:
            os.close(pipe)
            return
        self._pipe = pipe
        if self._window:
            self.resize(self._window)
        self._write()

    def resize(self, window: Window) -> None:
        self._window = window
        if self._pipe is not None and os.isatty(self._pipe):
            termios.tcsetwinsize(self._pipe, (window["rows"], window["columns"]))

    def offer(self, chunk: Write) -> Literal["taken", "busy", "closed"]:
        if "window" in chunk and chunk["offset"] >= self._taken:
            self.resize(chunk["window"])
        if self._complete or chunk["offset"] < self._taken:
            return "taken"
        if self._closed:
            return "closed"
        if self._unwritten or chunk["offset"] > self._taken:
            return "busy"
        self.put(chunk["data"], chunk["last"])
        return "taken"

    def put(self, data: bytes, last: bool) -> None:
        if self._closed:
            return
        self._unwritten += [memoryview(data)] if data else ()
        self._taken += len(data)
        self._complete = last
        self._write()

    def _write(self) -> None:
        if self._pipe is None:
            return
        try:
            while self._unwritten:
                count = os.write(self._pipe, self._unwritten[0])
                self.written += count
                if rest := self._unwritten.popleft()[count:]:
                    self._unwritten.appendleft(rest)
        except BlockingIOError:
            self._loop.add_writer(self._pipe, self._write)
            return
        except OSError:
            self.close()
            return
        self._loop.remove_writer(self._pipe)
        if self._complete and os.isatty(self._pipe):
            # A terminal cannot be half closed, and a Ctrl-D counts only if a read takes it at the start of a line.
            self._loop.call_later(_REPEAT_SECONDS, self.put, _END_OF_FILE, True)
        elif self._complete:
            self.close()
        self._on_room()

    def close(self) -> None:
        self._closed = True
        self._unwritten.clear()
        if self._pipe is not None:
            self._loop.remove_writer(self._pipe)
            os.close(self._pipe)
            self._pipe = None
        self._on_room()
