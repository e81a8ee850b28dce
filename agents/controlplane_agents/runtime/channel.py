"""The blocking end of a Link."""

import os
import socket
import threading
import weakref
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from controlplane_schemas import wire

_Errand = tuple[bytes, SimpleQueue[OSError | None] | None]


class Channel:
    """Any thread or signal handler may send, and one thread may iterate over what arrives.

    A thread of its own does the writing, because a handler could cut into the main thread's write, or abandon it.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._process = os.getpid()
        self._errands: SimpleQueue[_Errand | None] = SimpleQueue()
        weakref.finalize(self, self._errands.put, None).atexit = False
        threading.Thread(target=_write, args=(connection, self._errands), name="controlplane-send", daemon=True).start()

    def send(self, message: wire.Event) -> None:
        """Returns once it is written."""
        outcome: SimpleQueue[OSError | None] = SimpleQueue()
        self._hand_over(message, outcome)
        if error := outcome.get():
            raise error

    def post(self, message: wire.Event) -> None:
        """Returns at once. A broken connection shows as the end of what arrives."""
        self._hand_over(message, None)

    def _hand_over(self, message: wire.Event, outcome: SimpleQueue[OSError | None] | None) -> None:
        if os.getpid() != self._process:
            raise BrokenPipeError("the connection belongs to the process that forked this one")
        body = next(wire.encode([message]))
        self._errands.put((wire.FRAME_LENGTH.pack(len(body)) + body, outcome))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._connection.makefile("rb") as stream:
            while len(header := stream.read(wire.FRAME_LENGTH.size)) == wire.FRAME_LENGTH.size:
                (length,) = wire.FRAME_LENGTH.unpack(header)
                body = stream.read(length)
                if len(body) < length:
                    return
                yield from wire.decode(body, length)["events"]


def _write(connection: socket.socket, errands: SimpleQueue[_Errand | None]) -> None:
    for frame, outcome in iter(errands.get, None):
        failure = None
        try:
            connection.sendall(frame, socket.MSG_NOSIGNAL)
        except OSError as error:
            failure = error
        if outcome:
            outcome.put(failure)
