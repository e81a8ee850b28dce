"""Stops a pipeline from its sources down, so that what is on its way arrives."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from controlplane.controller.driving import Driver, Failure
from controlplane.controller.judging import counted_links, inputs, outputs, stop_order
from controlplane.controller.topology import Topology
from controlplane_agents.devices.controlled import QUIET_SECONDS
from controlplane_schemas.states import RUNNING, UNDEFINED

_SHARE_FOR_DRAINING = 0.7
STALL_SECONDS = 2.0
_DEAD_END_SECONDS = 1.0
_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.1


class Tally(NamedTuple):
    on_the_way: dict[str, int]
    """For the links whose devices have all counted since the same moment."""
    idle: bool
    taken: int
    dry: bool


async def count(topology: Topology, links: set[str]) -> Tally:
    involved = [n for n, member in topology.members.items() if any(each["link"] in links for each in member["sockets"])]
    replies = await topology.ask({"type": "device.count", "links": sorted(links)}, involved, 2) if links else []
    balance: Counter[str] = Counter()
    since: dict[str, set[str]] = {}
    for reply in replies:
        balance.update(reply["sent"])
        balance.subtract(reply["received"])
        for link, moment in reply["since"].items():
            since.setdefault(link, set()).add(moment)
    absent = [topology.members[n] for n in involved if topology.nodes[n] in topology.silent | topology.lost]
    unknown = {socket["link"] for member in absent for socket in member["sockets"]}
    exact = {link for link, moments in since.items() if len(moments) == 1 and "" not in moments} - unknown
    idle, dry = (all(reply[name] for reply in replies) for name in ("idle", "dry"))
    return Tally({link: max(0, balance[link]) for link in exact}, idle, sum(reply["taken"] for reply in replies), dry)


async def _await_arrival(topology: Topology, links: set[str], until: float) -> set[str]:
    """Wait until all that was sent has been received, or never will be. Returns the links that could be counted."""
    last, moved_at, pause = None, time.time(), _POLL_SECONDS
    while True:
        tally = await count(topology, links)
        if tally.on_the_way != last or not tally.idle:
            last, moved_at = tally.on_the_way, time.time()
        if not any(tally.on_the_way.values()) or time.time() >= min(until, moved_at + STALL_SECONDS):
            return set(tally.on_the_way)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_POLL_SECONDS)


def _fed(topology: Topology) -> set[str]:
    return {link for n, state in topology.states.items() if state == RUNNING for link in outputs(topology.members[n])}


async def _stop_layer(driver: Driver, layer: list[int], counted: set[str], until: float) -> None:
    topology, still_fed = driver.topology, _fed(driver.topology)
    links = {link for number in layer for link in inputs(topology.members[number])}
    await halt(driver, layer, await _await_arrival(topology, links & counted - still_fed, until), still_fed, until)


async def halt(driver: Driver, layer: list[int], exact: set[str], still_fed: set[str], until: float) -> None:
    """Stop each as gently as its inputs allow, and at `until`, at once. `exact` links need no wait for quiet."""
    members = driver.topology.members
    by_mode: dict[str, list[int]] = {}
    for number in layer:
        member = members[number]
        if not inputs(member):
            mode = "after_message" if member["sockets"] and not outputs(member) else "now"
        else:
            mode = "after_message" if inputs(member) <= exact or inputs(member) & still_fed else "when_quiet"
        by_mode.setdefault(mode, []).append(number)
    if any(not inputs(members[number]) for number in by_mode.get("after_message", ())):
        await asyncio.sleep(QUIET_SECONDS)  # Pair sockets have no direction, so all that can be done is to wait.
    await asyncio.gather(*(_ask_gently(driver, group, mode, until) for mode, group in by_mode.items()))
    await driver.transition("STOP", layer, mode="now")


async def _ask_gently(driver: Driver, group: list[int], mode: str, until: float) -> None:
    topology = driver.topology
    request = {"type": "device.change_state", "transition": "STOP", "mode": mode, "operation": driver.operation}
    while (left := until - time.time()) > 0 and (group := [n for n in group if topology.states[n] == RUNNING]):
        await topology.ask({**request, "timeout": left, "hold": min(1.0, left)}, group, min(1.0, left) + 0.5)


def by_patience(topology: Topology, layer: list[int], until: float) -> list[tuple[list[int], float]]:
    """A device whose output nobody takes may be blocked for good, so it is not waited for long."""
    members = topology.members
    wanted = {link for member in members.values() for link in inputs(member)}
    taken = {link for number, state in topology.states.items() if state == RUNNING for link in inputs(members[number])}
    dead_ends = {number for number in layer if outputs(members[number]) & wanted - taken}
    groups = ((sorted(dead_ends), min(until, time.time() + _DEAD_END_SECONDS)), (sorted({*layer} - dead_ends), until))
    return [(group, limit) for group, limit in groups if group]


async def stop(driver: Driver, devices: Collection[int]) -> dict[str, int]:
    """Returns, for each link on which messages were left undelivered, how many."""
    topology, until = driver.topology, time.time() + driver.left * _SHARE_FOR_DRAINING
    healthy, counted = driver.healthy(devices), counted_links(topology.members)
    running = [number for number in healthy if topology.states[number] == RUNNING]
    failure: Failure | None = None
    for layer in stop_order(topology.members, running):
        for group, limit in by_patience(topology, layer, until):
            try:
                # One that will not stop must not keep those after it running, so it does not get all of the time.
                with driver.until((max(until, time.time()) + driver.deadline) / 2):
                    await _stop_layer(driver, group, counted, limit)
            except Failure as error:
                failure = failure or error
    if failure:
        raise failure
    await driver.transition("STOP", [number for number in healthy if topology.states[number] == UNDEFINED], mode="now")
    links = {link for number in devices for link in inputs(topology.members[number])} & counted
    # While a sender runs, a count is only of what happens to be passing.
    return {link: left for link, left in (await count(topology, links - _fed(topology))).on_the_way.items() if left}
