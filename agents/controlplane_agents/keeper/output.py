"""Moves one allocation's output from its tasks' pipes to the spool, no faster than an attached client reads."""

import asyncio
import contextlib
import errno
import fcntl
import os
from collections.abc import Callable
from typing import NamedTuple, Protocol

from controlplane_agents.keeper.readers import Readers
from controlplane_agents.keeper.spool import SpoolFull
from controlplane_schemas.limits import KIB, MIB

_READ_BYTES = 256 * KIB
TAIL_BYTES = 4 * KIB
_WINDOW_BYTES = 8 * MIB
_READER_GONE_SECONDS = 60.0


class Sink(Protocol):
    """A spool, or the way to a step's caller."""

    end: int

    def write(self, step: int, rank: int, stream: int, data: bytes) -> None: ...

    def discard_before(self, offset: int) -> None: ...

    def close(self) -> None: ...


class Source(NamedTuple):
    step: int
    rank: int
    stream: int
    has_errors: bool
    """The task's stderr goes to this stream."""
    on_full: Callable[[SpoolFull], None]


class Output:
    def __init__(
        self, readers: Readers, spool: Sink, paced: bool, on_growth: Callable[[], None], window: int | None = None
    ) -> None:
        """With a `window` of its own, it waits for its reader however long that takes."""
        self._window = window or _WINDOW_BYTES
        self._gives_up = window is None
        self.spool = spool
        self.users = 0
        self.last_errors: dict[int, dict[int, bytes]] = {}
        """By step and rank: the end of its stderr. The rank that wrote last comes last."""
        self._readers = readers
        self._paced = paced
        self._on_growth = on_growth
        self._loop = asyncio.get_running_loop()
        self._sources: dict[int, Source] = {}
        self._delivered = spool.end
        self._patience: asyncio.TimerHandle | None = None
        """Runs while the pipes are left unread."""
        self._full = False

    def add(self, pipe: int, source: Source) -> None:
        self._sources[pipe] = source
        if self._patience is None:
            self._readers.add(pipe, self._on_readable)

    def _on_readable(self, pipe: int) -> None:
        if self._move(pipe) == 0:
            self._remove(pipe)
        elif self._paced and self.spool.end - self._delivered > self._window:
            for each in self._sources:
                self._readers.discard(each)
            self._wait_for_reader()

    def _move(self, pipe: int) -> int | None:
        """How many bytes were taken: 0 at the end, None if there are none now."""
        try:
            data = os.read(pipe, _READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return 0  # A terminal that nobody has open any more.
        if data:
            self.write(self._sources[pipe], data)
        return len(data)

    def write(self, source: Source, data: bytes) -> None:
        if source.has_errors:
            tails = self.last_errors.setdefault(source.step, {})
            tails[source.rank] = (tails.pop(source.rank, b"") + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        if self._full:
            return
        try:
            self.spool.write(source.step, source.rank, source.stream, data)
        except SpoolFull as error:
            self._full = True
            source.on_full(error)
        self._on_growth()

    def keep_copy(self, step: int, rank: int, stream: int, data: bytes) -> None:
        """Of what has gone elsewhere too, so a full disk is no failure."""
        with contextlib.suppress(SpoolFull):
            self.spool.write(step, rank, stream, data)
        self._on_growth()

    def _remove(self, pipe: int) -> None:
        self._readers.discard(pipe)
        del self._sources[pipe]
        os.close(pipe)

    def drain(self, step: int) -> None:
        """Take what a step's pipes hold, and close them, even if some other process has the far end open."""
        for pipe in [pipe for pipe, source in self._sources.items() if source.step == step]:
            left = 0
            if self._move(pipe):
                left = _READ_BYTES if os.isatty(pipe) else fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
            while left > 0 and (moved := self._move(pipe)):
                left -= moved
            self._remove(pipe)

    def acknowledge(self, offset: int) -> None:
        """The attached client has received everything before `offset`."""
        self._paced = True
        self._delivered = max(self._delivered, offset)
        self.spool.discard_before(offset)
        if self._patience and self.spool.end - self._delivered <= self._window:
            self._resume()
        elif self._patience:
            self._wait_for_reader()

    def _wait_for_reader(self) -> None:
        if self._patience:
            self._patience.cancel()
        self._patience = self._loop.call_later(_READER_GONE_SECONDS, self._stop_pacing)

    def _stop_pacing(self) -> None:
        if self._gives_up:
            self._paced = False
            self._resume()

    def _resume(self) -> None:
        if self._patience:
            self._patience.cancel()
            self._patience = None
        for pipe in self._sources:
            self._readers.add(pipe, self._on_readable)

    def close(self) -> None:
        self._resume()
        self.spool.close()
