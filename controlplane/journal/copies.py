"""Copies of the leader's store, sent in chunks to a standby or to `cplane backup`."""

import asyncio
import contextlib
import os
import sqlite3
from typing import BinaryIO

from controlplane.journal.seat import Seat
from controlplane_agents.runtime.concurrency import in_thread
from controlplane_schemas.events.journal import ReadStore
from controlplane_schemas.limits import MAX_CHUNK_BYTES
from controlplane_schemas.wire import Event, error_reply

_COPIES_AT_ONCE = 4
_IDLE_SECONDS = 60.0
_HOLD_SECONDS = 0.5


class Copies:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._loop = asyncio.get_running_loop()
        self._copies: dict[str, asyncio.Task[BinaryIO]] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    async def read(self, request: ReadStore) -> Event:
        name, to = request["copy"], request["id"]
        if name not in self._copies:
            if request["offset"]:
                return error_reply(to, "copy_gone", "the leader has changed, or the copy was left too long; try again")
            if len(self._copies) >= _COPIES_AT_ONCE:
                return error_reply(to, "busy", f"{_COPIES_AT_ONCE} copies of the store are being read; try again")
            self._copies[name] = asyncio.create_task(in_thread(self._make, name))
        making = self._copies[name]
        self._drop_after(name, _IDLE_SECONDS)
        if not (await asyncio.wait([making], timeout=_HOLD_SECONDS))[0] or name not in self._copies:
            return error_reply(to, "working", "the copy is being made")
        try:
            descriptor = making.result().fileno()
            size, data = os.fstat(descriptor).st_size, os.pread(descriptor, MAX_CHUNK_BYTES, request["offset"])
        except (OSError, sqlite3.Error) as error:
            self._drop(name)
            return error_reply(to, "copy_failed", f"the manager cannot copy its store in {self._seat.folder}: {error}")
        if request["offset"] + len(data) >= size:
            self._drop_after(name, _HOLD_SECONDS)
        return {"type": "reply.store", "to": to, "size": size, "data": data}

    def _make(self, name: str) -> BinaryIO:
        path = os.path.join(self._seat.folder, f"outgoing-{name}.db")
        try:
            self._seat.store.copy_to(path)
            return open(path, "rb")
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _drop_after(self, name: str, seconds: float) -> None:
        if name in self._expiries:
            self._expiries[name].cancel()
        self._expiries[name] = self._loop.call_later(seconds, self._drop, name)

    def _drop(self, name: str) -> None:
        self._expiries.pop(name).cancel()
        self._copies.pop(name).add_done_callback(
            lambda made: made.cancelled() or made.exception() or made.result().close()
        )

    def close(self) -> None:
        for name in list(self._copies):
            self._drop(name)
