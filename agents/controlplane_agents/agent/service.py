"""The agent's shell: it joins the core to the bus, the keepers and the clock."""

import asyncio
import contextlib
import os
import pwd
import time
from typing import Any

import structlog

from controlplane_agents.agent.core import AgentCore, Identity
from controlplane_agents.agent.keepers import Keepers
from controlplane_agents.agent.run_as import RunAs, Unserved
from controlplane_agents.agent.spec import NodeSpec
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.connection import NOT_CONNECTED, Fatal, stay_connected, until_lost
from controlplane_agents.runtime.files import load_json, save_json, try_lock
from controlplane_agents.runtime.port import Delivery, Port
from controlplane_schemas import routes
from controlplane_schemas.bus import Bus, Connect, QueueTaken
from controlplane_schemas.events.nodes import Closing
from controlplane_schemas.wire import Event

KEEP_OUTPUT_SECONDS = 14 * 86400.0
TICK_SECONDS = 0.25
_LEAVE_SECONDS = 1.0
_EVICT_SECONDS = 5.0
_NAME_TAKEN_SECONDS = 15.0
"""Longer than the broker needs to notice that an earlier agent's connection is dead."""


def _new_token() -> str:
    return os.urandom(8).hex()


def until_next_tick() -> float:
    """By the wall clock, so that nodes tick together. Heartbeats that come in bursts cost the manager half as much."""
    return TICK_SECONDS - time.time() % TICK_SECONDS


class Agent:
    def __init__(self, connect: Connect, account: str, folder: str, spec: NodeSpec, run_as: RunAs) -> None:
        self._connect = connect
        self._account = account
        self._spec = spec
        self._run_as = run_as
        self._log = structlog.get_logger(component="agent", node=spec.name)
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._port: Port | None = None
        self._users: dict[str, pwd.struct_passwd | None] = {}
        """Until the next tick: a look-up may have to ask a directory server."""
        self._flush_due = False
        self._draining: asyncio.Task[None] | None = None
        self._last_read = float("-inf")
        self._name_deadline: float | None = None
        self._has_held_name = False
        os.makedirs(folder, 0o700, exist_ok=True)
        self._lock = try_lock(os.path.join(folder, "lock"))
        if self._lock is None:
            raise Fatal(f"an agent named {spec.name} is already running here; give this one another --name")
        self._log.info("starting", **spec.hardware._asdict(), cgroup=spec.cgroup, **spec.network)
        self._identity_file = os.path.join(folder, "node.json")
        new: Identity = {"incarnation": _new_token(), "cluster": None, "epoch": 0, "trust": None}
        self.core = AgentCore(spec, load_json(self._identity_file) or new, self, _new_token)
        self._keepers = Keepers(spec, os.path.join(folder, "keepers"), self.core, self._user_of, self._flush_soon)

    def stop(self) -> None:
        self._stopping.set()

    def drain(self, seconds: float) -> None:
        """Stop once no task is left. After `seconds`, the manager is asked to end them."""
        self._draining = self._draining or asyncio.create_task(self._drain(seconds))

    async def _drain(self, seconds: float) -> None:
        stages: tuple[tuple[Closing, float], ...] = (("drain", seconds), ("evict", _EVICT_SECONDS))
        for stage, limit in stages:
            self._log.info("closing", stage=stage, launches=len(self.core.holdings.owners))
            self.core.close(stage)
            until = self._loop.time() + limit
            while self.core.holdings.owners and self._loop.time() < until:
                await asyncio.sleep(TICK_SECONDS)
        until = self._loop.time() + _EVICT_SECONDS
        while self._loop.time() < min(until, self._last_read + _LEAVE_SECONDS):  # Clients are reading the last output.
            await asyncio.sleep(TICK_SECONDS)
        self.stop()

    @property
    def health(self) -> dict[str, str]:
        trouble = NOT_CONNECTED if self._port is None else "no manager has accepted it; see its log"
        return {f"agent {self._spec.name}": "ok" if self.core.joined else trouble}

    async def run(self) -> None:
        try:
            await first_of(self._keepers.adopt(), self._stopping.wait())
            await first_of(stay_connected("agent", self._connect, self._serve, self._stopping), self._tick())
        finally:
            await self._keepers.close()
            assert self._lock is not None
            os.close(self._lock)

    async def _tick(self) -> None:
        while True:
            self.core.tick(self._loop.time())
            self._keepers.tick()
            self._users.clear()
            await asyncio.sleep(until_next_tick())

    async def _serve(self, bus: Bus) -> None:
        port = Port(bus, "agent", self._count_invalid)
        await self._take_name(port)
        self._port = port
        try:
            self.core.tick(self._loop.time())
            self.core.connect()
            await first_of(until_lost(bus), self._stopping.wait())
            self.core.leave()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._keepers.settle(), _LEAVE_SECONDS)
            self._flush()
        finally:
            self.core.disconnect()
            self._port = None

    async def _take_name(self, port: Port) -> None:
        name = self._spec.name
        try:
            await port.listen(routes.node_queue(name), routes.node_bindings(name), self._receive)
        except QueueTaken:
            self._name_deadline = self._name_deadline or self._loop.time() + _NAME_TAKEN_SECONDS
            message = f"another agent is connected as {name}"
            if self._loop.time() > self._name_deadline and not self._has_held_name:
                raise Fatal(f"{message}; give this one another --name") from None
            raise QueueTaken(message) from None
        self._has_held_name = True

    def _count_invalid(self) -> None:
        self.core.invalid_events += 1

    def _receive(self, delivery: Delivery) -> None:
        event, account, acting_for, reply_key = delivery
        exchange = routes.ROUTES[event["type"]].exchange
        if exchange == routes.ORDERS:
            self.core.from_manager(account, event)
            self._flush_soon()
        elif exchange == routes.TRAFFIC:
            self.core.from_peer(account, event)
        elif reply_key:
            self._last_read = self._loop.time()
            self.core.from_user(account, acting_for, reply_key, event)

    def _flush_soon(self) -> None:
        if self.core.holdings.unsent and not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        self.core.flush()
        if self._port:
            self._port.flush()

    def _user_of(self, owner: str) -> pwd.struct_passwd | None:
        if owner not in self._users:
            self._users[owner] = self._run_as.unix_user(owner, self._account)
        return self._users[owner]

    def publish(self, event: Event, *keys: str) -> None:
        if self._port:
            self._port.send(event, *keys)

    def to_keeper(self, owner: str, event: Event, **header: str | list[str]) -> None:
        self._keepers.send(owner, event, header)

    def why_unserved(self, owner: str) -> str | None:
        try:
            self._user_of(owner)
        except Unserved as error:
            return str(error)
        return None

    def save(self, identity: Identity) -> None:
        save_json(self._identity_file, identity)

    def log(self, level: str, event: str, **details: Any) -> None:
        getattr(self._log, level)(event, **details)
