"""The tasks of one step on this node, from their start until nothing of them is left."""

import asyncio
import resource
import signal
from collections.abc import Callable
from functools import partial
from typing import Literal

from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.keeper.accounts import Accounts
from controlplane_agents.keeper.calls import Calls
from controlplane_agents.keeper.commons import Commons
from controlplane_agents.keeper.deadlines import deadlines_of
from controlplane_agents.keeper.diagnosis import StartError, bad_exit, shortage
from controlplane_agents.keeper.last_words import last_lines, read_end
from controlplane_agents.keeper.launcher import Launcher, Started
from controlplane_agents.keeper.memory import MemoryGuard
from controlplane_agents.keeper.output import Output, Source
from controlplane_agents.keeper.placement import Placement
from controlplane_agents.keeper.pmi_socket import PmiSocket
from controlplane_agents.keeper.processes import send_signal
from controlplane_agents.keeper.services import Owner, Services
from controlplane_agents.keeper.spool import SpoolFull
from controlplane_agents.keeper.tools import Tools
from controlplane_agents.keeper.trees import Task
from controlplane_agents.keeper.uplink import Uplink
from controlplane_agents.keeper.wireup import Wireup
from controlplane_agents.steps.invocation import Setting
from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.keeper import Network
from controlplane_schemas.events.nodes import Directive, Launch, PartReport, Work
from controlplane_schemas.names import job_label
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
        self._launch = launch
        self._spec = spec = work["spec"]
        self._layout = layout = Layout(cluster, work["job"], spec, launch, services.node)
        self._marker, settings = services.sweeper.marker(self.id), services.settings
        self._placement = Placement(settings, spec, launch, len(layout.ranks))
        self._launcher = Launcher(spec, launch, layout, self._marker, self._placement)
        self._accounts = Accounts(services.children)
        self._memory: MemoryGuard | None = None
        self._jobs_mib = launch["extent"].get("memory_limit_mib", 0) if "extent" in launch else 0
        limit = spec.get("memory_limit") or {"mib": self._jobs_mib, "per": "node"}
        if limit["mib"]:
            self._memory = MemoryGuard(limit, self._marker, services.sampler, settings["cgroup"], self._out_of_memory)
        self.last_words = ""
        self.wireup = Wireup(
            services, cluster, launch, layout, network, Owner(self.fail, self._has_news, self._complain)
        )
        self._loop = asyncio.get_running_loop()
        self.calls = Calls(self._loop.call_later, self._report_calls)
        self._uplink: Uplink | None = None
        self._worst = 0
        self._feed = services.streams.open_feed(self.allocation) if layout.readers and not layout.step else None
        self._news: PartReport = {"launch": self.id, "state": "running"}
        self._output: Output
        self._commons: Commons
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
        if "calls" in self._news and self.phase == "running":
            self._news["calls"] = self.calls.news()
        return self._news.copy() if len(self._news) > 2 or self._news["state"] != "running" else None

    @property
    def answers_for_others(self) -> bool:
        if self._uplink and self.wireup.hub.answers_for_others:
            return True
        return self.wireup.in_use and not self._stop_signal and self.wireup.bootstrap.answers_for_others

    @property
    def setting(self) -> Setting:
        job = job_label(self._layout.job, self._launch.get("index"))
        return Setting(job, self._spec, self._launcher.variables.added)

    @property
    def tools_folder(self) -> str | None:
        return self._launcher.variables.tools_folder

    def start(self) -> None:
        services = self._services
        self.phase, self._spawning, self._began = "running", "busy", self._loop.time()
        services.sweeper.begin(self.id)
        if self._layout.caller:
            pass_on = partial(self.signal_groups, job_wide=False)
            self._uplink = Uplink(
                self.wireup.hub, services.readers, self._spec, self._layout, self._open_spool, pass_on
            )
        self._output = self._uplink.output if self._uplink else self._open_spool()
        for deadline in deadlines_of(self._spec, self._launch, self.fail, self._warn):
            self._set_timer(*deadline)
        try:
            self._join_commons()
        except OSError as error:
            self._spawned((self._layout.ranks[0], shortage(error)))
            return
        # Among Slurm's variables, Open MPI 4 will not run even a single rank without PMIx.
        if self._layout.size > 1 or (self._layout.has_ranks and "batch" in self._spec):
            self._preparation = asyncio.create_task(self._prepare())
            return
        try:
            self.wireup.prepare_alone()
        except StartError as error:
            self._spawned((0, error))
            return
        self._launcher.variables.settle(*self.wireup.variables(self._placement.crowded))
        services.children.in_thread(lambda: self._open_files() or self._spawn())

    def _open_spool(self) -> Output:
        attached = self._spec.get("attached", False)
        return self._services.streams.open_output(self._cluster, self.allocation, self._layout.step, attached)

    def _join_commons(self) -> None:
        commons = self._commons = self._services.commons.join(self.allocation)
        if self._uplink and self._jobs_mib:
            commons.limit_memory(self._jobs_mib)
        if "batch" in self._spec or "terminal" in self._spec or commons.tools:
            commons.tools = commons.tools or Tools(self._services.scratch)
            self._launcher.use_tools(commons.tools)

    def _warn(self, number: int) -> None:
        if not self._layout.is_script:
            self.signal_groups(number)
        for pid in self._alive if self._layout.is_script else ():
            send_signal(pid, number)

    def _report_calls(self) -> None:
        if self.phase == "running":
            self._news["calls"] = []  # Filled in when the report is made.
            self._services.changed(self.id)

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
                self._launcher.variables.settle(*self.wireup.variables(self._placement.crowded))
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
            if self._memory:
                self._memory.confine(rank, started.pid)
        return partial(self._spawned, None, started)

    def _spawned(self, failure: tuple[int, StartError] | None, last: Started | None = None) -> None:
        self._launcher.close_files()
        if last:
            self._adopt(last)
        self._spawning = "done"
        if failure:
            rank, error = failure
            self._exit_codes[rank] = error.exit_code
            self.fail(self._rank_failure(rank, error.reason, error.exit_code, str(error)))
        elif self._alive:
            self._services.spawned(self.id)
        self._finish_if_over()

    def _adopt(self, task: Started) -> None:
        self._services.sweeper.add_task(self.id, task.pid)
        self._accounts.follow(task.pid)
        if self._memory:
            self._memory.add(task.rank, task.pid)
            self._commons.add_task(Task(task.pid, task.rank, self._marker))
        self._alive[task.pid] = PmiSocket(self._services.readers, task.pmi, task.rank, lambda: self.wireup.bootstrap)
        for stream, pipe in task.pipes.items():
            self._output.add(pipe, self._source(task.rank, stream))
        if task.stdin is not None and (feed := self._uplink.feeds[task.rank] if self._uplink else self._feed):
            feed.connect(task.stdin)
        for number in self._early_signals:
            send_signal(-task.pid, number)
        self._services.children.watch(task.pid, task.time, partial(self._on_exit, task))

    def _complain(self, rank: int, text: bytes) -> None:
        stream = self._launcher.error_stream
        if stream is None:
            self._services.children.in_thread(partial(self._launcher.append_error, rank, text))
        else:
            self._output.write(self._source(rank, stream), text)

    def _source(self, rank: int, stream: int) -> Source:
        return Source(self._layout.step, rank, stream, stream == self._launcher.error_stream, self._on_spool_full)

    def _on_spool_full(self, error: SpoolFull) -> None:
        node = self._layout.node
        message = f"node {node} cannot keep more of its output: {error}; free some space there, or use -o"
        self.fail(causes.node_fault("failed", "spool_full", node, message))

    def _on_exit(self, task: Started, code: int, usage: resource.struct_rusage) -> None:
        peak = self._accounts.add(usage)
        if self._memory and self._memory.passed_limit(task.rank, peak):
            code = -signal.SIGKILL
        self._alive.pop(task.pid).finish()
        self._exit_codes[task.rank] = code if code >= 0 else 128 - code
        finalized = not self.wireup.in_use or self.wireup.bootstrap.leave(task.rank) or self._layout.size == 1
        if task.rank not in self._doomed and (how := bad_exit(code, finalized)):
            # The peers of a rank that has left MPI without a word would wait for it for ever.
            self._blame(self._rank_failure(task.rank, *how), fatal=bool(self._uplink) and not finalized)
        self._finish_if_over()

    def _out_of_memory(self, rank: int, what: str) -> None:
        failure = self._rank_failure(rank, "memory_limit", 128 + signal.SIGKILL, what)
        if "memory_limit" not in self._spec:  # The limit was its job's.
            self._services.fail_job(self.allocation, failure)
        self._blame(failure)

    def _blame(self, failure: Cause, fatal: bool = False) -> None:
        if not self._stop_signal:
            self._worst = max(self._worst, failure["exit_code"])
        if self._is_the_real_cause(failure):
            self._news["cause"] = failure
            self._services.changed(self.id)
        elif fatal or not self._spec.get("keep_going"):
            self.fail(failure)
        elif not self._stop_signal and "failure" not in self._news:
            self._news["failure"] = failure
            self._services.changed(self.id)

    def _is_the_real_cause(self, failure: Cause) -> bool:
        """It may be, though the stop has begun. If that was another node's doing, the manager judges."""
        if self._stop_signal in (None, signal.SIGKILL) or self._uplink:
            return False
        return causes.explains(failure, self._news["cause"]) if "cause" in self._news else causes.was_killed(failure)

    @property
    def _doomed(self) -> set[int]:
        return self.wireup.bootstrap.doomed if self.wireup.in_use else set()

    def _rank_failure(self, rank: int, reason: str, code: int, what: str) -> Cause:
        failure = causes.rank_failure(reason, code, rank, self._layout.node, what, self._layout.step)
        if self._layout.is_script:
            failure["message"] = failure["message"].replace("rank 0", "the script", 1)
        return failure

    def _finish_if_over(self) -> None:
        awaits_verdict = self._doomed and not self._stop_signal
        if self._spawning == "done" and not (self._alive or self._sweeping or awaits_verdict):
            self._sweeping = True
            for name in [name for name in self._timers if name.endswith("limit")]:
                self._timers.pop(name).cancel()
            kill_at = self._loop.time() + LINGER_SECONDS if self._kill_at is None else self._kill_at
            self._services.sweeper.finish(self.id, kill_at, partial(self.wireup.close, self._end))

    def _end(self) -> None:
        self._output.drain(self._layout.step)
        if spooled := self._uplink.copy if self._uplink else self._output:
            if spooled.spool.end:
                self._news["output"] = spooled.spool.end
            self._services.streams.close_output(self.allocation)
        if self._uplink:
            self._output.close()
        self._services.commons.leave(self.allocation, self._marker)
        self._news["exit_codes"] = [self._exit_codes.get(rank) for rank in self._layout.ranks]
        self._news["elapsed"] = round(self._loop.time() - self._began, 6)
        if self.wireup.in_use:
            self.wireup.bootstrap.add_news(self._news)
        self._accounts.close(self._news, self._memory.close() if self._memory else 0)
        tails = self._output.last_errors.pop(self._layout.step, {})
        cause = self._news.get("cause") or self._news.get("failure")
        rank = cause["rank"] if cause and "rank" in cause else next(reversed(tails), self._layout.ranks[0])
        if (cause or self._stop_signal) and (file := self._launcher.error_file(rank)):
            read_end(self._services.children, *file, self._sign_off)
        else:
            self._sign_off(tails.get(rank, b""))

    def _sign_off(self, errors: bytes) -> None:
        self.last_words = last_lines(errors)
        if self.last_words and (self._stop_signal or "failure" in self._news):
            self._news["stderr_tail"] = self.last_words
        if self._uplink:
            self._uplink.sign_off(not (self._stop_signal or "failure" in self._news), self._worst)
        self._close("ended")

    def _close(self, phase: Literal["ended", "returned"]) -> None:
        self.phase = self._news["state"] = phase
        if "calls" in self._news:
            self._news["calls"] = self.calls.close()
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
        if "answer" in directive:
            self.calls.take_answer(directive["answer"])
        if (new := directive.get("signal_count", 0) - self._signals_taken) > 0:
            self._signals_taken += new
            for number in directive.get("signals", [])[-new:]:
                self.signal_groups(number)
        if "stop" in directive:
            self._stop(directive["stop"], directive.get("grace", GRACE_SECONDS))

    def fail(self, cause: Cause, grace: float = FAILURE_GRACE_SECONDS) -> None:
        """End the whole job, or only the step if it has a caller, unless it is being ended already."""
        if self.phase == "running" and not self._stop_signal:
            self._news["cause"] = cause
            self._services.changed(self.id)
            self._stop(signal.SIGTERM, grace)

    def cut_off(self, cause: Cause) -> None:
        """End it now, even if it was given longer to stop."""
        if self.phase == "queued":
            self._news["cause"] = cause
            self._close("ended")
        elif self.phase == "running" and (self._alive or self._spawning != "done"):
            self.fail(cause)
            self._set_timer("cut", FAILURE_GRACE_SECONDS, partial(self._stop, signal.SIGKILL, 0))

    def _stop(self, number: int, grace: float) -> None:
        if self._stop_signal and (number != signal.SIGKILL or self._stop_signal == number):
            return
        self._stop_signal = number
        self._kill_at = self._loop.time() + (0 if number == signal.SIGKILL else grace)
        if self._alive or self._spawning == "busy" or self._services.children.has_orphans():
            hang_up = [signal.SIGHUP] if "terminal" in self._spec else []  # An interactive shell ignores the others.
            for each in (number, *hang_up, signal.SIGCONT):  # A stopped process would not see the first.
                self.signal_groups(each, job_wide=not (self._uplink and each == number))
                self._services.sweeper.signal_others(self.id, each)
        if number != signal.SIGKILL:
            self._set_timer("kill", grace, partial(self._stop, signal.SIGKILL, 0))
        if self._preparation and self._spawning == "preparing":
            self._preparation.cancel()
        elif self._doomed:
            self._finish_if_over()

    def signal_groups(self, number: int, job_wide: bool = True) -> None:
        """A signal for this step alone reaches the steps that it has started only through their commands."""
        if self.phase == "queued" or self._spawning != "done":
            self._early_signals.append(number)
        if job_wide:
            self.calls.expect_signal(number, self._alive)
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
