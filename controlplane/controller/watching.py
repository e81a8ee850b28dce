"""Subscribes to a topology's nodes for as long as somebody is watching it."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from controlplane.controller.topology import Topologies, Topology
from controlplane.errors import Refused
from controlplane_schemas.states import ERROR, UNDEFINED
from controlplane_schemas.timing import HOLD_SECONDS

_INTERVAL_SECONDS = 1.0
_FORGET_SECONDS = 10.0
_CHANGES_KEPT = 500_000
_CHANGES_A_REPLY = 20_000
_COLUMNS = ("paths", "last", "current", "seq", "reasons")
Change = tuple[str, str, str, int, str]


class Watch:
    def __init__(self, topologies: Topologies, topology: Topology, on_end: Callable[[], None]) -> None:
        self.topology = topology
        self.ended = False
        self._topologies = topologies
        self._loop = asyncio.get_running_loop()
        self._stream = os.urandom(8).hex()
        self._changes: deque[Change] = deque(maxlen=_CHANGES_KEPT)
        self._count = 0
        self._latest: dict[int, Change] = {}
        self._news = asyncio.Event()
        self._asked_at = self._loop.time()
        self.task = asyncio.create_task(self._subscribe())
        self.task.add_done_callback(lambda _: on_end())

    async def _subscribe(self) -> None:
        """Each renewal brings every present state, which makes good whatever was lost."""
        with self._topologies.caller.listening(self._take) as send:
            while self._loop.time() - self._asked_at < _FORGET_SECONDS:
                topology = self.topology
                for node in () if self.ended else topology.by_node(topology.members):
                    send(topology.addressed({"type": "device.subscribe", "interval": 5 * _INTERVAL_SECONDS}, node))
                for number in (number for number, state in topology.states.items() if state == ERROR):
                    self._add(
                        number, self._latest.get(number, ("", "", UNDEFINED))[2], ERROR, -1, topology.reasons[number]
                    )
                await asyncio.sleep(_INTERVAL_SECONDS)
                with contextlib.suppress(Refused):
                    await self.refresh()
            for node in self.topology.by_node(self.topology.members):
                send(self.topology.addressed({"type": "device.unsubscribe"}, node))

    async def refresh(self) -> None:
        latest = await self._topologies.get(self.topology.record["name"])
        if latest.live and latest.record["job"] == self.topology.record["job"]:
            self.topology = latest
        else:
            self.ended = True
            self._news.set()

    def _take(self, reply: Any) -> None:
        if reply["type"] == "device.state_change":
            for row in zip(*(reply[name] for name in ("devices", "last", "current", "seq", "reasons")), strict=False):
                self._add(*row)

    def _add(self, number: int, last: str, current: str, seq: int, reason: str) -> None:
        known = self._latest.get(number)
        if number in self.topology.members and (known is None or known[2:4] != (current, seq)):
            self._latest[number] = change = (self.topology.members[number]["path"], last, current, seq, reason[:600])
            self._changes.append(change)
            self._count += 1
            self._news.set()

    async def changes(self, request: Any) -> dict[str, Any]:
        self._asked_at = self._loop.time()
        behind = self._count - request.get("after", 0)
        if request.get("stream") != self._stream or not 0 <= behind <= len(self._changes):
            rows, after = [row for number, row in self._latest.items() if number in self.topology.members], self._count
        else:
            if not (behind or self.ended):
                self._news.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), HOLD_SECONDS)
            behind = min(self._count - request.get("after", 0), len(self._changes))
            rows = list(self._changes)[len(self._changes) - behind :][:_CHANGES_A_REPLY]
            after = self._count - behind + len(rows)
        columns = {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
        position = {"stream": self._stream, "after": after, "ended": self.ended and after == self._count}
        return {"type": "reply.changes", "to": request["id"], **columns, **position}
