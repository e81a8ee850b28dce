"""Writes a job's output from a thread, so that a reader who stalls does not stall Ctrl-C or the job's input."""

import contextlib
import os
import threading
from collections import deque

from controlplane_agents.steps.caller import write_all
from controlplane_schemas.limits import MIB

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_ROOM_BYTES = 2 * MIB


class Writer:
    def __init__(self, wake: int) -> None:
        """It writes a byte to `wake` each time that it has made progress."""
        self.error: OSError | None = None
        self._wake = wake
        self._batch: list[tuple[int, list[bytes]]] = []
        self._queue: deque[tuple[int, bytes]] = deque()
        self._queued = self._written = 0
        self._work = threading.Semaphore(0)
        self._thread: threading.Thread | None = None

    @property
    def has_room(self) -> bool:
        return self._queued - self._written < _ROOM_BYTES

    @property
    def idle(self) -> bool:
        return self._queued == self._written

    def add(self, stream: str, data: bytes) -> None:
        descriptor = _DESCRIPTORS[stream]
        if not self._batch or self._batch[-1][0] != descriptor:
            self._batch.append((descriptor, []))
        self._batch[-1][1].append(data)

    def submit(self) -> None:
        batch, self._batch = self._batch, []
        for descriptor, pieces in batch:
            self._queue.append((descriptor, data := b"".join(pieces)))
            self._queued += len(data)
            self._work.release()
        if batch and self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while self._work.acquire():
            descriptor, data = self._queue.popleft()
            try:
                if self.error is None:
                    write_all(descriptor, data)
            except OSError as error:
                self.error = error
            self._written += len(data)
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake, b"\0")
