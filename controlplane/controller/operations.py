"""The operations on a topology. Each works toward a goal from what it finds, so any controller can resume it."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from controlplane.controller import draining
from controlplane.controller.driving import Driver, Failure
from controlplane.controller.topology import Topologies, Topology
from controlplane.errors import Refused, UsageError
from controlplane.topology.expand import expand
from controlplane_schemas.events.topologies import Design, Operation, Result
from controlplane_schemas.states import ERROR, ERROR_FOUND, EXITING, IDLE, LADDER, READY, RUNNING, UNDEFINED

_CLOSE_SECONDS = 10.0
_GRACEFUL_SHARE = 0.8


class Plan(NamedTuple):
    added: list[str]
    removed: list[str]
    changed: list[str]


def plan(topology: Topology, design: Design) -> Plan:
    try:
        new = {member["path"]: member for member in expand(design["definition"])}
    except UsageError as error:
        raise Refused("invalid", str(error)) from None
    old = {member["path"]: member for member in topology.members.values()}
    changed = [path for path in new if path in old and new[path] != old[path]]
    return Plan([path for path in new if path not in old], [path for path in old if path not in new], changed)


def goal_of(topology: Topology) -> str:
    """Where new devices must get to, to be level with the furthest of the present ones."""
    states = {topology.failed_in.get(number, state) for number, state in topology.states.items()}
    return RUNNING if RUNNING in states else READY if states - {IDLE, UNDEFINED, ERROR, EXITING} else IDLE


class Execution:
    def __init__(self, topologies: Topologies, topology: Topology, operation: Operation, design: Design | None) -> None:
        self.driver = Driver(topology, operation["id"], operation["deadline"])
        self._topologies = topologies
        self._operation = operation
        self._design = design
        self._undelivered: dict[str, int] = {}
        self._remark = ""

    async def run(self) -> Result:
        began, members, chosen = time.time(), self.driver.topology.members, self._operation["devices"]
        devices = list(members) if chosen is None else [number for number in chosen if number in members]
        try:
            await getattr(self, f"_{self._operation['verb']}")(devices)
            ok, message = True, self._remark
        except (Failure, Refused) as error:
            if isinstance(error, Refused) and error.code == "deposed":
                raise
            ok, message = False, str(error)
        return {"ok": ok, "message": message[:8000], "undelivered": self._undelivered, "seconds": time.time() - began}

    async def _up(self, devices: list[int]) -> None:
        await self.driver.launch(devices)

    async def _configure(self, devices: list[int]) -> None:
        await self.driver.configure(devices)

    async def _start(self, devices: list[int]) -> None:
        await self.driver.start(devices)

    async def _stop(self, devices: Collection[int]) -> None:
        self._undelivered.update(await draining.stop(self.driver, devices))

    async def _reset(self, devices: list[int]) -> None:
        self.driver.require_states(devices, [*LADDER[:-1], EXITING], "stop it first")
        await self.driver.reset(devices)

    async def _transition(self, devices: list[int]) -> None:
        driver, name = self.driver, self._operation["transition"]
        if name == ERROR_FOUND:
            await driver.fail(devices, f"{self._operation['user']} sent {name}")
            return
        driver.require_health(devices)
        await (driver.end(devices, strict=True) if name == "END" else driver.transition(name, devices, strict=True))

    async def _retire(self, devices: Collection[int]) -> None:
        """As gently as time allows. What is stuck is killed afterwards."""
        driver, deadline = self.driver, self.driver.deadline
        driver.deadline = time.time() + driver.left * (_GRACEFUL_SHARE if self._operation["verb"] == "down" else 0.5)
        reachable = [number for number in devices if driver.topology.states[number] != UNDEFINED]
        try:
            await self._stop(reachable)
            await driver.reset(reachable)
            await driver.end(reachable)
        except Failure as error:
            self._remark = f"some devices were killed, because {error}"
        finally:
            driver.deadline = deadline

    async def _down(self, devices: list[int]) -> None:
        job = self.driver.topology.record["job"]
        await self._retire(devices)
        with contextlib.suppress(Refused):
            await self._topologies.ask_manager({"type": "topology.close", "job": job})
        try:
            async with asyncio.timeout(max(self.driver.left, _CLOSE_SECONDS)):
                while (await self._topologies.ask_manager({"type": "job.wait", "job": job}))["job"]["ended"] is None:
                    pass
        except TimeoutError:
            raise Failure(f"its processes have been told to end, but not all have; see `cplane show {job}`") from None

    async def _restart(self, devices: list[int]) -> None:
        topology = self.driver.topology
        await self._retire(devices)
        moved = [number for number in devices if topology.nodes[number] in topology.lost]
        fresh = await self._revise({}) if moved else set()
        await self.driver.launch([number for number in devices if number not in fresh], again=True)
        await self._join(fresh | set(devices))

    async def _update(self, _: list[int]) -> None:
        if self._design is None:
            raise Failure("its controller ended before it was done; give the command again")
        topology = self.driver.topology
        leaving = plan(topology, self._design)
        paths = {*leaving.removed, *leaving.changed}
        await self._retire([number for number, member in topology.members.items() if member["path"] in paths])
        await self._join(await self._revise({"design": self._design}))

    async def _revise(self, change: dict[str, Any]) -> set[int]:
        """Returns the devices that the nodes start anew."""
        old = self.driver.topology
        await self._topologies.ask_manager({"type": "topology.revise", "job": old.record["job"], **change})
        new = self.driver.topology = await self._topologies.get(old.record["name"])
        await new.survey()
        return {n for n in new.members if (new.members[n], new.nodes[n]) != (old.members.get(n), old.nodes.get(n))}

    async def _join(self, fresh: set[int]) -> None:
        """Bring new devices level with the others, and reconnect those that lack one of them."""
        driver, goal = self.driver, self._operation["goal"]
        topology = driver.topology
        await driver.launch(fresh)
        paths = {"*", *(topology.members[number]["path"] for number in driver.healthy(fresh))}
        stale = {number for number, lacking in topology.unwired.items() if paths.intersection(lacking)} - fresh
        resume = {number for number in stale if topology.states[number] == RUNNING}
        await self._stop(stale)
        await driver.reset(stale)
        if goal != IDLE:
            await driver.configure(fresh | stale)
        if goal == RUNNING:
            await driver.start(fresh | resume)
        if stale:
            self._remark = f"to reconnect them, it also reset {len(stale)} of their peers"
