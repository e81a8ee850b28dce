"""Takes some devices out of a pipeline that goes on running, with no message left in their queues."""

import asyncio
import contextlib
import time
from collections.abc import Collection

from controlplane.controller import draining
from controlplane.controller.driving import Driver, Failure
from controlplane.controller.judging import counted_links, inputs, outputs, stop_order
from controlplane_agents.devices.controlled import QUIET_SECONDS
from controlplane_schemas.limits import MAX_SECONDS
from controlplane_schemas.states import READY, RUNNING

_SHARE_FOR_DRAINING = 0.6
_SHARE_FOR_HALTING = 0.25
_PAUSE_MARGIN_SECONDS = 5.0
_POLL_SECONDS = 0.02


class Handover:
    """Senders that stay are paused link by link, from the sources down, so that no pause blocks an earlier drain."""

    def __init__(self, driver: Driver, resumed: bool) -> None:
        self.lost: dict[str, int] = {}
        """By link: what a device that hangs has left unread."""
        self._driver = driver
        self._paused = set(driver.topology.members if resumed else ())
        """An earlier controller may have paused any."""
        self._stopped: set[int] = set()
        """Senders that cannot pause."""

    async def clear(self, devices: Collection[int]) -> None:
        """Empty their queues and stop them. If messages would be lost, it fails and leaves them running."""
        driver, topology = self._driver, self._driver.topology
        members, states = topology.members, topology.states
        attached = [number for number in driver.healthy(members) if states[number] in (READY, RUNNING)]
        leaving = set(devices).intersection(attached)
        running = {number for number in leaving if states[number] == RUNNING}
        links = {link for number in leaving for link in inputs(members[number]) | outputs(members[number])}
        parked = {link for number in attached if states[number] == READY for link in inputs(members[number])}
        until, exact = time.time() + driver.left * _SHARE_FOR_DRAINING, set[str]()
        await self._pause(self._paused & leaving, None, 0)
        try:
            for layer in stop_order(members, attached) if leaving else ():
                if due := {link for number in layer for link in inputs(members[number])} & links:
                    links -= due
                    await self._hold_back([n for n in attached if n not in leaving and outputs(members[n]) & due], due)
                    exact |= await self._drain(due, parked, until)
                await self._halt(running.intersection(layer), exact, set(), until)
        except Failure:
            self._stopped |= running
            raise

    async def _pause(self, devices: Collection[int], links: set[str] | None, seconds: float) -> None:
        topology = self._driver.topology
        present = [number for number in devices if number in topology.members]
        if links is None:
            links = {link for number in present for link in outputs(topology.members[number])}
        await topology.ask({"type": "device.count", "links": sorted(links), "pause": seconds}, present, 2)

    async def _hold_back(self, senders: list[int], links: set[str]) -> None:
        topology = self._driver.topology
        pausing = {number for number in senders if topology.members[number]["kind"] == "python"}
        stopping = {number for number in senders if topology.states[number] == RUNNING} - pausing
        self._paused |= pausing
        self._stopped |= stopping
        await self._pause(pausing, links, min(self._driver.left + _PAUSE_MARGIN_SECONDS, MAX_SECONDS))
        await self._halt(stopping, set(), {link for number in stopping for link in inputs(topology.members[number])})

    async def _halt(self, devices: Collection[int], exact: set[str], fed: set[str], until: float = 0) -> None:
        driver = self._driver
        until = max(until, time.time() + driver.left * _SHARE_FOR_HALTING)
        with contextlib.suppress(Failure), driver.until(until + (driver.deadline - until) * _SHARE_FOR_HALTING):
            for group, limit in draining.by_patience(driver.topology, sorted(devices), until):
                await draining.halt(driver, group, exact, fed, limit)

    async def _drain(self, links: set[str], parked: set[str], until: float) -> set[str]:
        """Returns the links that are known to be empty. `parked` ones have a receiver that is not running."""
        topology, began = self._driver.topology, time.time()
        counted, taken, moved_at, busy_at = counted_links(topology.members), None, 0.0, began
        until = max(until, began + min(2 * QUIET_SECONDS, self._driver.left / 4))
        while True:
            tally, now = await draining.count(topology, links), time.time()
            exact = tally.on_the_way.keys() & counted
            left = {link: tally.on_the_way[link] for link in exact if tally.on_the_way[link]}
            if taken not in (None, tally.taken):
                moved_at = busy_at = now
            taken, busy_at = tally.taken, busy_at if tally.dry else now
            patience = draining.STALL_SECONDS if left else 0 if exact == links else QUIET_SECONDS
            if now >= min(until, busy_at + patience):
                break
            await asyncio.sleep(_POLL_SECONDS)
        if waiting := sorted(left.keys() & parked):
            raise Failure(
                f"{left[waiting[0]]:,} messages on {waiting[0]} wait for a device that is not running, and could be "
                "lost; start it to deliver them, or reset it to drop them"
            )
        if now < busy_at + patience and moved_at > (began + now) / 2:
            what = f"{sum(left.values()):,} messages" if left else "messages"
            raise Failure(
                f"{what} on {', '.join(sorted(left or links)[:3])} were still being worked off when the time for that "
                "ran out, and would have been lost; give a longer --timeout"
            )
        self.lost.update(left)
        return exact - left.keys()

    async def resume(self) -> None:
        """Let the senders go on."""
        driver, paused, stopped = self._driver, self._paused, self._stopped
        self._paused, self._stopped = set(), set()
        await self._pause(paused, None, 0)
        if stopped := {number for number in stopped if driver.topology.states.get(number) == READY}:
            driver.begin_phase()
            with driver.until(max(driver.deadline, time.time() + _PAUSE_MARGIN_SECONDS)):
                await driver.transition("RUN", stopped)
