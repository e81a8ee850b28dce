"""The tasks of one step on this node, from their start until nothing of them is left."""

import asyncio
import signal
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.keeper.children import Children
from controlplane_agents.keeper.diagnosis import StartError
from controlplane_agents.keeper.launcher import Launcher, Started
from controlplane_agents.keeper.output import Output, Source
from controlplane_agents.keeper.pmi_socket import PmiSocket
from controlplane_agents.keeper.spool import SpoolFull
from controlplane_agents.keeper.streams import Streams
from controlplane_agents.keeper.sweeper import Sweeper, send_signal
from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.nodes import Directive, Launch, PartReport, Work
from controlplane_schemas.timing import FAILURE_GRACE_SECONDS, GRACE_SECONDS

LINGER_SECONDS = 0.5
"""How long a process may outlive the last rank: enough for a `tee` to finish."""
_ATTENDANCE_SECONDS = 0.1


class Services(NamedTuple):
    node: str
    children: Children
    sweeper: Sweeper
    streams: Streams
    transmit: Callable[[dict[str, Any], list[str]], None]
    changed: Callable[["Part"], None]


class Part:
    def __init__(self, services: Services, cluster: str, work: Work, launch: Launch) -> None:
        self.id = launch["id"]
        self.slot = launch["slot"]
        self.allocation = launch["allocation"]
        self.phase: Literal["queued", "running", "ended", "returned"] = "queued"
        self._services = services
        self._cluster = cluster
        self._spec = spec = work["spec"]
        self._layout = layout = Layout(cluster, work["job"], spec, launch, services.node)
        self._launcher = Launcher(spec, launch, layout, services.sweeper.marker(self.id))
        self._loop = asyncio.get_running_loop()
        reads_input = spec.get("stdin") and layout.step == 0 and layout.ranks[0] == 0
        self._feed = services.streams.open_feed(self.allocation) if reads_input else None
        self._news: PartReport = {"launch": self.id, "state": "running"}
        self._output: Output
        self._pids: list[int] = []
        self._alive: dict[int, PmiSocket] = {}
        self._exit_codes: dict[int, int] = {}
        self._spawning: Literal["busy", "fenced", "done"] = "done"
        self._began = 0.0
        self._stop_signal: int | None = None
        self._kill_at: float | None = None
        self._signals_taken = 0
        self._early_signals: list[int] = []
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def report(self) -> PartReport | None:
        """None while there is nothing to say but that it is held."""
        return self._news.copy() if len(self._news) > 2 or self._news["state"] != "running" else None

    @property
    def went_well(self) -> bool:
        return self.phase == "ended" and "cause" not in self._news

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self._layout, self)

    @property
    def answers_for_others(self) -> bool:
        return "bootstrap" in vars(self) and self.bootstrap.answers_for_others

    def start(self) -> None:
        services = self._services
        self.phase, self._spawning, self._began = "running", "busy", self._loop.time()
        self._pids = services.sweeper.begin(self.id)
        attached = self._spec.get("attached", False)
        self._output = services.streams.open_output(self._cluster, self.allocation, self._layout.step, attached)
        if (limit := self._spec.get("time_limit")) and self._layout.step == 0:
            cause = causes.cause(
                "timeout", "time_limit", causes.TIME_LIMIT, f"it reached its time limit of {limit:g} s"
            )
            self._set_timer("limit", limit, partial(self.fail, cause, GRACE_SECONDS))
        services.children.in_thread(self._open_and_spawn)

    def _open_and_spawn(self) -> Callable[[], None]:
        try:
            self._launcher.open_files()
        except StartError as error:
            return partial(self._spawned, (self._layout.ranks[0], error))
        return self._await_other_nodes if self._launcher.shares_a_file_between_nodes else self._spawn()

    def _await_other_nodes(self) -> None:
        """Each node empties the file as it opens it, so none may write until all have."""

        def proceed(_: list[bytes]) -> None:
            if self._spawning == "fenced":
                self._spawning = "busy"
                self._services.children.in_thread(self._spawn)

        if self._stop_signal:
            self._spawned(None)
            return
        self._spawning = "fenced"
        self.bootstrap.exchange("open", None, b"", proceed)

    def _spawn(self) -> Callable[[], None]:
        """In a spawning thread."""
        started: Started | None = None
        for local_rank, rank in enumerate(self._layout.ranks):
            if self._stop_signal:
                break
            if started:
                self._services.children.from_thread(self._adopt, started)
            try:
                started = self._launcher.start(local_rank)
            except StartError as error:
                return partial(self._spawned, (rank, error))
        return partial(self._spawned, None, started)

    def _spawned(self, failure: tuple[int, StartError] | None, last: Started | None = None) -> None:
        self._launcher.close_files()
        if last:
            self._adopt(last)
        self._spawning = "done"
        if failure:
            rank, error = failure
            self._exit_codes[rank] = error.exit_code
            self.fail(causes.rank_failure(error.reason, error.exit_code, rank, self._layout.node, str(error)))
        self._finish_if_over()

    def _adopt(self, task: Started) -> None:
        self._pids.append(task.pid)
        self._alive[task.pid] = PmiSocket(task.pmi, task.rank, lambda: self.bootstrap)
        for stream, pipe in task.pipes.items():
            self._output.add(pipe, Source(self._layout.step, task.rank, stream, self._on_spool_full))
        if self._feed and task.stdin is not None:
            self._feed.connect(task.stdin)
        for number in self._early_signals:
            send_signal(-task.pid, number)
        self._services.children.watch(task.pid, task.time, partial(self._on_exit, task))

    def _on_spool_full(self, error: SpoolFull) -> None:
        node = self._layout.node
        message = f"node {node} cannot keep more of its output: {error}; free some space there, or use -o"
        self.fail(causes.node_fault("failed", "spool_full", node, message))

    def _on_exit(self, task: Started, code: int) -> None:
        self._alive.pop(task.pid).finish()
        self._exit_codes[task.rank] = code if code >= 0 else 128 - code
        finalized = True
        if self._layout.size > 1:
            finalized = self.bootstrap.attendance.leave(task.rank)
            self.attendance_changed()
        if not self._stop_signal and (failure := self._failure(task.rank, code, finalized)):
            if not self._spec.get("keep_going"):
                self.fail(failure)
            elif "failure" not in self._news:
                self._news["failure"] = failure
                self._services.changed(self)
        self._finish_if_over()

    def _failure(self, rank: int, code: int, finalized: bool) -> Cause | None:
        node = self._layout.node
        if code < 0:
            return causes.rank_failure("signal", 128 - code, rank, node, f"was killed by {causes.signal_name(-code)}")
        if code:
            return causes.rank_failure("exit_code", code, rank, node, f"exited with code {code}")
        if not finalized:
            return causes.rank_failure("left_early", 1, rank, node, "exited without calling MPI_Finalize")
        return None

    def _finish_if_over(self) -> None:
        if self.phase == "running" and self._spawning == "done" and not self._alive:
            if limit := self._timers.pop("limit", None):
                limit.cancel()
            kill_at = self._loop.time() + LINGER_SECONDS if self._kill_at is None else self._kill_at
            self._services.sweeper.finish(self.id, kill_at, self._end)

    def _end(self) -> None:
        self._output.drain(self._layout.step)
        if self._output.spool.end:
            self._news["output"] = self._output.spool.end
        self._services.streams.close_output(self.allocation)
        self._news["exit_codes"] = [self._exit_codes.get(rank) for rank in self._layout.ranks]
        self._news["elapsed"] = round(self._loop.time() - self._began, 6)
        if "bootstrap" in vars(self):
            self._note_attendance()
            self.bootstrap.close()
        self._close("ended")

    def _close(self, phase: Literal["ended", "returned"]) -> None:
        self.phase = self._news["state"] = phase
        while self._timers:
            self._timers.popitem()[1].cancel()
        if self._feed:
            self._feed.close()
        self._services.changed(self)

    def forget(self) -> None:
        if self._feed:
            self._services.streams.forget_feed(self.allocation)

    def direct(self, directive: Directive) -> None:
        if self.phase == "queued" and ("stop" in directive or directive.get("recall")):
            self._close("ended" if "stop" in directive else "returned")
        if self.phase not in ("queued", "running"):
            return
        if (new := directive.get("signal_count", 0) - self._signals_taken) > 0:
            self._signals_taken += new
            for number in directive.get("signals", [])[-new:]:
                self._signal_groups(number)
        if "stop" in directive:
            self._stop(directive["stop"], directive.get("grace", GRACE_SECONDS))

    def fail(self, cause: Cause, grace: float = FAILURE_GRACE_SECONDS) -> None:
        """End the whole job, unless it is being ended already."""
        if self.phase == "running" and not self._stop_signal:
            self._news["cause"] = cause
            self._services.changed(self)
            self._stop(signal.SIGTERM, grace)

    def _stop(self, number: int, grace: float) -> None:
        if self._stop_signal and (number != signal.SIGKILL or self._stop_signal == number):
            return
        self._stop_signal = number
        self._kill_at = self._loop.time() + (0 if number == signal.SIGKILL else grace)
        if self._alive or self._spawning == "busy" or self._services.children.has_orphans():
            for each in (number, signal.SIGCONT):  # A stopped process would not see the first.
                self._signal_groups(each)
                self._services.sweeper.signal_others(self.id, each)
        if number != signal.SIGKILL:
            self._set_timer("kill", grace, partial(self._stop, signal.SIGKILL, 0))
        if self._spawning == "fenced":
            self._spawned(None)

    def _signal_groups(self, number: int) -> None:
        if self.phase == "queued" or self._spawning != "done":
            self._early_signals.append(number)
        for pid in self._alive:
            send_signal(-pid, number)

    def _set_timer(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._timers[name] = self._loop.call_later(seconds, action)

    def attendance_changed(self) -> None:
        # Most fences are over, and most ranks have all ended, before this is worth telling anyone.
        if "attendance" not in self._timers and self.phase == "running":
            self._set_timer("attendance", _ATTENDANCE_SECONDS, self._note_attendance)

    def _note_attendance(self) -> None:
        if timer := self._timers.pop("attendance", None):
            timer.cancel()
        attendance, before = self.bootstrap.attendance, self._news.copy()
        if attendance.leaver:
            self._news["left"] = attendance.leaver
        if attendance.waiting and self._alive:
            self._news["waiting"] = attendance.waiting
        if self._news != before:
            self._services.changed(self)

    def transmit(self, event: dict[str, Any], nodes: list[str]) -> None:
        self._services.transmit(
            {**event, "cluster": self._cluster, "launch": self.id, "node": self._layout.node}, nodes
        )

    def later(self, seconds: float, action: Callable[[], None]) -> asyncio.TimerHandle:
        return self._loop.call_later(seconds, action)
