"""One node's side of a step's bootstrap, whichever protocol its ranks speak."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from controlplane_agents.bootstrap.attendance import Attendance
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.collective.fence import FenceError, Fences, Outgoing
from controlplane_agents.collective.gather import Gather
from controlplane_agents.collective.routing import Direct
from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.limits import MAX_FENCE_BYTES, MIB
from controlplane_schemas.wire import to_json

MAX_KEY_STORE_BYTES = 256 * MIB
_FIRST_REPEAT_SECONDS = 0.5
_LONGEST_REPEAT_SECONDS = 4.0
_ENTRY_OVERHEAD = 8


class Timer(Protocol):
    def cancel(self) -> None: ...


class Host(Protocol):
    """What the bootstrap needs of the process that runs the ranks."""

    def transmit(self, event: dict[str, Any], nodes: list[str]) -> None: ...

    def fail(self, cause: Cause) -> None:
        """End the whole job."""

    def attendance_changed(self) -> None: ...

    def later(self, seconds: float, action: Callable[[], None]) -> Timer: ...


class RankError(Exception):
    """A rank asked for something that must end its job. The message says what it did."""


class Bootstrap:
    def __init__(self, layout: Layout, host: Host) -> None:
        self.layout = layout
        self.attendance = Attendance()
        self.keys: dict[str, str] = {}
        self._host = host
        self._staged: dict[str, str] = {}
        self._staged_bytes = 0
        self._stored_bytes = 0
        self._barrier: Gather[int, Callable[[], None]] | None = None
        self._fences = Fences(len(layout.nodes), layout.position, Direct)
        self._on_done: dict[str, Callable[[list[bytes]], None]] = {}
        self._repeater: Timer | None = None

    def put(self, key: str, value: str) -> None:
        """Other nodes see it after the next barrier."""
        self._staged_bytes += len(key) + len(value) + _ENTRY_OVERHEAD
        if self._staged_bytes > MAX_FENCE_BYTES:
            raise RankError(f"put more than {MAX_FENCE_BYTES:,} bytes of keys before one fence")
        self._staged[key] = value
        self._store({key: value})

    def _store(self, entries: dict[str, str]) -> None:
        for key, value in entries.items():
            earlier = self.keys.get(key)
            self._stored_bytes += len(value) + (len(key) + _ENTRY_OVERHEAD if earlier is None else -len(earlier))
            self.keys[key] = value
        if self._stored_bytes > MAX_KEY_STORE_BYTES:
            self._fail_step("bootstrap_limit", f"its key store grew past {MAX_KEY_STORE_BYTES:,} bytes")

    def barrier(self, rank: int, release: Callable[[], None]) -> None:
        """Call `release` once every rank of the step has come, and all their keys are here."""
        barrier = self._barrier = self._barrier or Gather(self.layout.ranks)
        if not barrier.add(rank, release):
            raise RankError("entered a fence while it was waiting in one")
        self.attendance.enter(rank)
        self._host.attendance_changed()
        if barrier.complete:
            staged, self._staged, self._staged_bytes = self._staged, {}, 0
            self.exchange("keys", None, to_json(staged).encode(), self._leave_barrier)

    def _leave_barrier(self, pieces: list[bytes]) -> None:
        barrier, self._barrier = self._barrier, None
        assert barrier
        if len(pieces) > 1:
            for piece in pieces:
                self._store(json.loads(piece))
        self.attendance.release()
        for release in barrier.answers.values():
            release()

    def abort(self, rank: int, code: int, message: str) -> None:
        what = f"aborted the job with code {code}" + (f": {message}" if message else "")
        # An exit status has 8 bits, and an abort must never read as success.
        self._host.fail(causes.rank_failure("aborted", code & 0xFF or 1, rank, self.layout.node, what))

    def reject(self, rank: int, error: RankError) -> None:
        self._host.fail(causes.rank_failure("bootstrap_error", 1, rank, self.layout.node, str(error)))

    def _fail_step(self, reason: str, message: str) -> None:
        self._host.fail(causes.cause("failed", reason, 1, message))

    def exchange(
        self, name: str, members: Sequence[int] | None, data: bytes, done: Callable[[list[bytes]], None]
    ) -> None:
        """Bring `data` to a fence between nodes, and hand everyone's to `done`."""
        self._on_done[name] = done
        self._advance(name, lambda: self._fences.get(name, members).enter(data))
        if name in self._on_done:
            self._repeat_after(_FIRST_REPEAT_SECONDS)

    def receive(self, event: Any) -> None:
        if event["node"] not in self.layout.nodes:
            return
        name = event["fence"]
        if event["type"] == "fence.part":
            self._advance(name, lambda: self._fences.get(name, event["members"]).take_part(event))
        elif fence := self._fences.by_name.get(name):
            fence.take_done(event)
            self._advance(name, list)

    def _advance(self, name: str, action: Callable[[], list[Outgoing]]) -> None:
        try:
            self._transmit(action())
        except FenceError as error:
            self._fail_step("bootstrap_limit", str(error))
            return
        fence = self._fences.by_name[name]
        result, fence.result = fence.result, None
        if result is not None:
            self._on_done.pop(name)(result)

    def _transmit(self, messages: list[Outgoing]) -> None:
        for event, positions in messages:
            self._host.transmit(event, [self.layout.nodes[position] for position in positions])

    def _repeat_after(self, seconds: float) -> None:
        def repeat() -> None:
            for name in self._on_done:
                self._transmit(self._fences.by_name[name].repeat())
            if self._on_done:
                self._repeat_after(min(2 * seconds, _LONGEST_REPEAT_SECONDS))

        if self._repeater:
            self._repeater.cancel()
        self._repeater = self._host.later(seconds, repeat)

    @property
    def answers_for_others(self) -> bool:
        """Another node may still ask this one for the result of a fence."""
        return any(fence.answers_for_others for fence in self._fences.by_name.values())

    def close(self) -> None:
        """The ranks here have ended."""
        self.keys.clear()
        if self._repeater:
            self._repeater.cancel()
