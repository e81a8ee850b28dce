"""The gateway. It names each caller by the socket's peer credentials, and validates replies for it."""

import asyncio
import itertools
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import structlog

from controlplane.bus.bounce import bounces, by_key
from controlplane.bus.line import ALARM
from controlplane.bus.replies import valid_messages, valid_replies
from controlplane_agents.runtime import log
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.connection import NOT_CONNECTED, stay_connected, until_lost
from controlplane_agents.runtime.link import Link
from controlplane_agents.runtime.presence import Presence
from controlplane_agents.runtime.sockets import peer_uid
from controlplane_agents.runtime.users import user_name
from controlplane_schemas import limits, routes, wire
from controlplane_schemas.bus import Bus, Connect, Message
from controlplane_schemas.validation import request_id, validated
from controlplane_schemas.wire import Event, InvalidEvent

_UNREAD_BYTES = 256 * limits.MIB
_OWN = "own"
CONNECTIONS_A_USER = 4096


def _can_be_routed(event: Event) -> bool:
    """A request for the manager needs no more than that: the manager validates it."""
    route = routes.ROUTES.get(kind) if isinstance(kind := event.get("type"), str) else None
    return route == routes.ROUTES["job.submit"] and request_id(event) is not None


class _Caller(Link):
    def __init__(self, gateway: "Gateway", number: str) -> None:
        super().__init__(lambda _, body: gateway.forward(self, body), limits.MAX_COMMAND_BYTES)
        self.number = number
        self.user = ""
        self._gateway = gateway

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.user = user_name(peer_uid(transport.get_extra_info("socket")))
        self._gateway.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._gateway.dismiss(self)


class Gateway:
    def __init__(self, connect: Connect, listener: socket.socket, names_callers: bool) -> None:
        """A private gateway does not name its callers: they act as its own account."""
        self.connected = asyncio.Event()
        self.callers: dict[str, _Caller] = {}
        self.invalid_events = 0
        self.on_activity: Callable[[], None] = lambda: None
        self._connect = connect
        self._listener = listener
        self._names_callers = names_callers
        self._log = structlog.get_logger(component="gateway")
        self._token = os.urandom(8).hex()
        self._connections: Counter[str] = Counter()
        self._bus: Bus | None = None
        self._stopping = asyncio.Event()
        self._presence = Presence("gateway")
        self._farewell: Event | None = None

    def stop(self, farewell: Event | None = None) -> None:
        self._farewell = farewell
        self._stopping.set()

    @property
    def health(self) -> dict[str, str]:
        return {"gateway": "ok" if self._bus else NOT_CONNECTED}

    async def run(self) -> None:
        numbers = map(str, itertools.count())
        server = await asyncio.get_running_loop().create_server(
            lambda: _Caller(self, next(numbers)), sock=self._listener, backlog=1024
        )
        try:
            await stay_connected("gateway", self._connect, self._serve, self._stopping)
        finally:
            server.close()
            for caller in list(self.callers.values()):
                if self._farewell:
                    caller.send(self._farewell)
                caller.close()

    async def _serve(self, bus: Bus) -> None:
        bus.on_returned = self._on_returned
        binding = (routes.REPLIES, routes.reply_key(bus.account, f"{self._token}.*"))
        # A new name for each connection: the broker may still hold the last one's queue.
        await bus.consume(routes.reply_queue(bus.account, os.urandom(8).hex()), [binding], self._on_reply)
        self._bus = bus
        self.connected.set()
        try:
            beating = self._presence.keep_beating(bus, "serving", f"{self._token}.{_OWN}", self._stopping)
            await first_of(beating, until_lost(bus), self._stopping.wait())
        finally:
            self._bus = None

    def admit(self, caller: _Caller) -> None:
        self.callers[caller.number] = caller
        self._connections[caller.user] += 1
        if self._connections[caller.user] > CONNECTIONS_A_USER:
            message = f"{caller.user} has {CONNECTIONS_A_USER} connections to this gateway, which is the limit"
            caller.send(wire.error_reply(None, "too_many", message))
            caller.close()

    def dismiss(self, caller: _Caller) -> None:
        del self.callers[caller.number]
        self._connections[caller.user] -= 1

    def forward(self, caller: _Caller, body: bytes) -> None:
        self.on_activity()
        requests = self._valid(caller, body)
        if log.level_of("gateway") == "debug":
            self._log.debug("forwarding", caller=caller.user, types=[request["type"] for request in requests])
        bus = self._bus
        if bus is None or bus.blocked:
            why = f"{ALARM} ({bus.blocked})" if bus else "the gateway has no connection to the broker"
            self._deliver(caller, [wire.error_reply(request["id"], "unavailable", why) for request in requests])
            return
        header = {"as": caller.user} if self._names_callers else {}
        try:
            for key, group in by_key(requests).items():
                for message in wire.encode(group, **header):
                    bus.publish(routes.COMMANDS, [key], message, f"{self._token}.{caller.number}")
        except (ValueError, RecursionError) as error:
            self._refuse(caller, None, InvalidEvent("malformed", f"the message is not valid JSON: {error}"))

    def _valid(self, caller: _Caller, body: bytes) -> list[Event]:
        valid: list[Event] = []
        try:
            events = wire.decode(body)["events"]
        except InvalidEvent as fault:
            self._refuse(caller, None, fault)
            return []
        for event in events:
            try:
                valid.append(event if _can_be_routed(event) else validated(event, routes.COMMANDS))
            except InvalidEvent as fault:
                self._refuse(caller, request_id(event), fault)
        return valid

    def _refuse(self, caller: _Caller, request: str | None, fault: InvalidEvent) -> None:
        self.invalid_events += 1
        self._log.warning("invalid event", caller=caller.user, cause=str(fault))
        self._deliver(caller, [wire.error_reply(request, fault.code, str(fault))])

    def _caller_at(self, address: str | None) -> _Caller | None:
        return self.callers.get((address or "").rpartition(".")[2])

    def _on_reply(self, message: Message) -> None:
        if caller := self._caller_at(message.key):
            self._write(caller, valid_messages(message.account, message.body))
        elif message.key.endswith(f".{_OWN}"):
            for reply in valid_replies(message.account, message.body):
                self._presence.take(reply)

    def _on_returned(self, message: Message) -> None:
        if caller := self._caller_at(message.reply_to):
            self._deliver(caller, bounces(wire.decode(message.body)["events"]))

    def _deliver(self, caller: _Caller, replies: Sequence[Event]) -> None:
        self._write(caller, wire.encode(replies))

    def _write(self, caller: _Caller, messages: Iterable[bytes]) -> None:
        for body in messages:
            caller.write(body)
        if caller.transport.get_write_buffer_size() > _UNREAD_BYTES:
            self._log.warning("dropped a caller that does not read its replies", caller=caller.user)
            caller.transport.abort()
