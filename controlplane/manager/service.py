"""The manager's shell: it stands by until it gets the lock, and then leads."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable

import structlog

from controlplane.bus.caller import Caller
from controlplane.journal.seat import Seat
from controlplane.journal.standby import Standby
from controlplane.manager.leader import Leader
from controlplane.manager.policy import Policy
from controlplane.manager.state import State
from controlplane.store.sqlite import RESTORE, StoreError
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.connection import Fatal, stand_by, stay_connected, until_lost
from controlplane_agents.runtime.port import Delivery, Port
from controlplane_agents.runtime.presence import Presence
from controlplane_schemas import routes
from controlplane_schemas.bus import Bus, BusError, Connect

_LAST_ENTRY_SECONDS = 5.0


class Manager:
    def __init__(self, connect: Connect, seat: Seat, policy: Policy, clock: Callable[[], float] = time.time) -> None:
        self.leading = asyncio.Event()
        self._connect = connect
        self.seat = seat
        self._policy = policy
        self._clock = clock
        self._stopping = asyncio.Event()
        self._presence = Presence("manager")
        self.leader: Leader | None = None
        self.standby: Standby | None = None

    @property
    def state(self) -> State | None:
        return self.leader.state if self.leader else None

    @property
    def health(self) -> dict[str, str]:
        trouble = self.state.disk_trouble if self.state and self.leading.is_set() else None
        return {"manager": trouble or self._presence.health(self.leading.is_set())}

    def stop(self) -> None:
        self._stopping.set()

    def intervene(self, change: Callable[[State], None]) -> None:
        """Have `change` applied in the next turn. The embedded cluster, which owns its manager, uses this."""
        assert self.leader
        self.leader.intervene(change)

    async def run(self) -> None:
        try:
            await stay_connected("manager", self._connect, self._serve, self._stopping)
        except sqlite3.OperationalError as error:
            raise Fatal(f"the store in {self.seat.folder} failed: {error}; mend its disk, and start again") from None
        except sqlite3.DatabaseError as error:
            raise Fatal(f"the store in {self.seat.folder} is damaged: {error}; {RESTORE}") from None
        except StoreError as error:
            raise Fatal(str(error)) from None

    async def _serve(self, bus: Bus) -> None:
        await bus.declare()
        if not (await bus.claim(routes.MANAGER_QUEUE) or await self._stand_by(bus)):
            return
        self.standby = None
        leader = self.leader = Leader(bus, self.seat, self._policy, self._presence, self._clock)
        try:
            await first_of(leader.run(self.leading), until_lost(bus), self._retire_on_stop(leader))
        finally:
            self.leading.clear()
            leader.close()
            self.leader = None

    async def _retire_on_stop(self, leader: Leader) -> None:
        await self._stopping.wait()
        if self.leading.is_set():
            leader.retire()
            await asyncio.sleep(_LAST_ENTRY_SECONDS)
            raise BusError("the broker did not confirm the last journal entry")

    async def _stand_by(self, bus: Bus) -> bool:
        """True once it has the lock, and False if it is stopped first."""
        port = Port(bus, "manager")
        caller = Caller(port)
        standby = self.standby = Standby(port, caller, self.seat)

        def receive(delivery: Delivery) -> None:
            if delivery.account != bus.account:
                if delivery.event.get("code") == "forbidden":
                    structlog.get_logger(component="manager").error("every manager must use the same broker account")
                return
            caller.take(delivery.event)
            self._presence.take(delivery.event)

        replies = (routes.REPLIES, routes.reply_key(bus.account, caller.token))
        await port.listen(routes.reply_queue(bus.account, os.urandom(8).hex()), [replies], receive)
        self._presence.trouble = lambda: standby.trouble
        lock = (routes.MANAGER_QUEUE, routes.MANAGER_KEY)
        has_lock = await first_of(stand_by(bus, *lock, self._presence, self._stopping, caller.token), standby.run())
        if not has_lock:
            standby.report(leaving=True)
        return bool(has_lock)
