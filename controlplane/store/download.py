"""The receiving end of a copy of the leader's store."""

import contextlib
import os
from typing import Any, Self


class Download:
    """The file is removed at the end, unless it has been renamed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._name = os.urandom(8).hex()
        self._size: int | None = None
        self._remove()
        # It holds every job's environment.
        self._file = open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._remove()
        self._file.close()

    def _remove(self) -> None:
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path + suffix)

    def request(self) -> dict[str, Any] | None:
        """None once the file is whole, and durable."""
        if self._size is None or self._file.tell() < self._size:
            return {"type": "store.read", "copy": self._name, "offset": self._file.tell()}
        self._file.flush()
        os.fsync(self._file)
        return None

    def take(self, chunk: dict[str, Any]) -> None:
        self._size = chunk["size"]
        self._file.write(chunk["data"])
