"""The leader's side. A batch of row changes goes into the stream, its own store, and each standby that is in step."""

import asyncio
import contextlib
import itertools

import structlog

from controlplane.journal.replay import events_in, next_message
from controlplane.journal.seat import Seat
from controlplane.store.rows import Change, Key, Roster
from controlplane.store.sqlite import EncodedChange, Position, encoded
from controlplane_schemas import wire
from controlplane_schemas.bus import Bus, BusError
from controlplane_schemas.events.journal import JournalEntry, Progress
from controlplane_schemas.limits import MIB

LAG_SECONDS = 2.0
_PIECE_BYTES = 4 * MIB
_NEARLY_IN_STEP = 16
"""Entries."""


def _key_text(key: Key) -> str:
    return wire.to_json(key) if isinstance(key[0], str) else str([*key])  # Numbers need no encoder.


class Journal:
    """It must share its connection with the leader's lock."""

    def __init__(self, bus: Bus, seat: Seat, position: Position, after: str | None) -> None:
        self.position = position
        """Of the last entry; until this term has written one, its marker stands in for the offset."""
        self._bus = bus
        self._seat = seat
        self._after = after
        self._next_offset = position.offset + 1
        self._loop = asyncio.get_running_loop()
        self._roster: Roster | None = None
        self._standbys: dict[str, tuple[Progress, float]] = {}
        """Those that follow this term closely, each with when it was last heard."""
        self._news = asyncio.Event()

    def hear(self, progress: Progress) -> None:
        last, store = progress["last"], progress["store"]
        if progress.get("leaving"):
            self._standbys.pop(store, None)
        elif last and last["term"] == self.position.term:
            least = self._acknowledged(store) or self.position.seq - _NEARLY_IN_STEP
            if last["seq"] >= least:
                self._standbys[store] = (progress, self._loop.time())
        self._news.set()

    def _acknowledged(self, store: str) -> int:
        last = self._standbys[store][0]["last"] if store in self._standbys else None
        return last["seq"] if last else 0

    def _members(self) -> dict[str, str]:
        others = {store: progress["host"] for store, (progress, _) in self._standbys.items()}
        return {**others, self._seat.identity: self._seat.host}

    async def record(self, changes: list[Change], retire: bool = False) -> None:
        """Return once the changes would outlive this manager. With none, only keep the roster true."""
        silent_since = self._loop.time() - LAG_SECONDS
        self._standbys = {store: known for store, known in self._standbys.items() if known[1] > silent_since}
        rows = encoded(changes)
        while True:
            roster: Roster = {"leader": self._seat.identity, "members": self._members(), "retired": retire}
            if not rows and roster == self._roster:
                return
            await self._write(rows, roster)
            if await self._all_have_committed(roster):
                return
            rows = []

    async def _write(self, rows: list[EncodedChange], roster: Roster) -> None:
        before, read_from = self._roster, self.position.offset
        if roster != before:
            rows = [*rows, *encoded([("counters", ("roster",), roster)])]
        position = await self._append(rows)
        # A standby that has taken over is one that no longer answers, so make sure of the term before going on without.
        if before is None or before["members"].keys() - roster["members"].keys():
            await self._confirm_term(read_from, position.seq)
        self._seat.store.apply(position, rows)
        self.position, self._after, self._roster = position, position.term, roster
        if before and before["members"] != roster["members"]:
            structlog.get_logger(component="manager").info("in step", hosts=sorted(roster["members"].values()))

    async def _append(self, rows: list[EncodedChange]) -> Position:
        items = (f'["{table}",{_key_text(key)},{row or "null"}]' for table, key, row in rows)
        data = f"[{','.join(items)}]".encode()
        position = self.position._replace(seq=self.position.seq + 1, offset=self._next_offset)
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            entry: JournalEntry = {
                "type": "journal.entry",
                "cluster": position.cluster,
                "term": position.term,
                "epoch": position.epoch,
                "seq": position.seq,
                "after": self._after,
                "piece": piece,
                "pieces": len(starts),
                "data": data[start : start + _PIECE_BYTES],
            }
            await self._bus.append(next(wire.encode([entry])))
        self._next_offset += len(starts)
        return position

    async def _confirm_term(self, offset: int, seq: int) -> None:
        """The lock alone does not fence: a broker that is split in two can give it out twice."""
        term = self.position.term
        async with contextlib.aclosing(await self._bus.read(offset)) as messages:
            for expected in itertools.count(offset):
                at, body = await next_message(messages)
                if at != expected:
                    raise BusError("the journal no longer shows whether another manager has taken over")
                for event in events_in(body):
                    if event["type"] == "journal.marker" and event["term"] != term:
                        raise BusError("another manager has taken over")
                    if event["term"] == term and event.get("seq") == seq:
                        return

    async def _all_have_committed(self, roster: Roster) -> bool:
        """Those that have not in time are no longer counted as in step."""
        members, seq = [store for store in roster["members"] if store != self._seat.identity], self.position.seq

        def lagging() -> list[str]:
            return [store for store in members if self._acknowledged(store) < seq]

        if lagging():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAG_SECONDS):
                    while self._standbys.keys() & lagging():
                        self._news.clear()
                        await self._news.wait()
        late = lagging()
        for store in late:
            self._standbys.pop(store, None)
        return not late
