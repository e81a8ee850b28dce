"""`cplane serve`: the components of the head."""

import asyncio
import contextlib
import os
from typing import NamedTuple

import structlog

from controlplane import settings
from controlplane.controller.service import Controller
from controlplane.daemons.running import Component, rabbit, run_daemon, run_together
from controlplane.gateway.service import Gateway
from controlplane.journal.seat import open_seat
from controlplane.manager.policy import Policy
from controlplane.manager.service import Manager
from controlplane_agents.runtime.connection import Fatal, first_of
from controlplane_agents.runtime.files import try_lock
from controlplane_agents.runtime.sockets import listen_at
from controlplane_schemas.bus import Connect
from controlplane_schemas.trust import trust_of

_LOCK_POLL_SECONDS = 0.2


class ServeOptions(NamedTuple):
    components: list[str]
    socket: str | None
    policy: Policy
    """Its trust lacks the manager's account, which the broker's address gives."""
    take_over: bool


class _StoredManager:
    """A manager that first waits for its store, which another on this machine may hold."""

    def __init__(self, connect: Connect, folder: str, policy: Policy, take_over: bool) -> None:
        self._connect = connect
        self._folder = folder
        self._policy = policy
        self._take_over = take_over
        self._stopping = asyncio.Event()
        self._manager: Manager | None = None

    @property
    def health(self) -> dict[str, str]:
        return self._manager.health if self._manager else {"manager": "another manager holds its store"}

    def stop(self) -> None:
        self._stopping.set()
        if self._manager:
            self._manager.stop()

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
                self._manager = Manager(self._connect, seat, self._policy)
                await self._manager.run()


def _gateway(connect: Connect, path: str | None) -> Gateway:
    path = os.path.abspath(path or os.path.join(settings.home(), "gateway.sock"))
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    if os.path.isfile(path) or os.path.isdir(path):
        raise Fatal(f"{path} exists and is not a socket; give the gateway another --socket")
    if try_lock(f"{path}.lock") is None:
        raise Fatal(f"a gateway is already serving {path}")
    structlog.get_logger(component="gateway").info("listening", broker=f"unix:{path}")
    return Gateway(connect, listen_at(path, 0o666), names_callers=True)


def serve(broker: str | None, options: ServeOptions) -> None:
    connect, address = rabbit(broker, "serve", leads=options.components != ["gateway"])

    async def main() -> None:
        components: list[Component] = []
        if "manager" in options.components:
            given = options.policy.trust
            policy = options.policy._replace(trust=trust_of(address.account, given["admins"], given["gateways"]))
            components.append(
                _StoredManager(connect, os.path.join(settings.home(), "manager"), policy, options.take_over)
            )
        if "controller" in options.components:
            components.append(Controller(connect))
        if "gateway" in options.components:
            components.append(_gateway(connect, options.socket))
        await run_together("+".join(sorted(set(options.components))), components)

    run_daemon(main())
