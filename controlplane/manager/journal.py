"""The journal: each batch of row changes is confirmed into a stream, then committed to the store."""

import contextlib
import json
import os

from controlplane.store.rows import KEYS, Change
from controlplane.store.sqlite import EncodedChange, Position, Store
from controlplane_agents.runtime.connection import Fatal
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import Bus
from controlplane_schemas.events.journal import JournalEntry
from controlplane_schemas.limits import MIB
from controlplane_schemas.validation import validated

_PIECE_BYTES = 4 * MIB


def _encoded(changes: list[Change]) -> list[EncodedChange]:
    return [(table, key, None if row is None else wire.to_json(row)) for table, key, row in changes]


class Journal:
    """The leader's hold on the journal. It must share its connection with the leader's lock."""

    def __init__(self, bus: Bus, store: Store, position: Position) -> None:
        self.position = position
        """Of the last entry; until this term has written one, its marker stands in for the offset."""
        self._bus = bus
        self._store = store
        self._next_offset = position.offset + 1

    @classmethod
    async def take_over(cls, bus: Bus, store: Store) -> "Journal":
        """Bring the store up to the end of the stream, and begin a new epoch."""
        stored = store.position()
        replay = _Replay(store)
        term, offset = await replay.up_to_new_marker(bus, stored.offset if stored else 0)
        if stored and stored.offset and not replay.in_step:
            # The stream is not the one that the offset came from, so look at all of it.
            replay = _Replay(store)
            term, offset = await replay.up_to_new_marker(bus, 0)
        if replay.mismatch:
            raise Fatal(replay.mismatch)
        last = store.position() or Position(os.urandom(8).hex(), "", 0, 0, 0)
        return cls(bus, store, Position(last.cluster, term, last.epoch + 1, last.seq, offset))

    async def record(self, changes: list[Change]) -> None:
        encoded = _encoded(changes)
        items = (f'["{table}",{wire.to_json(key)},{row or "null"}]' for table, key, row in encoded)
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
                "after": None,
                "piece": piece,
                "pieces": len(starts),
                "data": data[start : start + _PIECE_BYTES],
            }
            await self._bus.append(next(wire.encode([entry])))
        self._store.apply(position, encoded)
        self.position = position
        self._next_offset += len(starts)


class _Replay:
    """Applies the entries that continue the store's history, and notices any that contradict it."""

    def __init__(self, store: Store) -> None:
        self.in_step = False
        """An entry was seen that is the store's last, or follows from it."""
        self.mismatch: str | None = None
        self._store = store
        self._last = store.position()
        self._term: str | None = None
        self._pieces: list[bytes] = []
        self._first_offset = 0

    async def up_to_new_marker(self, bus: Bus, offset: int) -> tuple[str, int]:
        """A stream does not tell its length, so append a marker and read until it comes by."""
        term = os.urandom(8).hex()
        async with contextlib.aclosing(await bus.read(offset)) as messages:
            await bus.append(next(wire.encode([{"type": "journal.marker", "term": term}])))
            async for at, body in messages:
                try:
                    events = [validated(event, routes.JOURNAL) for event in wire.decode(body)["events"]]
                except wire.InvalidEvent as fault:
                    if fault.code == "version":
                        raise Fatal(f"cannot read the journal: {fault}") from None
                    continue  # If it stood for an entry, the next one shows the gap.
                for event in events:
                    if event["type"] == "journal.entry":
                        self._take(at, event)  # type: ignore[arg-type]
                    elif event["term"] == term:
                        return term, at
                    else:
                        self._term = event["term"]
        raise AssertionError("the stream ends only with an error")

    def _take(self, offset: int, entry: JournalEntry) -> None:
        last = self._last
        if self._term not in (None, entry["term"]):
            return  # From a leader that had already been replaced.
        expected = last.seq + 1 if last else 1
        if last and entry["cluster"] != last.cluster:
            self.mismatch = (
                f"the broker's journal belongs to cluster {entry['cluster']}, but this store to {last.cluster}; "
                "use that cluster's CPLANE_HOME, or give this one a virtual host of its own"
            )
        elif last and entry["seq"] < expected:
            if entry["seq"] == last.seq:
                self.in_step = entry["term"] == last.term
                self.mismatch = None if self.in_step else _diverged(last.seq)
            elif entry["piece"] + 1 == entry["pieces"] and entry["term"] != self._store.term(entry["epoch"]):
                # A fork that is shorter than this store's history has acknowledged work too.
                self.mismatch = _diverged(entry["seq"])
        elif entry["seq"] > expected or (last and entry["epoch"] < last.epoch):
            self.mismatch = (
                f"the journal has reached entry {entry['seq']}, but no longer holds entry {expected}, which this "
                "store needs next; stop the last leader and copy its manager folder here"
            )
        elif not self.mismatch:
            self.in_step = True
            self._add_piece(offset, entry)

    def _add_piece(self, offset: int, entry: JournalEntry) -> None:
        if entry["piece"] == 0:
            self._pieces, self._first_offset = [], offset
        if entry["piece"] == len(self._pieces):
            self._pieces.append(entry["data"])
        if len(self._pieces) == entry["pieces"]:
            changes = [(table, tuple(key), row) for table, key, row in json.loads(b"".join(self._pieces))]
            if unknown := {table for table, _, _ in changes} - KEYS.keys():
                raise Fatal(f"the journal has rows of an unknown kind ({min(unknown)}); upgrade cplane")
            self._last = Position(entry["cluster"], entry["term"], entry["epoch"], entry["seq"], self._first_offset)
            self._store.apply(self._last, _encoded(changes))
            self._pieces = []


def _diverged(seq: int) -> str:
    return (
        f"this store and the broker's journal disagree about entry {seq}; "
        "stop the last leader and copy its manager folder here"
    )
