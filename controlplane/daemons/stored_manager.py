"""A manager that first waits for its store, which another on this machine may hold."""

import asyncio
import contextlib
import os

import structlog

from controlplane.journal.seat import open_seat
from controlplane.manager.policy import Policy
from controlplane.manager.service import Manager
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.files import try_lock
from controlplane_schemas.bus import Connect

_LOCK_POLL_SECONDS = 0.2


class StoredManager:
    def __init__(self, connect: Connect, folder: str, policy: Policy, take_over: bool) -> None:
        self._connect = connect
        self._folder = folder
        self._policy = policy
        self._take_over = take_over
        self._stopping = asyncio.Event()
        self.manager: Manager | None = None

    @property
    def health(self) -> dict[str, str]:
        return self.manager.health if self.manager else {"manager": "another manager holds its store"}

    def stop(self) -> None:
        self._stopping.set()
        if self.manager:
            self.manager.stop()

    async def run(self) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        lock = os.path.join(self._folder, "lock")
        if try_lock(lock) is None:
            structlog.get_logger(component="manager").info("standing by: another manager holds this store")
            while not self._stopping.is_set() and try_lock(lock) is None:
                await first_of(asyncio.sleep(_LOCK_POLL_SECONDS), self._stopping.wait())
        if not self._stopping.is_set():
            seat = open_seat(self._folder)
            seat.take_over = self._take_over
            with contextlib.closing(seat.store):
                self.manager = Manager(self._connect, seat, self._policy)
                await self.manager.run()
