"""The blocking end of a Link."""

import socket
import threading
from collections.abc import Iterator
from typing import Any

from controlplane_schemas import wire


class Channel:
    """Any thread may send, and one may iterate over what arrives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def send(self, message: wire.Event) -> None:
        body = next(wire.encode([message]))
        with self._lock:
            self._connection.sendall(wire.FRAME_LENGTH.pack(len(body)) + body, socket.MSG_NOSIGNAL)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._connection.makefile("rb") as stream:
            while len(header := stream.read(wire.FRAME_LENGTH.size)) == wire.FRAME_LENGTH.size:
                (length,) = wire.FRAME_LENGTH.unpack(header)
                body = stream.read(length)
                if len(body) < length:
                    return
                yield from wire.decode(body, length)["events"]
