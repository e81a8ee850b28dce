"""Messages on a Unix socket, each preceded by its length."""

import asyncio
from collections.abc import Callable

from controlplane_schemas import limits, wire
from controlplane_schemas.wire import Event, InvalidEvent


class Link(asyncio.Protocol):
    def __init__(self, on_message: Callable[["Link", bytes], None], limit: int = limits.MAX_MESSAGE_BYTES) -> None:
        self.closed = asyncio.Event()
        self.transport: asyncio.Transport
        self._on_message = on_message
        self._limit = limit
        self._received = bytearray()
        self._outbox: list[Event] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= wire.FRAME_LENGTH.size and not self.transport.is_closing():
            (length,) = wire.FRAME_LENGTH.unpack_from(received)
            try:
                wire.check_size(length, self._limit)
            except InvalidEvent as fault:
                self.send(wire.error_reply(None, fault.code, str(fault)))
                self.close()
                return
            end = wire.FRAME_LENGTH.size + length
            if len(received) < end:
                return
            body = bytes(memoryview(received)[wire.FRAME_LENGTH.size : end])
            del received[:end]
            self._on_message(self, body)

    def send(self, event: Event) -> None:
        """Write when the loop next turns, together with whatever else is ready by then."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outbox.append(event)

    def relay(self, event: Event, **header: str | list[str]) -> None:
        """Write now, with a header that tells the far side where the event goes or came from."""
        self.flush()
        self.write(next(wire.encode([event], **header)))

    def flush(self) -> None:
        outbox, self._outbox = self._outbox, []
        for body in wire.encode(outbox):
            self.write(body)

    def write(self, body: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(wire.FRAME_LENGTH.pack(len(body)) + body)

    def close(self) -> None:
        self.flush()
        self.transport.close()
