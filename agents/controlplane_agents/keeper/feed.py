"""Rank 0's standard input: one chunk at a time, each taken once however often it is sent."""

import asyncio
import os
from collections.abc import Callable
from typing import Literal

from controlplane_schemas.events.output import Write


class Feed:
    def __init__(self, on_room: Callable[[], None]) -> None:
        self._on_room = on_room
        self._loop = asyncio.get_running_loop()
        self._pipe: int | None = None
        self._unwritten = memoryview(b"")
        self._taken = 0
        self._complete = False
        self._closed = False

    def connect(self, pipe: int) -> None:
        self._pipe = pipe
        self._write()

    def offer(self, chunk: Write) -> Literal["taken", "busy", "closed"]:
        if self._complete or chunk["offset"] < self._taken:
            return "taken"
        if self._closed:
            return "closed"
        if self._unwritten or chunk["offset"] > self._taken:
            return "busy"
        self._unwritten = memoryview(chunk["data"])
        self._taken += len(chunk["data"])
        self._complete = chunk["last"]
        self._write()
        return "taken"

    def _write(self) -> None:
        if self._pipe is None:
            return
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._pipe, self._unwritten) :]
        except BlockingIOError:
            self._loop.add_writer(self._pipe, self._write)
            return
        except BrokenPipeError:
            self.close()
            return
        self._loop.remove_writer(self._pipe)
        if self._complete:
            self.close()
        self._on_room()

    def close(self) -> None:
        self._closed, self._unwritten = True, memoryview(b"")
        if self._pipe is not None:
            self._loop.remove_writer(self._pipe)
            os.close(self._pipe)
            self._pipe = None
        self._on_room()
