"""The operations on a topology. Each works toward a goal from what it finds, so any controller can resume it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection
from typing import Any, NamedTuple

from controlplane.controller import draining
from controlplane.controller.driving import Driver, Failure, is_past
from controlplane.controller.handover import Handover
from controlplane.controller.judging import inputs
from controlplane.controller.topology import Topologies, Topology
from controlplane.errors import Refused, UsageError
from controlplane.topology.expand import expand
from controlplane_schemas.events.topologies import Design, Operation, Result
from controlplane_schemas.states import (
    ERROR,
    ERROR_FOUND,
    EXITING,
    IDLE,
    LADDER,
    READY,
    RUNNING,
    TRANSITIONS,
    UNDEFINED,
)

_CLOSE_SECONDS = 10.0
_GRACEFUL_SHARE = 0.8
_RETIREMENT = {"STOP": 0.6, "RESET TASK": 0.8, "COMPLETE INIT": 0.85, "RESET DEVICE": 0.95, "END": 1.0}
"""The share of the time by which each stage must be over, so that a stuck device leaves some for the others."""
_LEAST_SHARE = 0.1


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
    """Where new devices must get to, to be level with the furthest healthy one; failing that, with the failed ones."""
    ignored = topology.verdict().ignored
    healthy = {state for number, state in topology.states.items() if number not in ignored}
    states = healthy - {UNDEFINED, ERROR, EXITING} or set(topology.failed_in.values())
    return RUNNING if RUNNING in states else READY if states - {IDLE, UNDEFINED} else IDLE


def _failed_mates(topology: Topology, devices: Collection[int]) -> set[int]:
    """A device cannot come back while its unit counts as lost."""
    units = {topology.members[number]["unit"] for number in devices}
    failed = set().union(*topology.verdict())
    return {number for number in failed if topology.members[number]["unit"] in units}


class Execution:
    def __init__(
        self, topologies: Topologies, topology: Topology, operation: Operation, design: Design | None, resumed: bool
    ) -> None:
        self.driver = Driver(topology, operation["id"], operation["deadline"])
        self._topologies = topologies
        self._operation = operation
        self._design = design
        self._undelivered: dict[str, int] = {}
        self._remark = ""
        self._handover = Handover(self.driver, resumed)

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
        await self.driver.tell_failed("STOP", devices)
        self._undelivered.update(await draining.stop(self.driver, devices))

    async def _reset(self, devices: list[int]) -> None:
        self.driver.require_states(devices, [*LADDER[:-1], EXITING], "stop it first")
        await self.driver.tell_failed("RESET DEVICE", devices)
        await self.driver.reset(devices)

    async def _transition(self, devices: list[int]) -> None:
        driver, name = self.driver, self._operation["transition"]
        if name == ERROR_FOUND:
            await driver.fail(devices, f"{self._operation['user']} sent {name}")
            return
        driver.require_health(devices)
        if name == "CONNECT":
            driver.require_bound(driver.unbound_peers(devices))
        await (driver.end(devices, strict=True) if name == "END" else driver.transition(name, devices, strict=True))

    async def _retire(self, devices: Collection[int], share: float) -> None:
        """As gently as that share of the time allows. What is stuck is left behind, and killed afterwards."""
        driver, states = self.driver, self.driver.topology.states
        began, budget = time.time(), driver.left * share
        going = [number for number in devices if states[number] != UNDEFINED]
        for name, end in _RETIREMENT.items():
            movers = [number for number in going if states[number] != EXITING]
            if name == "COMPLETE INIT":  # The only way out of INITIALIZING DEVICE is forward.
                movers = [number for number in movers if states[number] in TRANSITIONS[name].sources]
            try:
                with driver.until(max(began + budget * end, time.time() + budget * _LEAST_SHARE)):
                    await self._retire_stage(name, movers)
            except Failure as error:
                self._remark = self._remark or f"some devices were killed, because {error}"
                stuck = {number for number in movers if not is_past(states[number], name)}
                going = [number for number in going if number not in stuck]

    async def _retire_stage(self, name: str, devices: list[int]) -> None:
        if name == "END":
            await self.driver.end(devices)
        elif name == "STOP" and self._operation["verb"] == "down":
            await self._stop(devices)
        elif name == "STOP":
            await self.driver.transition(name, devices, mode="now")
        else:
            await self.driver.transition(name, devices)

    async def _down(self, devices: list[int]) -> None:
        job = self.driver.topology.record["job"]
        await self._retire(devices, _GRACEFUL_SHARE)
        with contextlib.suppress(Refused):
            await self._topologies.ask_manager({"type": "topology.close", "job": job})
        try:
            async with asyncio.timeout(max(self.driver.left, _CLOSE_SECONDS)):
                while (await self._topologies.ask_manager({"type": "job.wait", "job": job}))["job"]["ended"] is None:
                    pass
        except TimeoutError:
            raise Failure(f"its processes have been told to end, but not all have; see `cplane show {job}`") from None

    @contextlib.asynccontextmanager
    async def _replacing(self, devices: Collection[int]) -> AsyncIterator[set[str]]:
        """Ends these, with their senders held back until the block is over. Gives the links on which one broke off."""
        driver, topology = self.driver, self.driver.topology
        try:
            driver.begin_phase()
            await self._handover.clear(devices)
            await self._retire(devices, 0.5)
            driver.begin_phase()
            broken = (number for number in devices if topology.states[number] != EXITING)
            yield {link for number in broken for link in inputs(topology.members[number])}
        except BaseException:
            with contextlib.suppress(Failure, Refused):
                await self._handover.resume()
            raise
        else:
            await self._handover.resume()
        finally:
            self._undelivered.update(self._handover.lost)

    async def _restart(self, chosen: list[int]) -> None:
        topology = self.driver.topology
        devices = {*chosen, *_failed_mates(topology, chosen)}
        async with self._replacing(devices) as broken:
            devices |= _failed_mates(topology, devices)
            moved = [number for number in devices if topology.nodes[number] in topology.lost]
            fresh = await self._revise({}) if moved else set()
            await self.driver.launch(devices - fresh, again=True)
            await self._join(fresh | devices, broken)
        if failed := [number for number in devices if self.driver.topology.states[number] == ERROR]:
            raise Failure(self.driver.topology.describe(failed))

    async def _update(self, _: list[int]) -> None:
        if self._design is None:
            await self._handover.resume()
            raise Failure("its controller ended before it was done; give the command again")
        topology = self.driver.topology
        leaving = plan(topology, self._design)
        paths = {*leaving.removed, *leaving.changed}
        async with self._replacing([n for n, member in topology.members.items() if member["path"] in paths]) as broken:
            fresh = await self._revise({"design": self._design})
            mates = _failed_mates(self.driver.topology, fresh) - fresh
            await self.driver.launch(mates, again=True)
            await self._join(fresh | mates, broken)

    async def _revise(self, change: dict[str, Any]) -> set[int]:
        """Returns the devices that the nodes start anew."""
        old = self.driver.topology
        await self._topologies.ask_manager({"type": "topology.revise", "job": old.record["job"], **change})
        new = self.driver.topology = await self._topologies.get(old.record["name"])
        await new.survey()
        return {n for n in new.members if (new.members[n], new.nodes[n]) != (old.members.get(n), old.nodes.get(n))}

    async def _join(self, fresh: set[int], broken: set[str]) -> None:
        """Bring new devices level with the others, and reconnect those that lack one of them."""
        driver, goal = self.driver, self._operation["goal"]
        topology = driver.topology
        await driver.launch(fresh)
        paths = {"*", *(topology.members[number]["path"] for number in driver.healthy(fresh))}
        stale = {number for number, lacking in topology.unwired.items() if paths.intersection(lacking)} - fresh
        resume = {number for number in stale if topology.states[number] == RUNNING}
        await self._handover.clear(stale)
        await driver.transition("STOP", stale, mode="now")
        await driver.reset(stale)
        if goal != IDLE:
            wanted = fresh | stale
            while more := {n for n in driver.unbound_peers(wanted) - wanted if topology.states[n] in LADDER}:
                wanted |= more
            await driver.configure(wanted)
        driver.begin_phase()
        askers = self._left_waiting(broken)
        await driver.transition("STOP", askers, mode="now")
        await driver.start((fresh if goal == RUNNING else set()) | resume | askers)
        if stale:
            self._remark = f"to reconnect them, it also reset {len(stale)} of their peers"

    def _left_waiting(self, broken: set[str]) -> set[int]:
        """A req socket waits for ever for the reply to a request that its peer took to the grave."""
        topology = self.driver.topology
        return {
            number
            for number, member in topology.members.items()
            if topology.states[number] == RUNNING
            if any(socket["type"] == "req" and socket["link"] in broken for socket in member["sockets"])
        }
