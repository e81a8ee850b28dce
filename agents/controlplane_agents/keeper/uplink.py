"""A part's link to the command that called for its step, which takes the place of the spool."""

import asyncio
from collections.abc import Callable
from typing import Any

from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.keeper.feed import Feed
from controlplane_agents.keeper.output import Output
from controlplane_agents.keeper.readers import Readers
from controlplane_agents.steps.console import WINDOW_BYTES
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.frames import STDERR
from controlplane_schemas.limits import KIB, MIB

_COPIED_BYTES = 256 * KIB
_COPIED_BYTES_A_JOB = 64 * MIB
_UNREAD_BYTES = 8 * MIB
_PIPE_BYTES = MIB
"""The most that a pipe holds unread."""
_NOT_READING_SECONDS = 10.0
_NOT_READING = b"cplane: rank %d does not read its input, so it and any like it get no more; -i 0 feeds rank 0 alone\n"
_CUT = b"\ncplane: the rest of this step's output went only to the command that started it\n"


class Uplink:
    def __init__(
        self,
        hub: Hub,
        readers: Readers,
        spec: JobSpec,
        layout: Layout,
        open_spool: Callable[[], Output],
        signal: Callable[[int], None],
    ) -> None:
        caller = layout.caller
        assert caller
        self.end = 0
        self.output = Output(readers, self, True, lambda: None, WINDOW_BYTES)
        self.feeds = {rank: Feed(self._ask_for_input) for rank in layout.readers}
        self._has_asked = self._is_sated = False
        self._patience: asyncio.TimerHandle | None = None
        self.copy: Output | None = None
        """The allocation's spool, once it has been needed."""
        self._hub = hub
        self._caller = caller
        self._step = layout.step
        self._open_spool = open_spool
        self._signal = signal
        self._copying = caller["copied"]
        hub.called[layout.step] = self._take_letter
        parts, fed = len(layout.nodes), len(layout.nodes) if spec.get("broadcast") else 1
        self._send("call.begun", step=layout.step, size=layout.size, parts=parts, readers=fed)

    def _send(self, kind: str, **contents: object) -> None:
        self._hub.send(self._caller["node"], {"type": kind, "number": self._caller["number"], **contents})

    def _take_letter(self, letter: Any) -> None:
        match letter["type"]:
            case "call.credit":
                self.output.acknowledge(letter["offset"])
            case "call.input":
                self._take_input(letter["data"])
            case "call.resize" if 0 in self.feeds:
                self.feeds[0].resize(letter["window"])
            case "call.signal":
                self._signal(letter["signal"])

    def _take_input(self, data: bytes) -> None:
        for feed in self.feeds.values():
            feed.put(data, not data)
        self._has_asked = False
        self._ask_for_input()
        if self._patience is None and self._non_readers():
            self._patience = asyncio.get_running_loop().call_later(_NOT_READING_SECONDS, self._cut_non_readers)

    def _non_readers(self) -> list[int]:
        """Of an MPI program, usually only rank 0 reads, and the others must not hold it up for ever."""
        feeds = ((rank, feed) for rank, feed in self.feeds.items() if rank and not feed.is_over)
        return [rank for rank, feed in feeds if feed.backlog > _UNREAD_BYTES and feed.written <= _PIPE_BYTES]

    def _cut_non_readers(self) -> None:
        self._patience, ranks = None, self._non_readers()
        if ranks:
            self.write(self._step, ranks[0], STDERR, _NOT_READING % ranks[0])
        for rank in ranks:
            self.feeds[rank].close()

    def _ask_for_input(self) -> None:
        open_feeds = {rank: feed for rank, feed in self.feeds.items() if not feed.is_over}
        if not (open_feeds or self._is_sated):
            self._is_sated = True
            self._send("call.hungry", closed=True)
        elif open_feeds and not self._has_asked:
            self._has_asked = all(feed.backlog <= (_UNREAD_BYTES if rank else 0) for rank, feed in open_feeds.items())
            if self._has_asked:
                self._send("call.hungry", closed=False)

    def write(self, step: int, rank: int, stream: int, data: bytes) -> None:
        if self._copying:
            self._keep_copy(rank, stream, data)
        self.end += len(data)
        self._send("call.output", rank=rank, stream=stream, data=data)

    def _keep_copy(self, rank: int, stream: int, data: bytes) -> None:
        copy = self.copy = self.copy or self._open_spool()
        room = _COPIED_BYTES - self.end if copy.spool.end < _COPIED_BYTES_A_JOB else 0
        if room:
            copy.keep_copy(self._step, rank, stream, data[:room])
        if len(data) > room:
            self._copying = False
            copy.keep_copy(self._step, rank, STDERR, _CUT)

    def discard_before(self, offset: int) -> None:
        """The letters are gone already."""

    def close(self) -> None:
        del self._hub.called[self._step]
        if self._patience:
            self._patience.cancel()
        for feed in self.feeds.values():
            feed.close()

    def sign_off(self, went_well: bool, worst: int) -> None:
        self._send("call.done", went_well=went_well, worst=worst)
