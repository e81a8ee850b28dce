"""A component's end of the bus: it validates what arrives and batches what leaves."""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import structlog

from controlplane_agents.runtime import log
from controlplane_schemas import limits, routes, wire
from controlplane_schemas.bus import Bus, Message
from controlplane_schemas.validation import request_id, validated
from controlplane_schemas.wire import Event, InvalidEvent

_REPLY_TO = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_LONGEST_NAME = limits.MAX_NAME_LENGTH
_DEAD_LETTER_BYTES = 64 * limits.KIB


class Delivery(NamedTuple):
    event: Any
    account: str
    acting_for: str | None = None
    reply_key: str | None = None


class Port:
    def __init__(self, bus: Bus, component: str, on_invalid: Callable[[], None] = lambda: None) -> None:
        self.bus = bus
        self.reply_to: str | None = None
        """Goes with each command that it sends."""
        self._log = structlog.get_logger(component=component)
        self._component = component
        self._on_invalid = on_invalid
        self._outbox: dict[tuple[str, tuple[str, ...]], list[Event]] = {}

    async def listen(self, queue: str, bindings: Sequence[tuple[str, str]], handle: Callable[[Delivery], None]) -> None:
        await self.bus.consume(queue, bindings, lambda message: self._receive(message, handle))

    def send(self, event: Event, *keys: str) -> None:
        """Publish when the loop next turns, together with whatever else is ready by then."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self.flush)
        address = (routes.ROUTES[event["type"]].exchange, keys or (routes.key_of(event),))
        self._outbox.setdefault(address, []).append(event)

    def reply(self, delivery: Delivery, event: Event) -> None:
        if delivery.reply_key:
            self.send(event, delivery.reply_key)

    def flush(self) -> None:
        outbox, self._outbox = self._outbox, {}
        for (exchange, keys), events in outbox.items():
            for body in wire.encode(events):
                self.bus.publish(exchange, keys, body, self.reply_to if exchange == routes.COMMANDS else None)

    def _receive(self, message: Message, handle: Callable[[Delivery], None]) -> None:
        reply_key = _reply_key(message)
        is_command = message.exchange == routes.COMMANDS
        try:
            if not message.account:
                raise InvalidEvent("anonymous", "the message has no user_id property")
            envelope = wire.decode(message.body, limits.MAX_COMMAND_BYTES if is_command else limits.MAX_MESSAGE_BYTES)
            acting_for = envelope.get("as")
            if acting_for is not None and not (isinstance(acting_for, str) and 0 < len(acting_for) <= _LONGEST_NAME):
                raise InvalidEvent("malformed", '"as" must be a user name')
        except InvalidEvent as fault:
            self._reject(message, reply_key, [(None, fault)])
            return
        faults = []
        if log.level_of(self._component) == "debug":
            self._log.debug(
                "received", sender=message.account, types=[str(e.get("type"))[:64] for e in envelope["events"]]
            )
        for event in envelope["events"]:
            try:
                handle(Delivery(validated(event, message.exchange), message.account, acting_for, reply_key))
            except InvalidEvent as fault:
                faults.append((request_id(event), fault))
            except Exception:
                self._log.exception("an event could not be handled", type=event.get("type"))
        if faults:
            self._reject(message, reply_key, faults)

    def _reject(self, message: Message, reply_key: str | None, faults: list[tuple[str | None, InvalidEvent]]) -> None:
        self._log.warning("invalid event", sender=message.account, cause=str(faults[0][1]), count=len(faults))
        for request, fault in faults:
            self._on_invalid()
            if reply_key:
                self.send(wire.error_reply(request, fault.code, str(fault)), reply_key)
        if not reply_key:
            self.bus.publish(routes.DEAD, [faults[0][1].code], message.body[:_DEAD_LETTER_BYTES])


def _reply_key(message: Message) -> str | None:
    if not (message.account and isinstance(message.reply_to, str) and _REPLY_TO.fullmatch(message.reply_to)):
        return None
    key = routes.reply_key(message.account, message.reply_to)
    return key if len(key) <= 255 else None  # AMQP's limit on a routing key.
