"""The keeper's end of one rank's PMI socket."""

import os
from collections.abc import Callable

from controlplane_agents.bootstrap.host import RankError
from controlplane_agents.bootstrap.pmi1 import MAX_LINE_BYTES, Pmi1Session
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.keeper.readers import Readers

_READS_AFTER_EXIT = 8


class PmiSocket:
    """Most tasks never use theirs, so the session is made at the first byte."""

    def __init__(self, readers: Readers, descriptor: int, rank: int, bootstrap: Callable[[], Bootstrap]) -> None:
        self._descriptor: int | None = descriptor
        self._rank = rank
        self._bootstrap = bootstrap
        self._session: Pmi1Session | None = None
        self._readers = readers
        readers.add(descriptor, lambda _: self._read())

    def _read(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            data = b""
        if not data:
            self._close()
            return False
        self._session = self._session or Pmi1Session(self._bootstrap(), self._rank, self._write)
        self._session.feed(data)
        return True

    def _write(self, data: bytes) -> None:
        if self._descriptor is None:
            return
        try:
            complete = os.write(self._descriptor, data) == len(data)
        except BlockingIOError:
            complete = False
        except ConnectionError:
            return
        if not complete:
            self._close()
            self._bootstrap().reject(self._rank, RankError("sends PMI requests without reading the replies"))

    def finish(self) -> None:
        """The rank has ended. An abort is not acknowledged, so its last words may be unread."""
        for _ in range(_READS_AFTER_EXIT):
            if not self._read():
                break
        self._close()

    def _close(self) -> None:
        if self._descriptor is not None:
            self._readers.discard(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
