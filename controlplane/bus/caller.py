"""A daemon's own requests, to the manager and to nodes."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from controlplane.bus.bounce import bounces
from controlplane.errors import Refused
from controlplane_agents.runtime.port import Port
from controlplane_schemas import wire
from controlplane_schemas.bus import Message

_ANSWER_SECONDS = 1.0
_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.25
_TRY_AGAIN = ("unroutable", "not_ready", "working", "unavailable")


class Silence(Exception):
    """Nobody answered in time."""


class Caller:
    def __init__(self, port: Port) -> None:
        self.token = port.reply_to = os.urandom(8).hex()
        self._port = port
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[str, Callable[[Any], None]] = {}
        port.bus.on_returned = self._on_returned

    def take(self, reply: Any) -> None:
        if listener := self._listeners.get(reply["to"]):
            listener(reply)

    def _on_returned(self, message: Message) -> None:
        for reply in bounces(wire.decode(message.body)["events"]):
            self.take(reply)

    @contextlib.contextmanager
    def listening(
        self, listener: Callable[[Any], None], request_id: str | None = None
    ) -> Iterator[Callable[[dict[str, Any]], None]]:
        """Gives a function that sends requests under one id. `listener` gets every reply to them."""
        request_id = request_id or os.urandom(12).hex()
        self._listeners[request_id] = listener
        try:
            yield lambda request: self._port.send({**request, "id": request_id})
        finally:
            del self._listeners[request_id]

    async def call(self, request: dict[str, Any], seconds: float, hold: float = 0.0) -> Any:
        """Repeat it until it is answered, or `seconds` have passed. Its receiver may `hold` it for that long."""
        replies: asyncio.Queue[Any] = asyncio.Queue()
        until, pause = self._loop.time() + seconds, _PAUSE_SECONDS
        with self.listening(replies.put_nowait, request.get("id")) as send:
            while (left := until - self._loop.time()) > 0:
                send(request)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(left, hold + _ANSWER_SECONDS)):
                        reply = await replies.get()
                    if "code" not in reply:
                        return reply
                    if reply["code"] not in _TRY_AGAIN:
                        raise Refused(reply["code"], reply["message"])
                    await asyncio.sleep(min(left, pause))
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise Silence
