"""Tells the leading manager that a daemon of the head is alive, and in which role."""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import Any

from controlplane_agents.runtime import log
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import Bus
from controlplane_schemas.timing import HEARTBEAT_SECONDS

_UNANSWERED_SECONDS = 0.2
_READY_POLL_SECONDS = 0.1
_POLLS_TO_GET_READY = 20


class Presence:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.process = os.urandom(8).hex()
        self.has_led = False
        self.trouble: Callable[[], str | None] = lambda: None
        self._answered = False
        self._role: str | None = None

    def _beat(self, bus: Bus, role: str, reply_to: str | None = None, leaving: bool = False) -> None:
        who = {"process": self.process, "kind": self.kind, "host": socket.gethostname(), "role": role}
        event = {"type": "component.heartbeat", "id": self.process, **who, "leaving": leaving, "has_led": self.has_led}
        if trouble := self.trouble():
            event["trouble"] = trouble
        body = next(wire.encode([{**event, "log_level": log.level_of(self.kind)}]))
        bus.publish(routes.COMMANDS, [routes.MANAGER_KEY], body, reply_to)

    def health(self, is_leading: bool) -> str:
        if self._role == "standby":
            return self.trouble() or "ok"
        return "ok" if is_leading else "it neither leads nor stands by; see its log"

    def take(self, reply: Any) -> None:
        if reply["type"] == "reply.log_level" and reply["to"] == self.process:
            self._answered = True
            log.set_level(self.kind, reply["level"])

    async def keep_beating(self, bus: Bus, role: str, reply_to: str | None, stopping: asyncio.Event) -> None:
        self._role = role
        try:
            for _ in range(_POLLS_TO_GET_READY):  # So that whoever hears of a new standby can usually rely on it.
                if not self.trouble():
                    break
                await asyncio.sleep(_READY_POLL_SECONDS)
            while True:
                self._beat(bus, role, reply_to)
                await asyncio.sleep(_UNANSWERED_SECONDS)
                if (self._answered or reply_to is None) and not self.trouble():
                    await asyncio.sleep(HEARTBEAT_SECONDS - _UNANSWERED_SECONDS)
        finally:
            self._role = None
            if stopping.is_set():
                self._beat(bus, role, leaving=True)
