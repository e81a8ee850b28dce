"""The synchronous client's connection to a gateway, which validates for it."""

import _socket  # The `socket` module adds nothing that this needs, and 2.5 ms to each command.
import contextlib
from collections.abc import Sequence
from typing import Any

from controlplane.bus.line import LineDown, readable
from controlplane_agents.runtime.files import short_address
from controlplane_schemas import wire
from controlplane_schemas.limits import MIB
from controlplane_schemas.wire import Event

_SEND_SECONDS = 10


class SocketLine:
    def __init__(self, path: str) -> None:
        self._path = path
        self._received = bytearray()
        self._socket = _socket.socket(_socket.AF_UNIX)
        try:
            with short_address(path) as address:
                self._socket.connect(address)
        except OSError as error:
            self.close()
            raise self._down(error.strerror) from None
        if path.startswith("\0"):
            from controlplane_agents.steps.caller import is_own

            if not is_own(self._socket):
                self.close()
                raise self._down("another user listens at its address")
        self._socket.settimeout(_SEND_SECONDS)

    def _down(self, cause: object) -> LineDown:
        far_end = "the keeper of this job" if self._path.startswith("\0") else f"the gateway at {self._path}"
        return LineDown(f"cannot reach {far_end}: {cause}")

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, requests: Sequence[Event]) -> None:
        try:
            for body in wire.encode(requests):
                self._socket.sendall(wire.FRAME_LENGTH.pack(len(body)) + body)
        except OSError as error:
            raise self._down(error.strerror or error) from None

    def receive(self) -> list[dict[str, Any]]:
        if not readable([self.fileno()], 0):
            return []
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._socket.recv(MIB)
        if not data:
            raise self._down("it closed the connection")
        received, replies = self._received, []
        received += data
        while len(received) >= wire.FRAME_LENGTH.size:
            end = wire.FRAME_LENGTH.size + wire.FRAME_LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            try:
                replies += wire.decode(bytes(memoryview(received)[wire.FRAME_LENGTH.size : end]))["events"]
            except wire.InvalidEvent as fault:
                replies.append(wire.error_reply(None, fault.code, str(fault)))
            del received[:end]
        return replies

    def abandon(self) -> None:
        pass

    def close(self) -> None:
        self._socket.close()
