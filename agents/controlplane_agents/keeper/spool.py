"""An allocation's output on this node, as frames in numbered segment files.

An offset is `segment * SEGMENT_BYTES + position`. No frame crosses a segment, so one may end a little short.
"""

import contextlib
import os
from typing import NamedTuple

from controlplane_agents.runtime.files import disk_trouble
from controlplane_schemas.frames import HEADER
from controlplane_schemas.limits import MIB

SEGMENT_BYTES = 16 * MIB
_SHARE_FOR_SMALL_OUTPUT = 0.5  # So that one flood does not fail every job that prints a line.
_CHECK_DISK_EVERY = MIB
_FILES_A_FOLDER = 4096


class SpoolFull(Exception):
    pass


class Piece(NamedTuple):
    data: bytes
    next: int
    skipped: bool


def spool_path(cluster: str, allocation: int) -> str:
    return f"spool/{cluster}/{allocation // _FILES_A_FOLDER}/{allocation}"


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def read(path: str, offset: int, limit: int) -> Piece:
    segment, position = divmod(offset, SEGMENT_BYTES)
    skipped = False
    while (size := _size(f"{path}.{segment}")) is not None:
        if position < size:
            with open(f"{path}.{segment}", "rb", buffering=0) as file:
                data = os.pread(file.fileno(), limit, position)
            return Piece(data, segment * SEGMENT_BYTES + position + len(data), skipped)
        if _size(f"{path}.{segment + 1}") is None:
            break
        skipped = skipped or not size
        segment, position = segment + 1, 0
    return Piece(b"", offset, False)


class SpoolWriter:
    """It creates no file until there is output, since most short tasks have none."""

    def __init__(self, path: str, resume: bool) -> None:
        self.end = 0
        self._path = path
        self._descriptor: int | None = None
        self._checked_at = 0
        self._discarded = 0
        segment = 0
        while resume and (size := _size(f"{path}.{segment}")) is not None:
            self.end = segment * SEGMENT_BYTES + size
            segment += 1

    def write(self, step: int, rank: int, stream: int, data: bytes) -> None:
        length = HEADER.size + len(data)
        start = self.end
        if start % SEGMENT_BYTES + length >= SEGMENT_BYTES:
            self._close_segment()
            start += SEGMENT_BYTES - start % SEGMENT_BYTES
        segment, position = divmod(start, SEGMENT_BYTES)
        try:
            if self._descriptor is None:
                self._descriptor = self._open(segment, position)
            if not start:
                self._check_reserve(self._descriptor, _SHARE_FOR_SMALL_OUTPUT)
            if start - self._checked_at >= _CHECK_DISK_EVERY:
                self._check_reserve(self._descriptor, 0)
                self._checked_at = start
            if os.pwritev(self._descriptor, [HEADER.pack(step, rank, stream, len(data)), data], position) < length:
                os.ftruncate(self._descriptor, position)
                raise SpoolFull("its disk is full")
        except OSError as error:
            raise SpoolFull(error.strerror) from None
        self.end = start + length

    def _open(self, segment: int, position: int) -> int:
        arguments = (f"{self._path}.{segment}", os.O_WRONLY | os.O_CREAT | (0 if position else os.O_TRUNC), 0o600)
        try:
            return os.open(*arguments)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            return os.open(*arguments)

    @staticmethod
    def _check_reserve(descriptor: int, usable_share: float) -> None:
        if trouble := disk_trouble(descriptor, usable_share):
            raise SpoolFull(trouble)

    def discard_before(self, offset: int) -> None:
        """Free what an attached client has received, except the first segment and the latest two."""
        while self._discarded + 2 < min(offset, self.end) // SEGMENT_BYTES:
            self._discarded += 1
            os.truncate(f"{self._path}.{self._discarded}", 0)

    def close(self) -> None:
        """Output is kept from the allocation's end, which may come long after its last line."""
        self._close_segment()
        if self.end:
            with contextlib.suppress(OSError):
                os.utime(f"{self._path}.0")

    def _close_segment(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
