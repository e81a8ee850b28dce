"""Runs workloads as real processes on a cluster."""

import contextlib
import os
import time
from collections import deque
from itertools import accumulate
from math import inf, nan
from typing import Any

from controlplane.client.client import Client
from controlplane.client.session import FOREVER, Call
from controlplane.client.spec import JobOptions, Origin, submission
from controlplane.errors import ControlPlaneError, Refused, UsageError
from controlplane.settings import Settings
from controlplane.workloads.additions import Inbox
from controlplane.workloads.agenda import Agenda
from controlplane.workloads.catalog import Workloads
from controlplane.workloads.outcomes import FAILED, KILLED, REJECTED, SUCCEEDED, TIMED_OUT, Outcome
from controlplane.workloads.platform import Platform
from controlplane.workloads.results import Results
from controlplane.workloads.simulation import Progress
from controlplane_schemas import limits
from controlplane_schemas.events.jobs import JobView

MARGIN_SECONDS = 0.5
"""Real time between a job's own end and its limit, so that the cost of a launch does not decide which comes first."""
_STATES = {"completed": SUCCEEDED, "failed": FAILED, "timeout": TIMED_OUT, "cancelled": KILLED, "lost": KILLED}
_MOST_SUBMITTING = 256
_MOST_WATCHED = 64
_LONGEST_PAUSE = 0.25
_FAREWELL_SECONDS = 5.0


def stand_in(outcome: Outcome, speed: float) -> tuple[list[str], JobOptions]:
    """A command that takes the job's time and ends as it does."""
    job, seconds = outcome.job, outcome.run_time / speed
    limit = None if job.limit is None else job.limit / speed
    if outcome.state == TIMED_OUT:
        seconds += MARGIN_SECONDS
    elif limit is not None:
        limit = max(limit, seconds + MARGIN_SECONDS)
    command = ["sleep", f"{seconds:f}"]
    if outcome.exit_code:
        command = ["sh", "-c", 'sleep "$0"; exit "$1"', command[1], str(outcome.exit_code % 256 or 255)]
    return command, {
        "ntasks": job.size,
        "time": limit and min(limit, limits.MAX_SECONDS),
        "name": job.full_id[: limits.MAX_NAME_LENGTH],
        "job_class": job.job_class,
        "chdir": "/",
    }


class _Replay:
    def __init__(self, client: Client, agenda: Agenda, speed: float, settings: Settings) -> None:
        self._session, self._agenda, self._speed = client.session, agenda, speed
        self._origin = Origin(settings)
        self._submitting: deque[tuple[Outcome, Call]] = deque()
        self._unwatched: deque[int] = deque()
        self._watched: dict[int, Call] = {}
        self._live: dict[int, Outcome] = {}
        self._ended: list[tuple[Outcome, JobView]] = []
        self._refused = 0
        self._inbox = Inbox(self._session, agenda, os.urandom(8).hex())
        first = agenda.next_time if agenda.next_time < inf else 0.0
        self._began = time.monotonic() - first / speed  # Nobody wants to sit through the time before the first job.

    def _now(self) -> float:
        return (time.monotonic() - self._began) * self._speed

    def run(self, linger: float, progress: Progress | None) -> None:
        agenda, busy_at = self._agenda, time.monotonic()
        try:
            while True:
                self._inbox.advance(self._now())
                self._take_answers()
                self._submit_due()
                if progress:
                    progress(len(self._ended) + self._refused, len(agenda.outcomes))
                if self._submitting or self._live or agenda.next_time < inf:
                    busy_at = time.monotonic()
                elif time.monotonic() >= busy_at + linger:
                    return
                due_in = (agenda.next_time - self._now()) / self._speed
                has_room = len(self._submitting) < _MOST_SUBMITTING
                self._session.pump(min(max(due_in, 0.0), _LONGEST_PAUSE) if has_room else _LONGEST_PAUSE)
        finally:
            self._leave()

    def _submit_due(self) -> None:
        while self._agenda.next_time <= self._now() and len(self._submitting) < _MOST_SUBMITTING:
            outcome = self._agenda.pop()
            request = submission(*stand_in(outcome, self._speed), self._origin)
            self._submitting.append((outcome, self._session.start(request)))

    def _take_submitted(self) -> None:
        while self._submitting and self._submitting[0][1].done:
            outcome, call = self._submitting.popleft()
            try:
                job = call.result()["job"]
            except Refused as refusal:
                outcome.state, outcome.note = REJECTED, str(refusal)
                self._refused += 1
            else:
                self._live[job] = outcome
                self._unwatched.append(job)

    def _take_answers(self) -> None:
        self._take_submitted()
        for job in [job for job, call in self._watched.items() if call.done]:
            view = self._watched.pop(job).result()["job"]
            if view["ended"] is None:
                self._unwatched.append(job)
            else:
                self._ended.append((self._live.pop(job), view))
        while self._unwatched and len(self._watched) < _MOST_WATCHED:
            job = self._unwatched.popleft()
            self._watched[job] = self._session.start({"type": "job.wait", "job": job}, FOREVER)

    def _leave(self) -> None:
        """Whatever still waits or runs is cancelled."""
        session, until = self._session, time.monotonic() + _FAREWELL_SECONDS
        for call in self._watched.values():
            session.drop(call)
        with contextlib.suppress(ControlPlaneError):
            while self._submitting and time.monotonic() < until:
                session.pump(_LONGEST_PAUSE)
                self._take_submitted()
        for _, call in self._submitting:
            session.drop(call)
        # The last first, or each cancel would make room for a job that is about to be cancelled too.
        cancels: list[dict[str, Any]] = [{"type": "job.cancel", "job": job} for job in reversed(self._live)]
        for call in session.complete([self._inbox.farewell(), *cancels], _FAREWELL_SECONDS):
            if call.error and not isinstance(call.error, Refused):
                if cancels:
                    session.notify("the cluster does not answer, so jobs of the replay may be left; see `cplane jobs`")
                break

    def record_times(self) -> None:
        """The manager's clock is tied to the workload's by the job that reached it soonest after it was due."""
        speed = self._speed
        origin = min((view["submitted"] - outcome.submitted / speed for outcome, view in self._ended), default=0.0)
        for outcome, view in self._ended:
            started, ended = view["started"], view["ended"] or 0.0
            outcome.state, outcome.exit_code = _STATES[view["state"]], view["exit_code"] or 0
            outcome.submitted = max(0.0, (view["submitted"] - origin) * speed)
            outcome.started = nan if started is None else max(outcome.submitted, (started - origin) * speed)
            outcome.run_time = nan if started is None else max(0.0, (ended - started) * speed)
            outcome.note = " ".join([f"job {view['id']}", *(["on", *view["nodes"]] if view["nodes"] else [])])


def _longest_queue(ran: list[Outcome]) -> int:
    changes = sorted([*((each.submitted, 1) for each in ran), *((each.started, -1) for each in ran)])
    return max(accumulate(change for _, change in changes), default=0)


def replay(
    client: Client,
    workloads: Workloads,
    speed: float = 1.0,
    platform: Platform | None = None,
    *,
    linger: float = 0.0,
    progress: Progress | None = None,
) -> Results:
    """Returns once every job has ended and `linger` seconds have passed with no addition. An interrupt cancels them.

    The `platform` gives the jobs' durations. The results are in the workload's seconds.
    """
    if not 1e-6 <= speed <= 1e12:
        raise UsageError(f"the speed must be from 1e-06 to 1e+12, not {speed}")
    agenda = Agenda(workloads, platform or Platform())
    policy, began = client.status().policy, time.monotonic()
    running = _Replay(client, agenda, speed, client.settings)
    running.run(linger, progress)
    running.record_times()
    cpus = sum(node.cpus for node in client.nodes()) or 1
    results = Results(policy, cpus, agenda.outcomes, dict(agenda.workloads.dropped), time.monotonic() - began)
    results.longest_queue = _longest_queue(results.ran)
    return results
