"""Tells the leading manager that a daemon of the head is alive, and in which role."""

import asyncio
import os
import socket
import time
from typing import Any

from controlplane_agents.runtime import log
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import Bus
from controlplane_schemas.timing import HEARTBEAT_SECONDS

_UNANSWERED_SECONDS = 0.2


class Presence:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.process = os.urandom(8).hex()
        self._sent_at = float("-inf")
        self._answered = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS

    def beat(self, bus: Bus, role: str, reply_to: str | None = None, leaving: bool = False) -> None:
        self._sent_at = time.monotonic()
        who = {"process": self.process, "kind": self.kind, "host": socket.gethostname(), "role": role}
        event = {"type": "component.heartbeat", "id": self.process, **who, "leaving": leaving}
        body = next(wire.encode([{**event, "log_level": log.level_of(self.kind)}]))
        bus.publish(routes.COMMANDS, [routes.MANAGER_KEY], body, reply_to)

    def take(self, reply: Any) -> None:
        if reply["type"] == "reply.log_level" and reply["to"] == self.process:
            self._answered = True
            log.set_level(self.kind, reply["level"])

    async def keep_beating(self, bus: Bus, role: str, reply_to: str, stopping: asyncio.Event) -> None:
        try:
            while True:
                self.beat(bus, role, reply_to)
                await asyncio.sleep(_UNANSWERED_SECONDS)
                await asyncio.sleep(HEARTBEAT_SECONDS - _UNANSWERED_SECONDS if self._answered else 0)
        finally:
            if stopping.is_set():
                self.beat(bus, role, leaving=True)
