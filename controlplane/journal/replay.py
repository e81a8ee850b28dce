"""Applies the stream's entries that continue a store's history."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from controlplane.journal.succession import Footing
from controlplane.store.rows import KEYS
from controlplane.store.sqlite import Position, Store, encoded
from controlplane_agents.runtime.connection import Fatal
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import BusError
from controlplane_schemas.events.journal import JournalEntry, LastEntry
from controlplane_schemas.validation import validated

_READ_SECONDS = 15.0


async def next_message(messages: AsyncIterator[tuple[int, bytes]]) -> tuple[int, bytes]:
    """For a reader that knows of one more."""
    try:
        async with asyncio.timeout(_READ_SECONDS):
            return await anext(messages)
    except TimeoutError:
        raise BusError("the broker does not deliver the journal") from None


def last_entry(position: Position | None) -> LastEntry | None:
    return position and {
        "cluster": position.cluster,
        "term": position.term,
        "epoch": position.epoch,
        "seq": position.seq,
    }


def events_in(body: bytes) -> list[Any]:
    try:
        return [validated(event, routes.JOURNAL) for event in wire.decode(body)["events"]]
    except wire.InvalidEvent as fault:
        if fault.code == "version":
            raise Fatal(f"cannot read the journal: {fault}") from None
        return []  # If it stood for an entry, the next one shows the gap.


class Replay:
    def __init__(self, store: Store) -> None:
        self.position = store.position()
        self.footing: Footing = "none"
        self.term: str | None = None
        """That of the latest marker, once it is known."""
        self._has_seen_marker = False
        self._highest_epoch = 0
        self._store = store
        self._pieces: list[bytes] = []
        self._first_offset = 0

    def take(self, offset: int, body: bytes) -> None:
        for event in events_in(body):
            if event["type"] == "journal.marker":
                self.term, self._has_seen_marker = event["term"], True
                continue
            self._highest_epoch = max(self._highest_epoch, event["epoch"])
            if not self._has_seen_marker and event["epoch"] < self._highest_epoch:
                continue  # The marker that made it void has expired.
            if self.term in (None, event["term"]):  # Else it is from a leader that had already been replaced.
                self._take_piece(offset, event)
            elif not self._has_seen_marker and self.position and event["epoch"] > self.position.epoch:
                self.footing, self.term = "apart", None  # So the store's own last entry was void.

    def _take_piece(self, offset: int, entry: JournalEntry) -> None:
        if entry["piece"] == 0:
            self._pieces, self._first_offset = [], offset
        if entry["piece"] == len(self._pieces):
            self._pieces.append(entry["data"])
        if entry["piece"] + 1 < entry["pieces"]:
            return
        last, pieces, self._pieces = self.position, self._pieces, []
        follows = (entry["seq"] - 1, entry["after"]) == ((last.seq, last.term) if last else (0, None))
        if last and entry["cluster"] != last.cluster:
            self.footing = "foreign"
        elif follows and self.term is None:
            pass  # A marker that has expired may have made it void.
        elif follows and len(pieces) == entry["pieces"]:
            self._apply(entry, b"".join(pieces))
            self.footing = "joined"
        elif self._store.has_entry(entry["term"], entry["epoch"], entry["seq"]):
            self.footing, self.term = "joined", entry["term"]
        else:
            self.footing = "apart"

    def _apply(self, entry: JournalEntry, data: bytes) -> None:
        changes = [(table, tuple(key), row) for table, key, row in json.loads(data)]
        if unknown := {table for table, _, _ in changes} - KEYS.keys():
            raise Fatal(f"the journal has rows of an unknown kind ({min(unknown)}); upgrade cplane")
        position = Position(entry["cluster"], entry["term"], entry["epoch"], entry["seq"], self._first_offset)
        self._store.apply(position, encoded(changes))
        self.position = position
