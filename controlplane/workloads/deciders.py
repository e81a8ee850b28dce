"""Who decides in a simulation: the cluster's own Scheduler, or a function that a researcher wrote."""

from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Protocol

from controlplane.errors import UsageError
from controlplane.scheduling.placement import Shape
from controlplane.scheduling.scheduler import Holding, JobClass, Request, Scheduler
from controlplane.workloads.model import WorkloadJob
from controlplane.workloads.outcomes import Outcome


class Decider(Protocol):
    def submit(self, outcome: Outcome) -> None: ...

    def release(self, outcome: Outcome) -> None: ...

    def decide(self, now: float) -> list[Outcome]:
        """The jobs that start."""

    def preempt(self, now: float) -> list[Outcome]:
        """The jobs that stop, and wait again."""


class ClusterScheduler:
    """The nodes are equal, so they are only counted, and a job costs the same however wide it is."""

    def __init__(self, policy: str, nodes: int, classes: Mapping[str, JobClass], backfill_depth: int | None) -> None:
        try:
            self._scheduler = Scheduler(policy, classes, backfill_depth)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self._scheduler.count_only(nodes)
        self._ids = count()
        self._shapes: dict[int, Shape] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._holdings: dict[Outcome, Holding] = {}

    def submit(self, outcome: Outcome) -> None:
        job, number = outcome.job, next(self._ids)
        shape = self._shapes.get(job.size) or self._shapes.setdefault(job.size, Shape(job.size))
        self._outcomes[number] = outcome
        self._scheduler.add(Request(number, job.user, shape, job.estimate, job.job_class))

    def release(self, outcome: Outcome) -> None:
        holding = self._holdings.pop(outcome)
        del self._outcomes[holding.request.id]
        self._scheduler.release(holding)

    def decide(self, now: float) -> list[Outcome]:
        started = []
        for holding in self._scheduler.decide(now):
            outcome = self._outcomes[holding.request.id]
            self._holdings[outcome] = holding
            started.append(outcome)
        return started

    def preempt(self, now: float) -> list[Outcome]:
        stopped = []
        for holding in self._scheduler.victims(now):
            self._scheduler.release(holding)
            self._scheduler.add(holding.request)
            stopped.append(self._outcomes[holding.request.id])
        return stopped


class OwnPolicy:
    def __init__(
        self,
        choose: Callable[[], Iterable[WorkloadJob] | None],
        waiting: Mapping[WorkloadJob, Outcome],
        free: Callable[[], int],
    ) -> None:
        self._choose, self._waiting, self._free = choose, waiting, free

    def submit(self, outcome: Outcome) -> None:
        pass

    def release(self, outcome: Outcome) -> None:
        pass

    def decide(self, now: float) -> list[Outcome]:
        chosen: dict[WorkloadJob, Outcome] = {}
        free = self._free()
        for job in self._choose() or ():
            if not isinstance(job, WorkloadJob) or job not in self._waiting or job in chosen:
                name = job.full_id if isinstance(job, WorkloadJob) else repr(job)
                raise UsageError(f"at {now:g} s the policy started {name}, which is not a waiting job")
            if job.size > free:
                raise UsageError(f"at {now:g} s the policy started {job.full_id} on {free} nodes; it needs {job.size}")
            free -= job.size
            chosen[job] = self._waiting[job]
        return list(chosen.values())

    def preempt(self, now: float) -> list[Outcome]:
        return []
