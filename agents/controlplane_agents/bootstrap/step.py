"""One node's side of a step's bootstrap, whichever protocol its ranks speak."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from controlplane_agents.bootstrap.attendance import Attendance
from controlplane_agents.bootstrap.host import Host, RankError, Repeater
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.bootstrap.stepmap import Place, StepMap, map_name
from controlplane_agents.collective import routing
from controlplane_agents.collective.fence import FenceError, Fences, Outgoing
from controlplane_agents.collective.gather import Gather
from controlplane_schemas import causes, limits
from controlplane_schemas.events.jobs import Program
from controlplane_schemas.events.nodes import PartReport, Spawn
from controlplane_schemas.wire import to_json

MAX_KEY_STORE_BYTES = 256 * limits.MIB
MAX_SPAWN_BYTES = limits.MIB
_ENTRY_OVERHEAD = 8
_OVERDUE_SECONDS = 3.0
_NODES_NAMED = 10
_LIBRARY_CODES_FROM = 1024
_ECHO_SECONDS = 0.3


class Bootstrap:
    def __init__(self, layout: Layout, hub: Hub, host: Host) -> None:
        self.layout = layout
        self.hub = hub
        self.attendance = Attendance(len(layout.ranks))
        self.keys: dict[str, str] = dict(layout.origin["keys"]) if layout.origin else {}
        self.map: StepMap | None = None
        self.doomed: set[int] = set()
        """Ranks whose abort will end the job in a moment. How they exit says nothing more."""
        self.barriers_passed = 0
        self.later = host.later
        self._host = host
        self._staged: dict[str, str] = {}
        self._staged_bytes = 0
        self._stored_bytes = 0
        self._barrier: Gather[int, Callable[[], None]] | None = None
        self._fences = Fences(len(layout.nodes), layout.position, partial(routing.for_fences, layout.routing))
        self._on_done: dict[str, Callable[[list[bytes]], None]] = {}
        self._repeater = Repeater(host.later, self._repeat)
        self._awaited: list[str] = []
        self._spawns: dict[int, tuple[Spawn, Callable[[int], None]]] = {}
        self._spawn_count = 0
        self._closed = False

    def add_news(self, report: PartReport) -> None:
        """Bring a report up to date."""
        attendance = self.attendance
        if attendance.leaver:
            report["left"] = attendance.leaver
        if attendance.waiting and not self._closed:
            report["waiting"] = attendance.waiting
        if attendance.progress:
            report["bootstrap"] = attendance.progress
        report.pop("awaited", None)
        report.pop("spawns", None)
        if self._awaited and not self._closed:
            report["awaited"] = self._awaited
        if self._spawns and not self._closed:
            report["spawns"] = [next(iter(self._spawns.values()))[0]]  # One at a time keeps a report small.

    def set_places(self, places: list[Place]) -> None:
        layout = self.layout
        self.map = {
            "step": layout.step,
            "key": layout.key,
            "nodes": layout.nodes,
            "counts": layout.counts,
            "earlier": layout.origin["earlier"] if layout.origin else [0] * len(layout.nodes),
            "distribution": layout.distribution,
            "app_sizes": [program["tasks"] for program in layout.programs],
            "places": places,
        }
        if layout.position == 0:
            self.hub.publish(map_name(layout.step), to_json(self.map).encode(), lambda *_: None)

    def initialize(self, rank: int, protocol: str) -> None:
        self.attendance.initialize(rank, protocol)
        self._host.has_news(False)

    def finalize(self, rank: int, protocol: str) -> None:
        self.attendance.finalize(rank, protocol)
        self._host.has_news(False)

    def leave(self, rank: int) -> bool:
        """The rank has ended. False if it had initialized and not finalized."""
        self.hub.mail.rank_ended((self.layout.step, rank))
        self._host.has_news(False)
        return self.attendance.leave(rank)

    def abort(self, rank: int, code: int, message: str) -> None:
        what = f"aborted the job with code {code}" + (f": {message}" if message else "")
        # An exit status has 8 bits, and an abort must never read as success.
        fail = partial(self.fail_rank, rank, "aborted", what, code & 0xFF or 1)
        if code < _LIBRARY_CODES_FROM:
            fail()
            return
        # MPICH aborts like this when a peer has died. That failure is the real one, so it gets time to be heard.
        self.doomed.add(rank)
        self._host.later(_ECHO_SECONDS, fail)

    def reject(self, rank: int, error: RankError) -> None:
        self.fail_rank(rank, "bootstrap_error", str(error))

    def fail_rank(self, rank: int, reason: str, what: str, code: int = 1) -> None:
        self._host.fail(causes.rank_failure(reason, code, rank, self.layout.node, what, self.layout.step))

    def _fail_step(self, message: str) -> None:
        self._host.fail(causes.cause("failed", "bootstrap_limit", 1, message))

    def put(self, key: str, value: str) -> None:
        """All ranks see it after the next barrier."""
        self._staged_bytes += len(key) + len(value) + _ENTRY_OVERHEAD
        if self._staged_bytes > limits.MAX_FENCE_BYTES:
            raise RankError(f"put more than {limits.MAX_FENCE_BYTES:,} bytes of keys before one fence")
        self._staged[key] = value

    def barrier(self, rank: int, release: Callable[[], None]) -> None:
        """Call `release` once every rank of the step has come, and all their keys are here."""
        barrier = self._barrier = self._barrier or Gather(self.layout.ranks)
        if not barrier.add(rank, release):
            raise RankError("entered a fence while it was waiting in one")
        self.attendance.enter(rank)
        self._host.has_news(False)
        if barrier.complete:
            staged, self._staged, self._staged_bytes = self._staged, {}, 0
            self.exchange("keys", None, to_json(staged).encode() if staged else b"", self._leave_barrier)

    def _leave_barrier(self, pieces: list[bytes]) -> None:
        barrier, self._barrier = self._barrier, None
        assert barrier
        self.barriers_passed += 1
        for key, value in (entry for piece in pieces if piece for entry in json.loads(piece).items()):
            earlier = self.keys.get(key)
            self._stored_bytes += len(value) + (len(key) + _ENTRY_OVERHEAD if earlier is None else -len(earlier))
            self.keys[key] = value
        if self._stored_bytes > MAX_KEY_STORE_BYTES:
            self._fail_step(f"its key store grew past {MAX_KEY_STORE_BYTES:,} bytes")
        self.attendance.release()
        for release in barrier.answers.values():
            release()

    def spawn(
        self, rank: int, programs: list[Program], cwd: str | None, keys: dict[str, str], done: Callable[[int], None]
    ) -> None:
        """Ask the manager for a new step. `done` gets its number. Raises ValueError for what no node could start."""
        spawn: Spawn = {"number": self._spawn_count, "rank": rank, "programs": programs, "keys": keys}
        if cwd:
            spawn["cwd"] = cwd if cwd.startswith("/") else f"{self.layout.cwd}/{cwd}"
        _check_spawn(spawn, len(self.layout.job_nodes))
        self._spawns[self._spawn_count] = (spawn, done)
        self._spawn_count += 1
        self._host.has_news(True)

    def spawned(self, number: int, step: int) -> None:
        if number in self._spawns:
            self._spawns.pop(number)[1](step)
            self._host.has_news(bool(self._spawns))

    def exchange(
        self, name: str, members: Sequence[int] | None, data: bytes, done: Callable[[list[bytes]], None]
    ) -> None:
        """Bring `data` to a fence between nodes, and hand everyone's to `done`."""
        self._on_done[name] = done
        self._advance(name, lambda: self._fences.get(name, members).enter(data))
        if name in self._on_done:
            self._repeater.restart()

    def receive(self, event: Any) -> None:
        if event["node"] not in self.layout.nodes:
            return
        name = event["fence"]
        if event["type"] == "fence.part":
            self._advance(name, lambda: self._fences.get(name, event["members"]).take_part(event))
            if not (self._repeater.running or self._closed):
                self._repeater.restart()
        elif fence := self._fences.by_name.get(name):
            fence.take_done(event)
            self._advance(name, list)

    def _advance(self, name: str, action: Callable[[], list[Outgoing]]) -> None:
        try:
            self._transmit(action())
        except FenceError as error:
            self._fail_step(str(error))
            return
        fence = self._fences.by_name[name]
        result, fence.result = fence.result, None
        if result is not None:
            self._set_awaited([])
            done = self._on_done.pop(name)
            if not self._on_done:
                self._repeater.stop()
            done(result)

    def _transmit(self, messages: list[Outgoing]) -> None:
        for event, positions in messages:
            self._host.transmit(event, [self.layout.nodes[position] for position in positions])

    def _repeat(self, waited: float) -> bool:
        fences = self._fences.by_name.values()
        for fence in fences:
            self._transmit(fence.repeat())
        missing = sorted({position for fence in fences for position in fence.missing})
        if waited >= _OVERDUE_SECONDS:
            self._set_awaited([self.layout.nodes[position] for position in missing[:_NODES_NAMED]])
        return bool(self._on_done or missing)

    def _set_awaited(self, nodes: list[str]) -> None:
        if nodes != self._awaited:
            self._awaited = nodes
            self._host.has_news(False)

    @property
    def answers_for_others(self) -> bool:
        """Another node may still ask this one for the result of a fence, or for a name."""
        return self.hub.answers_for_others or any(fence.answers_for_others for fence in self._fences.by_name.values())

    def close(self) -> None:
        """The ranks here have ended."""
        self._closed = True
        self.keys.clear()
        self._repeater.stop()


def _check_spawn(spawn: Spawn, node_count: int) -> None:
    programs, cwd = spawn["programs"], spawn.get("cwd", "")
    most = min(limits.MAX_TASKS, limits.MAX_TASKS_PER_NODE * node_count)
    if not 0 < len(programs) <= limits.MAX_PROGRAMS:
        raise ValueError(f"a spawn takes 1 to {limits.MAX_PROGRAMS} programs")
    if min(program["tasks"] for program in programs) < 1 or sum(program["tasks"] for program in programs) > most:
        raise ValueError(f"a spawn in this job takes 1 to {most:,} tasks")
    if not all(program["argv"] and program["argv"][0] for program in programs):
        raise ValueError("the program's name is empty")
    if len(to_json(spawn)) > MAX_SPAWN_BYTES or len(cwd) > limits.MAX_PATH_LENGTH:
        raise ValueError(f"a spawn takes {MAX_SPAWN_BYTES:,} bytes of arguments, and a folder of 4,096 characters")
    if "\0" in cwd + "".join(word for program in programs for word in program["argv"]):
        raise ValueError("an argument contains a NUL character")
