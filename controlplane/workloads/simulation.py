"""Runs workloads in virtual time."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf, nan
from typing import Any, Literal

from controlplane.errors import UsageError
from controlplane.manager.policy import STOCK_CLASSES
from controlplane.scheduling.scheduler import BACKFILL_DEPTH, DEFAULT_POLICY, JobClass
from controlplane.workloads.agenda import Agenda
from controlplane.workloads.catalog import Workloads, object_reader
from controlplane.workloads.deciders import ClusterScheduler, Decider, OwnPolicy
from controlplane.workloads.model import WorkloadJob
from controlplane.workloads.outcomes import REJECTED, Outcome
from controlplane.workloads.platform import Platform
from controlplane.workloads.results import Results
from controlplane.workloads.stopwatch import Stopwatch

Happening = Literal["submitted", "rejected", "started", "preempted", "ended"]
PolicyFunction = Callable[["Simulation"], Iterable[WorkloadJob] | None]
Callback = Callable[["Simulation", Happening, Outcome], None]
Progress = Callable[[int, int], None]
"""Takes how many jobs are over, and how many there are."""

_INSTANTS_FOR_EACH_REPORT = 512


class Simulation:
    """What a policy or a callback sees. At each instant jobs end, then jobs arrive, and then there is one decision."""

    def __init__(self, workloads: Workloads, platform: Platform, on_event: Callback | None) -> None:
        self.now = 0.0
        self.nodes = platform.nodes or workloads.nodes or max((job.size for job in workloads), default=1)
        self.free = self.nodes
        self._agenda = Agenda(workloads, platform)
        self._on_event = on_event
        self._waiting: OrderedDict[WorkloadJob, Outcome] = OrderedDict()
        self._ends: list[tuple[float, int, Outcome]] = []
        self._alarms: list[float] = []
        self._starts = count()
        self._longest_queue = 0
        self._preemptions = 0
        self._lost_node_seconds = 0.0

    @property
    def waiting(self) -> Collection[WorkloadJob]:
        """In the order of arrival."""
        return self._waiting.keys()

    @property
    def running(self) -> dict[WorkloadJob, float]:
        """Each with its start."""
        return {outcome.job: outcome.started for _, _, outcome in sorted(self._ends, key=lambda end: end[1])}

    def add(
        self, name: str, jobs: Iterable[Mapping[str, Any]] = (), profiles: Mapping[str, Mapping[str, Any]] | None = None
    ) -> list[WorkloadJob]:
        """As `Workloads.add`, for this run only. A job whose time has passed is submitted now."""
        return [outcome.job for outcome in self._agenda.add(name, object_reader(jobs, profiles), self.now)]

    def wake_at(self, time: float) -> None:
        """Have the policy asked then, even if nothing else happens."""
        if not self.now < time < inf:
            raise UsageError(f"it is {self.now:g} s, so the policy cannot be woken at {time:g} s")
        heappush(self._alarms, time)

    def _run(self, decider: Decider, policy: str, progress: Progress | None) -> Results:
        agenda, ends, alarms, waiting, tell = self._agenda, self._ends, self._alarms, self._waiting, self._on_event
        whole, deciding = Stopwatch(), Stopwatch()
        over = 0
        with whole:
            for instant in count():
                now = min(agenda.next_time, ends[0][0] if ends else inf)
                if alarms and (now < inf or waiting):
                    now = min(now, alarms[0])
                if now == inf:
                    break
                self.now = now
                while alarms and alarms[0] <= now:
                    heappop(alarms)
                while ends and ends[0][0] <= now:
                    outcome = heappop(ends)[2]
                    decider.release(outcome)
                    self.free += outcome.job.size
                    over += 1
                    if tell:
                        tell(self, "ended", outcome)
                while agenda.next_time <= now:
                    over += not self._admit(agenda.pop(), decider)
                if waiting:
                    self._decide(decider, deciding)
                if progress and not instant % _INSTANTS_FOR_EACH_REPORT:
                    progress(over, len(agenda.outcomes))
        if waiting:
            first = next(iter(waiting)).full_id
            raise UsageError(f"at {self.now:g} s nothing runs or is to come, and the policy has not started {first}")
        return Results(
            policy,
            self.nodes,
            agenda.outcomes,
            dict(agenda.workloads.dropped),
            whole.seconds,
            deciding.seconds,
            self._longest_queue,
            self._preemptions,
            self._lost_node_seconds,
        )

    def _admit(self, outcome: Outcome, decider: Decider) -> bool:
        fits = outcome.job.size <= self.nodes
        if fits:
            self._waiting[outcome.job] = outcome
            decider.submit(outcome)
        else:
            outcome.state, outcome.note = REJECTED, f"it needs {outcome.job.size} nodes, and there are {self.nodes}"
        if self._on_event:
            self._on_event(self, "submitted" if fits else "rejected", outcome)
        return fits

    def _decide(self, decider: Decider, deciding: Stopwatch) -> None:
        now, waiting = self.now, self._waiting
        while True:
            with deciding:
                started = decider.decide(now)
            for outcome in started:
                del waiting[outcome.job]
                outcome.started = now
                self.free -= outcome.job.size
                heappush(self._ends, (now + outcome.run_time, next(self._starts), outcome))
                if self._on_event:
                    self._on_event(self, "started", outcome)
            if len(waiting) > self._longest_queue:
                self._longest_queue = len(waiting)
            if not (waiting and (stopped := decider.preempt(now))):
                return
            self._requeue(stopped)

    def _requeue(self, stopped: list[Outcome]) -> None:
        """They will start again from the beginning, as on the cluster."""
        gone = set(stopped)
        self._ends[:] = [end for end in self._ends if end[2] not in gone]
        heapify(self._ends)
        for outcome in stopped:
            self._preemptions += 1
            self._lost_node_seconds += (self.now - outcome.started) * outcome.job.size
            self.free += outcome.job.size
            self._waiting[outcome.job], outcome.started = outcome, nan
            if self._on_event:
                self._on_event(self, "preempted", outcome)


def simulate(
    workloads: Workloads,
    policy: str | PolicyFunction | None = None,
    platform: Platform | None = None,
    *,
    classes: Mapping[str, JobClass] = STOCK_CLASSES,
    backfill_depth: int | None = BACKFILL_DEPTH,
    on_event: Callback | None = None,
    progress: Progress | None = None,
) -> Results:
    """`policy` names one of the cluster's, or is a function that takes the Simulation and gives the jobs to start.

    By default it is that of the cluster which the workload was exported from, or else that of a new cluster.
    """
    simulation = Simulation(workloads, platform or Platform(), on_event)
    decider: Decider
    if callable(policy):
        name = getattr(policy, "__name__", type(policy).__name__)
        decider = OwnPolicy(lambda: policy(simulation), simulation._waiting, lambda: simulation.free)
    else:
        name = policy or workloads.policy or DEFAULT_POLICY
        decider = ClusterScheduler(name, simulation.nodes, classes, backfill_depth)
    return simulation._run(decider, name, progress)
