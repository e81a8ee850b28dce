"""The tasks of one step on this node, from their start until nothing of them is left."""

import asyncio
import signal
from collections.abc import Callable
from functools import partial
from typing import Literal

from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.keeper.diagnosis import StartError, shortage
from controlplane_agents.keeper.launcher import Launcher, Started
from controlplane_agents.keeper.output import Output, Source
from controlplane_agents.keeper.pmi_socket import PmiSocket
from controlplane_agents.keeper.services import Owner, Services
from controlplane_agents.keeper.spool import SpoolFull
from controlplane_agents.keeper.sweeper import send_signal
from controlplane_agents.keeper.wireup import Wireup
from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.keeper import Network
from controlplane_schemas.events.nodes import Directive, Launch, PartReport, Work
from controlplane_schemas.timing import FAILURE_GRACE_SECONDS, GRACE_SECONDS

LINGER_SECONDS = 0.5
"""How long a process may outlive the last rank: enough for a `tee` to finish."""
_NEWS_SECONDS = 0.1


class Part:
    def __init__(self, services: Services, cluster: str, work: Work, launch: Launch, network: Network) -> None:
        self.id = launch["id"]
        self.slot = launch["slot"]
        self.allocation = launch["allocation"]
        self.phase: Literal["queued", "running", "ended", "returned"] = "queued"
        self._services = services
        self._cluster = cluster
        self._spec = spec = work["spec"]
        self._layout = layout = Layout(cluster, work["job"], spec, launch, services.node)
        self._launcher = Launcher(spec, launch, layout, services.sweeper.marker(self.id))
        self.wireup = Wireup(
            services, cluster, launch, layout, network, Owner(self.fail, self._has_news, self._complain)
        )
        self._time_left = launch["origin"].get("time_left") if "origin" in launch else spec.get("time_limit")
        self._loop = asyncio.get_running_loop()
        reads_input = spec.get("stdin") and layout.step == 0 and layout.ranks[0] == 0
        self._feed = services.streams.open_feed(self.allocation) if reads_input else None
        self._news: PartReport = {"launch": self.id, "state": "running"}
        self._output: Output
        self._alive: dict[int, PmiSocket] = {}
        self._exit_codes: dict[int, int] = {}
        self._spawning: Literal["busy", "preparing", "done"] = "done"
        self._preparation: asyncio.Task[None] | None = None
        self._sweeping = False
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

    @property
    def answers_for_others(self) -> bool:
        return self.wireup.in_use and not self._stop_signal and self.wireup.bootstrap.answers_for_others

    def start(self) -> None:
        services = self._services
        self.phase, self._spawning, self._began = "running", "busy", self._loop.time()
        services.sweeper.begin(self.id)
        attached = self._spec.get("attached", False)
        self._output = services.streams.open_output(self._cluster, self.allocation, self._layout.step, attached)
        if (limit := self._spec.get("time_limit")) and self._time_left is not None:
            message = f"it reached its time limit of {limit:g} s"
            cause = causes.cause("timeout", "time_limit", causes.TIME_LIMIT, message)
            self._set_timer("limit", self._time_left, partial(self.fail, cause, GRACE_SECONDS))
        if self._layout.size > 1:
            self._preparation = asyncio.create_task(self._prepare())
            return
        try:
            self.wireup.prepare_alone()
        except StartError as error:
            self._spawned((0, error))
            return
        self._launcher.set_variables(*self.wireup.variables())
        services.children.in_thread(lambda: self._open_files() or self._spawn())

    def _open_files(self) -> Callable[[], None] | None:
        """In a spawning thread. What it returns reports a failure."""
        try:
            self._launcher.open_files()
        except StartError as error:
            return partial(self._spawned, (self._layout.ranks[0], error))
        return None

    async def _prepare(self) -> None:
        children = self._services.children
        if ("output" in self._spec or "error" in self._spec) and (failed := await children.call(self._open_files)):
            failed()
            return
        self._spawning = "preparing"
        try:
            if not self._stop_signal:
                await self.wireup.prepare(self._spec)
                self._launcher.set_variables(*self.wireup.variables())
        except OSError as error:
            self._spawned((self._layout.ranks[0], shortage(error)))
        except StartError as error:
            self._spawned((self._layout.ranks[0], error))
        except asyncio.CancelledError:
            self._spawned(None)
        else:
            self._spawning = "busy"
            children.in_thread(self._spawn)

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
            self.fail(self._rank_failure(error.reason, error.exit_code, rank, str(error)))
        elif self._alive:
            self._services.spawned(self.id)
        self._finish_if_over()

    def _adopt(self, task: Started) -> None:
        self._services.sweeper.add_task(self.id, task.pid)
        self._alive[task.pid] = PmiSocket(task.pmi, task.rank, lambda: self.wireup.bootstrap)
        for stream, pipe in task.pipes.items():
            self._output.add(pipe, Source(self._layout.step, task.rank, stream, self._on_spool_full))
        if self._feed and task.stdin is not None:
            self._feed.connect(task.stdin)
        for number in self._early_signals:
            send_signal(-task.pid, number)
        self._services.children.watch(task.pid, task.time, partial(self._on_exit, task))

    def _complain(self, rank: int, text: bytes) -> None:
        stream = self._launcher.error_stream
        if stream is None:
            self._services.children.in_thread(partial(self._launcher.append_error, rank, text))
        else:
            self._output.write(Source(self._layout.step, rank, stream, self._on_spool_full), text)

    def _on_spool_full(self, error: SpoolFull) -> None:
        node = self._layout.node
        message = f"node {node} cannot keep more of its output: {error}; free some space there, or use -o"
        self.fail(causes.node_fault("failed", "spool_full", node, message))

    def _on_exit(self, task: Started, code: int) -> None:
        self._alive.pop(task.pid).finish()
        self._exit_codes[task.rank] = code if code >= 0 else 128 - code
        finalized = not self.wireup.in_use or self.wireup.bootstrap.leave(task.rank) or self._layout.size == 1
        if (
            not self._stop_signal
            and task.rank not in self._doomed
            and (failure := self._failure(task.rank, code, finalized))
        ):
            if not self._spec.get("keep_going"):
                self.fail(failure)
            elif "failure" not in self._news:
                self._news["failure"] = failure
                self._services.changed(self.id)
        self._finish_if_over()

    @property
    def _doomed(self) -> set[int]:
        return self.wireup.bootstrap.doomed if self.wireup.in_use else set()

    def _failure(self, rank: int, code: int, finalized: bool) -> Cause | None:
        if code < 0:
            return self._rank_failure("signal", 128 - code, rank, f"was killed by {causes.signal_name(-code)}")
        if code:
            return self._rank_failure("exit_code", code, rank, f"exited with code {code}")
        if not finalized:
            return self._rank_failure("left_early", 1, rank, "exited without calling MPI_Finalize or finalize")
        return None

    def _rank_failure(self, reason: str, code: int, rank: int, what: str) -> Cause:
        return causes.rank_failure(reason, code, rank, self._layout.node, what, self._layout.step)

    def _finish_if_over(self) -> None:
        awaits_verdict = self._doomed and not self._stop_signal
        if self._spawning == "done" and not (self._alive or self._sweeping or awaits_verdict):
            self._sweeping = True
            if limit := self._timers.pop("limit", None):
                limit.cancel()
            kill_at = self._loop.time() + LINGER_SECONDS if self._kill_at is None else self._kill_at
            self._services.sweeper.finish(self.id, kill_at, partial(self.wireup.close, self._end))

    def _end(self) -> None:
        self._output.drain(self._layout.step)
        if self._output.spool.end:
            self._news["output"] = self._output.spool.end
        self._services.streams.close_output(self.allocation)
        self._news["exit_codes"] = [self._exit_codes.get(rank) for rank in self._layout.ranks]
        self._news["elapsed"] = round(self._loop.time() - self._began, 6)
        if self.wireup.in_use:
            self.wireup.bootstrap.add_news(self._news)
        self._close("ended")

    def _close(self, phase: Literal["ended", "returned"]) -> None:
        self.phase = self._news["state"] = phase
        while self._timers:
            self._timers.popitem()[1].cancel()
        if self._feed:
            self._feed.close()
        self._services.changed(self.id)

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
                self.signal_groups(number)
        if "stop" in directive:
            self._stop(directive["stop"], directive.get("grace", GRACE_SECONDS))

    def fail(self, cause: Cause, grace: float = FAILURE_GRACE_SECONDS) -> None:
        """End the whole job, unless it is being ended already."""
        if self.phase == "running" and not self._stop_signal:
            self._news["cause"] = cause
            self._services.changed(self.id)
            self._stop(signal.SIGTERM, grace)

    def _stop(self, number: int, grace: float) -> None:
        if self._stop_signal and (number != signal.SIGKILL or self._stop_signal == number):
            return
        self._stop_signal = number
        self._kill_at = self._loop.time() + (0 if number == signal.SIGKILL else grace)
        if self._alive or self._spawning == "busy" or self._services.children.has_orphans():
            for each in (number, signal.SIGCONT):  # A stopped process would not see the first.
                self.signal_groups(each)
                self._services.sweeper.signal_others(self.id, each)
        if number != signal.SIGKILL:
            self._set_timer("kill", grace, partial(self._stop, signal.SIGKILL, 0))
        if self._preparation and self._spawning == "preparing":
            self._preparation.cancel()
        elif self._doomed:
            self._finish_if_over()

    def signal_groups(self, number: int) -> None:
        if self.phase == "queued" or self._spawning != "done":
            self._early_signals.append(number)
        for pid in self._alive:
            send_signal(-pid, number)

    def _set_timer(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._timers[name] = self._loop.call_later(seconds, action)

    def _has_news(self, urgent: bool) -> None:
        # Most fences are over, and most ranks have all ended, before either is worth telling anyone.
        if self.phase == "running" and urgent:
            self._report_news()
        elif self.phase == "running" and "news" not in self._timers:
            self._set_timer("news", _NEWS_SECONDS, self._report_news)

    def _report_news(self) -> None:
        if timer := self._timers.pop("news", None):
            timer.cancel()
        before = self._news.copy()
        self.wireup.bootstrap.add_news(self._news)
        if self._news != before:
            self._services.changed(self.id)
