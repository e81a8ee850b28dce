"""Unix sockets."""

import contextlib
import errno
import os
import socket
import struct

from controlplane_agents.runtime.files import short_address

_PEER = struct.Struct("iII")  # pid, uid, gid


def listen_at(path: str, mode: int) -> socket.socket:
    """Serve it with `create_server`: from Python 3.13, `create_unix_server` looks up its short-lived address."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with short_address(path) as address:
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
        with short_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def peer_uid(connection: socket.socket) -> int:
    return int(_PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))[1])


def has_own_user(connection: socket.socket) -> bool:
    """Whether the far end runs as this process's user."""
    return peer_uid(connection) == os.geteuid()


def peer_pid(connection: socket.socket) -> int:
    return int(_PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))[0])


def rank_address(token: str) -> str:
    """A keeper's socket for its ranks. It is abstract, because they may be unable to enter the agent's folder."""
    return f"\0cplane-{token}"


def connect_to_keeper(token: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(rank_address(token))
        if not has_own_user(connection):  # Once a keeper is gone, anyone may listen at its address.
            raise PermissionError(errno.EACCES, "another user listens at the keeper's address")
    except OSError:
        connection.close()
        raise
    return connection
