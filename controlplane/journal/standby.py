"""A standby: it follows the stream into its own store, and loads a copy of the leader's when it cannot."""

import asyncio
import contextlib
import os
from typing import Any, NoReturn

import structlog

from controlplane.bus.caller import Caller, Silence
from controlplane.errors import Refused
from controlplane.journal.replay import Replay, last_entry
from controlplane.journal.seat import Seat
from controlplane.journal.succession import rank
from controlplane.store.download import Download
from controlplane.store.sqlite import Store
from controlplane_agents.runtime import heap
from controlplane_agents.runtime.concurrency import first_of, in_thread
from controlplane_agents.runtime.connection import Fatal
from controlplane_agents.runtime.port import Port
from controlplane_schemas import routes, wire
from controlplane_schemas.events.journal import LastEntry

_REPORT_SECONDS = 0.5
_STUCK_SECONDS = 1.5
_CHUNK_SECONDS = 30.0
_NOT_IN_STEP = "not in step, so it cannot take over yet"


class Standby:
    def __init__(self, port: Port, caller: Caller, seat: Seat) -> None:
        self._port = port
        self._caller = caller
        self._seat = seat
        seat.has_stood_by = True
        self._log = structlog.get_logger(component="manager")
        self._last = last_entry(seat.store.position())
        self._leader: LastEntry | None = None
        self.trouble: str | None = _NOT_IN_STEP

    @property
    def lag(self) -> int | None:
        """How many entries it lacks of those that the leader last said it had."""
        return max(0, self._leader["seq"] - (self._last["seq"] if self._last else 0)) if self._leader else None

    def _review(self) -> None:
        roster, last, leader = self._seat.store.roster(), self._last, self._leader
        trouble = None
        if last and leader and last["epoch"] > leader["epoch"]:
            trouble = "its store is of a later epoch than the leader's; stop the leader to use it, or else remove it"
        elif not (
            roster and last and leader and self._seat.identity in roster["members"] and leader["term"] == last["term"]
        ):
            trouble = _NOT_IN_STEP
        if trouble != self.trouble:
            self._log.info(trouble or "standing by, in step with the leader")
        self.trouble = trouble
        self._seat.take_over &= trouble is not None

    def report(self, **more: bool) -> None:
        """With no reply, and at once: the leader's users are waiting for it."""
        event = {**self._seat.progress(self._last), **more}
        self._port.bus.publish(routes.COMMANDS, [routes.MANAGER_KEY], next(wire.encode([event])))

    async def run(self) -> NoReturn:
        while True:
            # An empty store is filled sooner by a copy than by the whole stream.
            await first_of(self._until_stuck(), *([self._follow()] if self._last else ()))
            try:
                await self._load_copy()
            except (Silence, Refused) as error:
                self._log.warning("the leader's store could not be copied", cause=str(error) or "it does not answer")
                await asyncio.sleep(_REPORT_SECONDS)

    async def _follow(self) -> None:
        replay = Replay(self._seat.store)
        assert replay.position
        async with contextlib.aclosing(await self._port.bus.read(replay.position.offset)) as messages:
            async for offset, body in messages:
                replay.take(offset, body)
                self._last = last_entry(replay.position)
                self.report()
                if self.trouble and self._leader:
                    self._review()
                await asyncio.sleep(0)

    async def _until_stuck(self) -> None:
        """Only the leader can tell: a stream says nothing of what it has lost, or is slow to deliver."""
        loop = asyncio.get_running_loop()
        replies: asyncio.Queue[Any] = asyncio.Queue()
        seen, since = self._last, loop.time()
        with self._caller.listening(replies.put_nowait) as send:
            while True:
                send(self._seat.progress(self._last))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REPORT_SECONDS):
                        while True:
                            is_behind = self._is_behind(await replies.get())
                            if not is_behind or seen != self._last:
                                seen, since = self._last, loop.time()
                            if is_behind and (self._last is None or loop.time() - since > _STUCK_SECONDS):
                                return

    def _is_behind(self, reply: Any) -> bool:
        if reply.get("code") == "forbidden":
            raise Fatal(reply["message"])
        self._leader, last = reply.get("last"), self._last
        if self._leader is None or last is None:
            return self._leader is not None
        self._review()
        if self._leader["cluster"] != last["cluster"]:
            raise Fatal(
                f"this broker's leader serves cluster {self._leader['cluster']}, but this store is of "
                f"{last['cluster']}; use another CPLANE_HOME, or give this cluster a virtual host of its own"
            )
        if self._leader["term"] == last["term"]:
            return rank(self._leader) > rank(last)
        return rank(self._leader)[0] >= last["epoch"]

    async def _load_copy(self) -> None:
        self._log.info("copying the leader's store")
        with Download(os.path.join(self._seat.folder, "incoming.db")) as download:
            while request := download.request():
                download.take(await self._caller.call(request, _CHUNK_SECONDS, hold=1))
            try:
                await in_thread(self._install, download.path)
            finally:
                self._last = last_entry(self._seat.store.position())
        self.report()
        heap.release_memory()

    def _install(self, path: str) -> None:
        store, own = self._seat.store, self._last
        with contextlib.closing(Store(path, check_all=True)) as copy:
            theirs = last_entry(copy.position())
            if own and not copy.has_entry(own["term"], own["epoch"], own["seq"]):
                if theirs is None or theirs["cluster"] != own["cluster"] or rank(theirs)[0] < own["epoch"]:
                    return  # From another leader than the one that was asked.
                if theirs["term"] == own["term"]:
                    return
                kept = os.path.join(self._seat.folder, f"replaced-{own['epoch']}-{own['seq']}.db")
                store.copy_to(kept)
                self._log.warning("this store had entries that the leader's has not; they are kept", file=kept)
            store.replace_with(copy)
