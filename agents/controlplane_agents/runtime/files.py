"""Locks and durable files in a daemon's folder."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any

_RESERVE_BYTES = 256 << 20
_RESERVE_FRACTION = 0.05


def try_lock(path: str) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another process holds it."""
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextlib.contextmanager
def opened_folder(path: str, flags: int) -> Iterator[int]:
    folder = os.open(os.path.dirname(path) or ".", flags | os.O_DIRECTORY)
    try:
        yield folder
    finally:
        os.close(folder)


def disk_trouble(place: str | int, usable_share: float = 0.0) -> str | None:
    """Whether the disk is down to the room that is kept for recording what has already been begun."""
    disk = os.statvfs(place)
    reserve = int(min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize * _RESERVE_FRACTION) * (1 - usable_share))
    return (
        f"its disk is down to the reserve of {reserve >> 20} MiB" if disk.f_bavail * disk.f_frsize < reserve else None
    )


def save_json(path: str, value: object) -> None:
    save_text(path, json.dumps(value))


def save_text(path: str, text: str, mode: int = 0o600) -> None:
    """Replace the file so that a power cut leaves either its old or its new content."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{path}.new")
    with open(os.open(f"{path}.new", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "w") as file:
        os.fchmod(file.fileno(), mode)
        file.write(text)
        file.flush()
        os.fsync(file)
    os.replace(f"{path}.new", path)
    with opened_folder(path, os.O_RDONLY) as folder:
        os.fsync(folder)


def load_json(path: str) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        with open(path) as file:
            return json.load(file)
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def short_address(path: str) -> Iterator[str]:
    """A socket's address holds 107 bytes, so name the folder by a descriptor."""
    if path.startswith("\0"):  # An abstract one is in no folder.
        yield path
        return
    with opened_folder(path, os.O_PATH) as folder:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
