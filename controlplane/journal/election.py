"""From holding the lock to leading: catch up, hear the witnesses, and begin a term."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import structlog

from controlplane.journal.replay import Replay, last_entry, next_message
from controlplane.journal.seat import Seat
from controlplane.journal.succession import Candidate, Footing, Witnesses, objection_to
from controlplane.journal.writer import Journal
from controlplane.store.sqlite import Position, Store
from controlplane_agents.runtime.connection import Fatal, StepDown
from controlplane_agents.runtime.port import Port
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import Bus

_ANSWER_SECONDS = 3.0
_POLL_SECONDS = 0.1
_MESSAGES_A_TURN = 20


class Term(NamedTuple):
    journal: Journal
    has_gap: bool
    """It was forced, and history may be missing."""
    predecessor: str | None
    """The host of the last leader, unless that one handed over."""


async def _read_to_new_marker(bus: Bus, store: Store, offset: int) -> tuple[Footing, str, int]:
    """A stream does not tell its length, so append a marker and read until it comes by."""
    replay, term = Replay(store), os.urandom(8).hex()
    async with contextlib.aclosing(await bus.read(offset)) as messages:
        await bus.append(next(wire.encode([{"type": "journal.marker", "term": term}])))
        while replay.term != term:
            offset, body = await next_message(messages)
            replay.take(offset, body)
            if not offset % _MESSAGES_A_TURN:
                await asyncio.sleep(0)
    return replay.footing, term, offset


class Election:
    def __init__(self, port: Port, seat: Seat) -> None:
        self._port = port
        self._seat = seat
        self._heard = Witnesses()

    def hear(self, event: Any) -> None:
        if event["type"] == "journal.progress" and not event.get("leaving") and event["store"] != self._seat.identity:
            self._heard.stores[event["store"]] = event
        elif event["type"] == "node.hello":
            served = event.get("served")
            self._heard.nodes[event["node"]] = served and (served["cluster"], served["epoch"])

    async def run(self, now: float, explain: Callable[[str], None]) -> Term:
        """While this store may not lead and no other is there to try, it keeps the lock, to `explain` that to users."""
        seat, store, bus = self._seat, self._seat.store, self._port.bus
        stored = store.position()
        footing, term, offset = await _read_to_new_marker(bus, store, stored.offset if stored else 0)
        if stored and stored.offset and footing != "joined":
            # The stream may not be the one that the offset came from, so look at all of it.
            footing, term, offset = await _read_to_new_marker(bus, store, 0)
        last, roster = store.position(), store.roster()
        nodes = [node["name"] for node in store.nodes() if node["state"] == "up"]
        candidate = Candidate(seat.identity, last_entry(last), roster, footing, nodes, seat.has_stood_by)
        if footing == "foreign" and not seat.take_over:
            raise Fatal(
                "the broker's journal belongs to another cluster than this store; use that cluster's CPLANE_HOME, "
                "give this one a virtual host of its own, or replace that cluster with --take-over"
            )
        was_forced = await self._wait_for_consent(candidate, explain)
        has_gap = was_forced and footing != "joined" and last is not None
        base = last or Position(os.urandom(8).hex(), "", 0, 0, 0)
        # After a gap nobody knows which epochs have been used, but the clock is beyond them all.
        epoch = max(base.epoch + 1, int(now) if has_gap else 0)
        journal = Journal(bus, seat, Position(base.cluster, term, epoch, base.seq, offset), last and last.term)
        return Term(journal, has_gap, roster["members"][roster["leader"]] if roster and not roster["retired"] else None)

    async def _wait_for_consent(self, candidate: Candidate, explain: Callable[[str], None]) -> bool:
        """True if it goes on without."""
        seat, loop, told = self._seat, asyncio.get_running_loop(), None
        log = structlog.get_logger(component="manager")
        answers_due = loop.time() + (0 if seat.alone else _ANSWER_SECONDS)
        if (last := candidate.last) and candidate.footing == "none":
            self._port.send({"type": "node.resync", "cluster": last["cluster"], "epoch": 0}, routes.ALL_NODES_KEY)
        while objection := objection_to(candidate, self._heard):
            is_late = loop.time() >= answers_due
            if objection.lapses and is_late:
                break
            if not objection.lapses and (seat.alone or (seat.take_over and (is_late or candidate.footing != "none"))):
                log.warning("taking over by force", objection=objection.message)
                return True
            if not (objection.lapses or seat.take_over):
                if self._heard.stores and (is_late or candidate.footing != "none"):
                    raise StepDown(objection.message)
                self._port.send(seat.progress(candidate.last))  # A split broker may have given another the lock too.
                explain(f"the manager on {seat.host} cannot lead: {objection.message}")
                if told != objection:
                    told = objection
                    log.warning("cannot lead", cause=objection.message)
            await asyncio.sleep(_POLL_SECONDS)
        return False
