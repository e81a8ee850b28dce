"""Reads a job's output from its nodes, while asking the manager where it is and when it ends."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

from controlplane.client.results import Job, Output, build
from controlplane.client.session import FOREVER, Call, Session
from controlplane.errors import ControlPlaneError, Refused, Unreachable
from controlplane_schemas.frames import STDOUT, split_frames
from controlplane_schemas.limits import MAX_CHUNK_BYTES

_READS_AT_ONCE = 32
_FEW_READERS = 4
"""More than these keep the line busy without reading ahead."""
_LOST_NODE_SECONDS = 1.0
_LAST_READ_SECONDS = 0.25
_PATIENCE_AFTER_END = 10
"""Times the usual patience: a node that holds the rest of the output may be restarting."""
_REMOVED = (
    "the node is no longer in the cluster, and its output can be read once it is back; "
    "in an embedded cluster, `cplane local start` with the earlier --nodes brings it back"
)


class _Reader:
    """Of one allocation's spool on one node."""

    def __init__(self, allocation: int, element: int | None, node: str) -> None:
        self.allocation = allocation
        self.element = element
        self.node = node
        self.offset = 0
        self.ended = False
        self.end: int | None = None
        self.call: Call | None = None
        self.ahead: Call | None = None
        """For the chunk after the one in `call`, which can then be on its way at the same time."""
        self.written = 0
        """How far the spool is known to reach."""
        self.partial_frame = b""
        self.resting = False
        """The node has refused. Ask again only once the allocation has ended."""


class Follower:
    """Call `advance` after each pump of the session, until `done`."""

    def __init__(self, session: Session, job: int, index: int | None, follow: bool, attached: bool = False) -> None:
        self.job: Job | None = None
        self.files: list[str] = []
        self.first_rank: tuple[int, str] | None = None
        """The allocation and node of rank 0, once it is running."""
        self.gaps: list[ControlPlaneError] = []
        """Why some output could not be read."""
        self._session = session
        self._target = {"job": job, "index": index}
        self.follows = follow
        self._attached = attached
        self._open: set[int] = set()
        self._live: dict[tuple[int, str], _Reader] = {}
        self._backlog: dict[tuple[int, str], _Reader] = {}
        """Spools that are read to their end, in order."""
        self._unread: dict[int | None, list[_Reader]] = {}
        """Both kinds, by element, oldest attempt first."""
        self._silent_nodes: set[str] = set()
        self._removed_nodes: set[str] = set()
        self._locating: Call | None = session.start(
            {"type": "output.locate", **self._target}, FOREVER if attached else None, outlasts_alarm=follow
        )

    @property
    def done(self) -> bool:
        return not (self._locating or self._live or self._backlog)

    def read(self) -> Iterator[Output]:
        """All of it, for a caller that has nothing else to watch."""
        with contextlib.closing(self):
            while not self.done:
                self._session.pump()
                yield from self.advance()
        if self.gaps:
            raise self.gaps[0]

    def advance(self, has_room: bool = True) -> list[Output]:
        if self._locating and self._locating.done:
            self._take_location(self._locating.result())
        output: list[Output] = []
        unfinished = None
        # One that finishes may let the next attempt's begin, and no reply would come to prompt that.
        while unfinished != (unfinished := len(self._live) + len(self._backlog)):
            for key, reader in list(self._live.items()):
                if self._read_in_turn(reader, output, has_room):
                    del self._live[key]
            if self.follows or not self._locating:
                self._advance_backlog(output, has_room)
        return output

    def _advance_backlog(self, output: list[Output], has_room: bool) -> None:
        while self._backlog:
            key, reader = next(iter(self._backlog.items()))
            if not self._read_in_turn(reader, output, has_room):
                break
            del self._backlog[key]
        for reader in itertools.islice(self._backlog.values(), 1, _READS_AT_ONCE):
            if has_room and reader.call is None and reader.node not in self._silent_nodes:
                reader.call = self._ask(reader, reader.offset, MAX_CHUNK_BYTES)

    def _take_location(self, located: dict[str, Any]) -> None:
        self.job, self.files = build(Job, located["job"]), located["files"]
        self._open = {spool["allocation"] for spool in located["spools"] if spool["state"] != "ended"}
        self._removed_nodes.update(located.get("removed", ()))
        for spool in located["spools"]:
            if spool["state"] != "queued":
                self._take_spool(spool)
        for key, reader in list(self._live.items()):
            if not reader.ended and reader.allocation not in self._open:  # It was given back, and never ran.
                self._retire(self._live.pop(key))
        self._locating = None
        request = {"type": "output.locate", **self._target, "after": located["after"]}
        if self.follows and (located["more"] or self.job.ended is None):
            seen = {} if located["more"] else {"seen": located["revision"]}
            self._locating = self._session.start({**request, **seen, "open": sorted(self._open)}, FOREVER)
        elif located["more"]:
            self._locating = self._session.start(request)
        elif not self.follows:
            self._backlog = dict(sorted(self._backlog.items(), key=lambda item: item[1].element or 0))

    def _take_spool(self, spool: dict[str, Any]) -> None:
        allocation, ended = spool["allocation"], spool["state"] == "ended"
        for node, end in spool["ends"].items():
            self.first_rank = self.first_rank or (allocation, node)
            key = (allocation, node)
            reader = self._live.get(key)
            if reader is None and end == 0:
                continue
            if reader is None:
                reader = _Reader(allocation, spool["index"], node)
                (self._live if self.follows and not ended else self._backlog)[key] = reader
                self._unread.setdefault(reader.element, []).append(reader)
            reader.ended, reader.end = ended, end
            if ended:
                self._drop_ahead(reader)  # It would wait for ever.
            if ended and reader.call and not reader.call.done:
                if end is None:
                    self._hang_up(reader)
                else:
                    # The rest of the output exists, so a read that is not answered soon was lost with its agent.
                    reader.call.send_at = min(reader.call.send_at, time.monotonic() + _LAST_READ_SECONDS)
                    reader.call.give_up = time.monotonic() + self._patience(reader)

    def _patience(self, reader: _Reader) -> float:
        if reader.ended and reader.end is None:
            return _LOST_NODE_SECONDS
        if not self.follows:
            return self._session.patience
        return _PATIENCE_AFTER_END * self._session.patience if reader.ended else FOREVER

    def _read_in_turn(self, reader: _Reader, output: list[Output], has_room: bool) -> bool:
        """An attempt's output comes after all of the one before."""
        first = self._unread[reader.element][0]
        if finished := first.allocation == reader.allocation and self._step(reader, output, has_room):
            self._retire(reader)
        return finished

    def _retire(self, reader: _Reader) -> None:
        self._hang_up(reader)
        self._unread[reader.element].remove(reader)
        if not self._unread[reader.element]:
            del self._unread[reader.element]

    def _step(self, reader: _Reader, output: list[Output], has_room: bool) -> bool:
        """Take the reader's reply if it has one, and ask for more. True once it has nothing more to give."""
        waits = self.follows and not reader.ended
        while (call := reader.call) and call.done:
            reader.call = None
            if call.error is None:
                got_some = self._take_chunk(reader, call.result(), output)
                if not got_some and call.request["limit"] and not call.request["hold"]:
                    return self._end_early(reader)
                if reader.ahead and reader.ahead.request["offset"] == reader.offset:
                    reader.call, reader.ahead = reader.ahead, None
                self._drop_ahead(reader)  # A chunk falls short at the end of a segment.
            elif waits and isinstance(call.error, Refused) and call.error.code == "unserved":
                reader.resting = True
                self._drop_ahead(reader)
            else:
                self._note_gap(reader, call.error)
                return True
        if (reader.end is not None and reader.offset >= reader.end) or reader.node in self._silent_nodes:
            return True
        if reader.node in self._removed_nodes:
            self._note_gap(reader, Unreachable(_REMOVED))
            return True
        if reader.call and has_room and not reader.call.request["limit"]:
            self._hang_up(reader)
        # An empty read tells the node that the attached client is slow, but still there.
        if reader.call is None and not (waits and reader.resting) and (has_room or (self._attached and waits)):
            reader.call = self._ask(reader, reader.offset, MAX_CHUNK_BYTES if has_room else 0)
        has_more = (reader.end or reader.written) > reader.offset + MAX_CHUNK_BYTES
        if has_more and has_room and reader.call and not reader.ahead and len(self._live) <= _FEW_READERS:
            reader.ahead = self._ask(reader, reader.offset + MAX_CHUNK_BYTES, MAX_CHUNK_BYTES)
        return False

    def _ask(self, reader: _Reader, offset: int, limit: int) -> Call:
        assert self.job
        limit = limit if reader.end is None else min(limit, reader.end - offset)
        request = {"type": "output.read", "node": reader.node, "owner": self.job.owner, "allocation": reader.allocation}
        how = {"hold": self.follows and not reader.ended, "paces": self._attached}
        return self._session.start(
            {**request, **how, "offset": offset, "limit": limit}, self._patience(reader), self.follows
        )

    def _hang_up(self, reader: _Reader) -> None:
        if reader.call:
            self._session.drop(reader.call)
            reader.call = None
        self._drop_ahead(reader)

    def _drop_ahead(self, reader: _Reader) -> None:
        if reader.ahead:
            self._session.drop(reader.ahead)
            reader.ahead = None

    def _take_chunk(self, reader: _Reader, chunk: dict[str, Any], output: list[Output]) -> bool:
        if chunk["skipped"]:
            reader.partial_frame = b""
            self._session.notify(f"some output on {reader.node} went to `cplane run`, and was not kept")
        frames, reader.partial_frame = split_frames(reader.partial_frame + chunk["data"])
        reader.offset, reader.written = chunk["next"], chunk.get("end", reader.written)
        if not self.follows and reader.end is None:
            reader.end = chunk.get("end")
        output += (
            Output(reader.element, step, rank, "stdout" if stream == STDOUT else "stderr", data)
            for step, rank, stream, data in frames
        )
        return bool(chunk["data"])

    def _end_early(self, reader: _Reader) -> bool:
        if reader.end is not None and reader.offset < reader.end:
            self._note_gap(reader, Refused("output_gone", "its spool has been removed or cut short"))
        return True

    def _note_gap(self, reader: _Reader, error: ControlPlaneError) -> None:
        if isinstance(error, Refused) and error.code == "stopped":
            raise error
        if not isinstance(error, Refused):
            if reader.node in self._silent_nodes:
                return
            self._silent_nodes.add(reader.node)
        error.args = (f"the output on node {reader.node} is incomplete: {error}",)
        if reader.ended and reader.end is None:
            self._session.notify(str(error))  # The job's own end already says that the node was lost.
        elif len(self.gaps) < _READS_AT_ONCE:
            self.gaps.append(error)

    def close(self) -> None:
        for reader in (*self._live.values(), *self._backlog.values()):
            self._hang_up(reader)
        if self._locating:
            self._session.drop(self._locating)
