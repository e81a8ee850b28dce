"""The embedded cluster: every component in one private process, on the in-process bus."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from controlplane.bus.memory import MemoryBroker
from controlplane.client.embedded import SHAPE, SOCKET
from controlplane.controller.service import Controller
from controlplane.daemons.running import answering_health, default_node_name, on_stop_signal
from controlplane.errors import ControlPlaneError
from controlplane.gateway.service import Gateway
from controlplane.journal.seat import open_seat
from controlplane.manager import lifecycle, nodes
from controlplane.manager.policy import Policy
from controlplane.manager.service import Manager
from controlplane.manager.state import State
from controlplane_agents.agent.hardware import detect
from controlplane_agents.agent.network import LOCAL_ONLY
from controlplane_agents.agent.run_as import RunAs
from controlplane_agents.agent.service import KEEP_OUTPUT_SECONDS, Agent
from controlplane_agents.agent.spec import NodeSpec
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.files import load_json
from controlplane_agents.runtime.sockets import listen_at
from controlplane_agents.runtime.users import user_name
from controlplane_schemas import causes
from controlplane_schemas.timing import GRACE_SECONDS
from controlplane_schemas.wire import error_reply

IDLE_SECONDS = 600.0
_POLL_SECONDS = 0.005
_LAST_READS_SECONDS = 1.0


def node_specs(folder: str, account: str) -> list[NodeSpec]:
    """As the last `cplane local start` set them."""
    shape = load_json(os.path.join(folder, SHAPE)) or {"nodes": 1, "cpus": None}
    count = shape["nodes"]
    names = [default_node_name()] if count == 1 else [f"node{number}" for number in range(1, count + 1)]
    try:
        hardware = detect(shape["cpus"], shape.get("memory"), shape.get("gpus"))
    except ValueError as error:
        raise ControlPlaneError(f"{error} with `cplane local start`") from None
    if count > 1:  # They would all pin to the same CPUs.
        hardware = hardware._replace(pin_to=())
    return [NodeSpec(name, hardware, LOCAL_ONLY, account, KEEP_OUTPUT_SECONDS) for name in names]


async def _until(condition: Callable[[], object], seconds: float | None = None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(_POLL_SECONDS)


class EmbeddedCluster:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._account = user_name(os.geteuid())
        self._connect = partial(MemoryBroker().connect, self._account)
        self._seat = open_seat(folder, alone=True)
        policy = Policy({"manager": self._account, "admins": [], "gateways": []}, overcommit=True)
        self._manager = Manager(self._connect, self._seat, policy)
        self._specs = node_specs(folder, self._account)
        self._loop = asyncio.get_running_loop()
        self._stop_asked = asyncio.Event()
        self._active_at = self._loop.time()

    @property
    def _state(self) -> State:
        assert self._manager.state
        return self._manager.state

    async def run(self, on_ready: Callable[[], None]) -> None:
        on_stop_signal(self._stop_asked.set)
        manager = asyncio.create_task(self._manager.run())
        await self._unless_failed([manager], self._manager.leading.wait())
        self._manager.intervene(self._drop_other_nodes)
        run_as = RunAs("root" if os.geteuid() == 0 else None)
        agents = [
            Agent(self._connect, self._account, os.path.join(self._folder, "nodes", spec.name), spec, run_as)
            for spec in self._specs
        ]
        agent_tasks = [asyncio.create_task(agent.run()) for agent in agents]
        await self._unless_failed([manager, *agent_tasks], _until(lambda: all(agent.core.joined for agent in agents)))
        address = os.path.join(self._folder, SOCKET)
        gateway = Gateway(self._connect, listen_at(address, 0o600), names_callers=False)
        socket_file = os.open(address, os.O_PATH)
        gateway.on_activity = self._note_activity
        gateway_task = asyncio.create_task(gateway.run())
        controller = Controller(self._connect)
        controller_task = asyncio.create_task(controller.run())
        everything = [manager, *agent_tasks, gateway_task, controller_task]
        await self._unless_failed(everything, gateway.connected.wait())
        async with answering_health("embedded", [self._manager, controller, gateway, *agents]):
            on_ready()
            await self._unless_failed(everything, first_of(self._stop_asked.wait(), self._idle()))
        if os.fstat(socket_file).st_nlink:  # Else the folder was removed, and the socket there is a successor's.
            os.unlink(address)
        farewell = None
        if self._stop_asked.is_set():
            await self._end_all_jobs(gateway)
            farewell = error_reply(None, "stopped", "the embedded cluster was stopped")
        gateway.stop(farewell)
        controller.stop()
        for agent in agents:
            agent.stop()
        await asyncio.gather(gateway_task, controller_task, *agent_tasks)
        self._manager.stop()
        await manager
        self._seat.store.close()

    @staticmethod
    async def _unless_failed(components: list[asyncio.Task[None]], work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        done, _ = await asyncio.wait([task, *components], return_when=asyncio.FIRST_COMPLETED)
        for finished in done:
            finished.result()

    def _drop_other_nodes(self, state: State) -> None:
        for name in state.nodes.keys() - {spec.name for spec in self._specs}:
            nodes.drop_node(state, state.nodes[name], "is no longer part of the embedded cluster")

    def _note_activity(self) -> None:
        self._active_at = self._loop.time()

    async def _idle(self) -> None:
        while self._loop.time() - self._active_at < IDLE_SECONDS:
            await asyncio.sleep(IDLE_SECONDS / 20)
            if self._state.jobs:
                self._note_activity()

    async def _end_all_jobs(self, gateway: Gateway) -> None:
        def cancel_all(state: State) -> None:
            cause = causes.cause("cancelled", "cancelled", 128 + signal.SIGTERM, "the embedded cluster was stopped")
            for job in reversed(list(state.jobs.values())):
                lifecycle.cancel_job(state, job, cause)

        had_jobs, give_up = bool(self._state.jobs), self._loop.time() + 4 * GRACE_SECONDS
        while self._state.jobs and self._loop.time() < give_up:  # A connected client may still submit.
            self._manager.intervene(cancel_all)
            await _until(lambda: not self._state.jobs, 0.5)
        if had_jobs:
            await _until(lambda: not gateway.callers, _LAST_READS_SECONDS)
