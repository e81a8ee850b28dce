"""Keeps a component on the bus through outages."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Awaitable, Callable

import structlog

from controlplane_agents.runtime import heap
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.presence import Presence
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import AccessRefused, Bus, BusError, Connect, Message, NotDeclared

FIRST_CONNECT_SECONDS = 30.0
NOT_CONNECTED = "it has no connection to the broker"
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_STANDBY_POLL_SECONDS = 0.1
_POLLS_A_CLAIM = 100


class Fatal(Exception):
    """The component cannot go on. The message gives the cause and the remedy."""


class StepDown(BusError):
    """Give the lock up, and leave the others time to take it."""


async def until_lost(bus: Bus) -> None:
    raise await bus.wait_closed()


async def stay_connected(
    component: str, connect: Connect, serve: Callable[[Bus], Awaitable[None]], stopping: asyncio.Event
) -> None:
    """Run `serve` on one connection after another, until it returns or `stopping` is set.

    A broker that has never answered is more likely misnamed than restarting, so that is only tried for a while.
    """
    log = structlog.get_logger(component=component)
    clock = asyncio.get_running_loop().time
    give_up: float | None = clock() + FIRST_CONNECT_SECONDS
    pause, last_cause = _SHORTEST_PAUSE, ""
    while not stopping.is_set():
        began, bus = clock(), None
        try:
            bus = await first_of(_connected(connect), stopping.wait())
            if bus is True:
                return
            try:
                give_up = None
                await serve(bus)
                return
            finally:
                await bus.close()
        except BusError as error:
            if give_up is not None and (isinstance(error, AccessRefused) or clock() > give_up):
                raise Fatal(str(error)) from None
            if clock() - began > 5 * _LONGEST_PAUSE:
                pause, last_cause = _SHORTEST_PAUSE, ""
            if isinstance(error, StepDown):
                pause = _LONGEST_PAUSE
            if str(error) != last_cause:
                last_cause = str(error)
                (log.info if isinstance(error, NotDeclared) else log.warning)("retrying", cause=last_cause)
        await first_of(asyncio.sleep(random.uniform(pause / 2, pause)), stopping.wait())
        pause = min(2 * pause, _LONGEST_PAUSE)
        if bus:
            del bus
            heap.release_memory()


async def stand_by(
    bus: Bus, queue: str, key: str, presence: Presence, stopping: asyncio.Event, reply_to: str | None = None
) -> bool:
    """True once this connection holds the leader's `queue`, and False if `stopping` is set first."""
    structlog.get_logger(component=presence.kind).info(f"another {presence.kind} leads")
    beating = presence.keep_beating(bus, "standby", reply_to, stopping)
    await first_of(_claim_when_free(bus, queue, key), beating, until_lost(bus), stopping.wait())
    return not stopping.is_set()


async def _claim_when_free(bus: Bus, queue: str, key: str) -> None:
    """The broker logs each claim that fails, so wait until a probe finds no queue. It may also reach an onlooker's."""
    returned, pass_on = asyncio.Event(), bus.on_returned

    def on_returned(message: Message) -> None:
        returned.set()
        pass_on(message)

    bus.on_returned = on_returned
    for polls in itertools.count(1):
        returned.clear()
        bus.publish(routes.COMMANDS, [key], wire.PROBE, "probe")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STANDBY_POLL_SECONDS):
                await returned.wait()
        if (returned.is_set() or not polls % _POLLS_A_CLAIM) and await bus.claim(queue):
            return
        if returned.is_set():
            await asyncio.sleep(_STANDBY_POLL_SECONDS)


async def _connected(connect: Connect) -> Bus:
    return await connect()
