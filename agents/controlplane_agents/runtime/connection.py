"""Keeps a component on the bus through outages."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import structlog

from controlplane_agents.runtime.presence import Presence
from controlplane_schemas.bus import AccessRefused, Bus, BusError, Connect, NotDeclared, QueueTaken

FIRST_CONNECT_SECONDS = 30.0
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_STANDBY_POLL_SECONDS = 0.2


class Fatal(Exception):
    """The component cannot go on. The message gives the cause and the remedy."""


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """The outcome of whichever finishes first, once the others have been cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def until_lost(bus: Bus) -> None:
    raise await bus.wait_closed()


async def stay_connected(
    component: str, connect: Connect, serve: Callable[[Bus], Awaitable[None]], stopping: asyncio.Event
) -> None:
    """Run `serve` on one connection after another, until it returns or `stopping` is set.

    A broker that has never answered is more likely misnamed than restarting, so that is only tried for a while.
    """
    log = structlog.get_logger(component=component)
    give_up: float | None = time.monotonic() + FIRST_CONNECT_SECONDS
    pause, last_cause = _SHORTEST_PAUSE, ""
    while not stopping.is_set():
        began = time.monotonic()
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
            if give_up is not None and (isinstance(error, AccessRefused) or time.monotonic() > give_up):
                raise Fatal(str(error)) from None
            if time.monotonic() - began > 5 * _LONGEST_PAUSE:
                pause, last_cause = _SHORTEST_PAUSE, ""
            if str(error) != last_cause:
                last_cause = str(error)
                (log.info if isinstance(error, NotDeclared) else log.warning)("retrying", cause=last_cause)
        await first_of(asyncio.sleep(random.uniform(pause / 2, pause)), stopping.wait())
        pause = min(2 * pause, _LONGEST_PAUSE)


async def lead_or_stand_by(
    presence: Presence, connect: Connect, serve: Callable[[Bus], Awaitable[None]], stopping: asyncio.Event
) -> None:
    """The same for a component of which one leads: `serve` raises QueueTaken while another does."""
    component, standing_by = presence.kind, False

    async def attempt(bus: Bus) -> None:
        nonlocal standing_by
        was_standing_by, standing_by = standing_by, False
        if was_standing_by and presence.is_due:
            presence.beat(bus, "standby")
        try:
            await serve(bus)
        except QueueTaken:
            standing_by = True
            if not was_standing_by:
                structlog.get_logger(component=component).info(f"standing by: another {component} leads")

    while not stopping.is_set():
        await stay_connected(component, connect, attempt, stopping)
        await first_of(asyncio.sleep(_STANDBY_POLL_SECONDS), stopping.wait())
    with contextlib.suppress(BusError):
        if standing_by:
            bus = await connect()
            presence.beat(bus, "standby", leaving=True)
            await bus.close()


async def _connected(connect: Connect) -> Bus:
    return await connect()
