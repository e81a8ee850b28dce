"""Locks, durable files and Unix sockets in a daemon's folder."""

import contextlib
import fcntl
import json
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

_PEER = struct.Struct("iII")  # pid, uid, gid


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
def _opened_folder(path: str, flags: int) -> Iterator[int]:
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
    with _opened_folder(path, os.O_RDONLY) as folder:
        os.fsync(folder)


def load_json(path: str) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        with open(path) as file:
            return json.load(file)
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _short_address(path: str) -> Iterator[str]:
    """A socket's address holds 107 bytes, so name the folder by a descriptor."""
    with _opened_folder(path, os.O_PATH) as folder:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"


def listen_at(path: str, mode: int) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _short_address(path) as address:
            listener.bind(address)
        os.chmod(path, mode)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def connect_to(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _short_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def peer_uid(connection: socket.socket) -> int:
    return int(_PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))[1])


def rank_address(token: str) -> str:
    """A keeper's socket for its ranks. It is abstract, because they may be unable to enter the agent's folder."""
    return f"\0cplane-{token}"
