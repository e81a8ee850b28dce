"""Takes devices through transitions, within one operation's time budget."""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterator
from typing import Any

from controlplane.controller.topology import Topology
from controlplane_schemas.events.devices import UNIT_FAILED
from controlplane_schemas.sockets import binders
from controlplane_schemas.states import (
    CONFIGURE,
    ERROR,
    ERROR_FOUND,
    EXITING,
    LADDER,
    READY,
    RUNNING,
    TRANSITIONS,
    UNDEFINED,
)

_HOLD_SECONDS = 1.0
_ANSWER_SECONDS = 0.5
_UPWARD = (*CONFIGURE, "RUN")
_UNBOUND = (*LADDER[: LADDER.index(TRANSITIONS["BIND"].target)], ERROR, EXITING)


class Failure(Exception):
    """The operation cannot reach its goal. The message names the devices."""


def is_past(state: str, transition: str) -> bool:
    """Whether the transition has nothing left to do for a device at rest in `state`."""
    target = TRANSITIONS[transition].target
    if state not in LADDER or target not in LADDER:
        return state == target
    rung, goal = LADDER.index(state), LADDER.index(target)
    return rung >= goal if transition in _UPWARD else rung <= goal


class Driver:
    def __init__(self, topology: Topology, operation: str, deadline: float) -> None:
        self.topology = topology
        self.operation = operation
        self._phases = (f"{operation}/{topology.epoch}.{number}" for number in itertools.count())
        self.deadline = deadline
        self._abandoned: set[int] = set()
        """Devices that it can do without, on nodes that do not answer."""

    @property
    def left(self) -> float:
        return max(0.0, self.deadline - time.time())

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        final, self.deadline = self.deadline, deadline
        try:
            yield
        finally:
            self.deadline = final

    def begin_phase(self) -> None:
        """A node makes each transition once in an operation, and answers repeats from memory. This starts afresh."""
        self.operation = next(self._phases)

    def healthy(self, devices: Collection[int]) -> list[int]:
        states, ignored = self.topology.states, self.topology.verdict(self._abandoned).ignored
        return [number for number in devices if states[number] != ERROR and number not in ignored]

    def require_health(self, devices: Collection[int]) -> None:
        if fatal := self.topology.verdict(self._abandoned).fatal.intersection(devices):
            raise Failure(self.topology.describe(fatal))

    def require_states(self, devices: Collection[int], allowed: Collection[str], remedy: str) -> None:
        """Before anything is moved. A device that is at work, or has not answered, gets the benefit of the doubt."""
        states = self.topology.states
        wrong = [n for n in self.healthy(devices) if states[n] in (*LADDER, EXITING) and states[n] not in allowed]
        if wrong:
            raise Failure(f"{self.topology.describe(wrong)}; {remedy}")

    def unbound_peers(self, devices: Collection[int]) -> set[int]:
        """The binders that these have yet to connect to, and would wait for in vain."""
        members, states = self.topology.members, self.topology.states
        connecting = (number for number in self.healthy(devices) if not is_past(states[number], "CONNECT"))
        paths = {path for number in connecting for path in binders(members[number])}
        unbound = {
            number for number, member in members.items() if member["path"] in paths and states[number] in _UNBOUND
        }
        return unbound - self.topology.verdict(self._abandoned).ignored

    def require_bound(self, unbound: Collection[int]) -> None:
        if unbound:
            remedy = "restart" if any(self.topology.states[n] in (ERROR, EXITING) for n in unbound) else "configure"
            raise Failure(f"there is nothing to connect to: {self.topology.describe(unbound)}; {remedy} that too")

    async def launch(self, devices: Collection[int], again: bool = False) -> None:
        await self._step({"type": "device.launch", "again": again}, devices, "starting", must_survive=True)

    async def transition(self, name: str, devices: Collection[int], strict: bool = False, **fields: Any) -> None:
        """Unless `strict`, it waits for a device that is at work, and one that is past the target counts as done."""
        topology = self.topology

        def is_done(number: int) -> bool:
            state = topology.states[number]
            return state == TRANSITIONS[name].target if strict else is_past(state, name)

        request = {"type": "device.change_state", "transition": name, "patient": not strict, **fields}
        movers = [number for number in self.healthy(devices) if not is_done(number)]
        refused = await self._step(request, movers, name, must_survive=strict or name in _UPWARD)
        if wrong := [number for number in self.healthy(refused) if not is_done(number)]:
            raise Failure(f"{name} is not possible: {topology.describe(wrong)}")

    async def _step(
        self, request: dict[str, Any], devices: Collection[int], what: str, must_survive: bool
    ) -> list[int]:
        """Returns those that refused. Devices that the topology can do without get half of the time that is left."""
        topology, pending, refused = self.topology, set(devices), []
        halfway = time.time() + self.left / 2
        while pending:
            failed = topology.verdict(self._abandoned)
            skip = [topology.members[number]["path"] for number in failed.ignored]
            hold = min(_HOLD_SECONDS, halfway - time.time() if time.time() < halfway else self.left)
            timing = {"operation": self.operation, "hold": max(0.0, hold), "timeout": self.left, "skip": skip}
            for status in await topology.ask({**request, **timing}, pending, hold + _ANSWER_SECONDS):
                for number, outcome in zip(status["devices"], status["outcomes"], strict=False):
                    if outcome != "pending":
                        pending.discard(number)
                    if outcome == "refused":
                        refused.append(number)
            if topology.silent:
                await topology.check_silent_nodes()
            pending = set(self.healthy(pending))
            if pending and time.time() >= halfway and not topology.verdict(self._abandoned | pending).fatal & pending:
                self._abandoned |= {number for number in pending if topology.nodes[number] in topology.silent}
                await self.fail(
                    pending - self._abandoned, f"it was too slow at {what}, and the topology can do without it"
                )
                pending.clear()
            await self._end_lost_units()
            if must_survive:
                self.require_health(devices)
            if pending and not self.left:
                raise Failure(f"the time ran out at {what}: {topology.describe(pending)}")
        return refused

    async def fail(self, devices: Collection[int], reason: str) -> None:
        request = {"type": "device.change_state", "transition": ERROR_FOUND, "reason": reason, "timeout": 0, "hold": 0}
        await self.topology.ask({**request, "operation": self.operation}, devices)

    async def tell_failed(self, name: str, devices: Collection[int]) -> None:
        """They refuse, but a restart then takes them no higher than this would have."""
        request = {"type": "device.change_state", "transition": name, "timeout": 0, "hold": 0}
        failed = [number for number in devices if self.topology.states[number] == ERROR]
        await self.topology.ask({**request, "operation": f"{self.operation}/failed"}, failed)

    async def _end_lost_units(self) -> None:
        states = self.topology.states
        if survivors := [n for n in self.topology.verdict().ignored if states[n] not in (ERROR, EXITING, UNDEFINED)]:
            await self.fail(survivors, UNIT_FAILED)

    async def configure(self, devices: Collection[int]) -> None:
        self.require_health(devices)
        self.require_bound(self.unbound_peers(devices).difference(devices))
        for name in CONFIGURE:
            await self.transition(name, devices)

    async def start(self, devices: Collection[int]) -> None:
        self.require_health(devices)
        self.require_states(devices, (READY, RUNNING), "configure it first")
        await self.transition("RUN", devices)

    async def reset(self, devices: Collection[int]) -> None:
        states = self.topology.states
        await self.transition("RESET TASK", [number for number in devices if states[number] != EXITING])
        # The only way out of INITIALIZING DEVICE is forward.
        await self.transition("COMPLETE INIT", [n for n in devices if states[n] == TRANSITIONS["INIT DEVICE"].target])
        await self.transition("RESET DEVICE", [number for number in devices if states[number] != EXITING])

    async def end(self, devices: Collection[int], strict: bool = False) -> None:
        await self.transition("END", devices, strict)
        await self.topology.ask({"type": "device.exiting_received"}, self.healthy(devices))
