"""Locks and durable files in a daemon's folder."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any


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


def save_json(path: str, value: object) -> None:
    """Replace the file so that a power cut leaves either its old or its new content."""
    with open(os.open(f"{path}.new", os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "w") as file:
        json.dump(value, file)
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
    with opened_folder(path, os.O_PATH) as folder:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
