"""The jobs that are still to be submitted, in a simulation or a replay."""

from collections import defaultdict
from heapq import heappop, heappush
from itertools import count
from math import inf

from controlplane.workloads.catalog import Reader, Workloads
from controlplane.workloads.checks import Workload
from controlplane.workloads.durations import Durations
from controlplane.workloads.faults import InvalidWorkload
from controlplane.workloads.outcomes import Outcome
from controlplane.workloads.platform import Platform


class Agenda:
    def __init__(self, workloads: Workloads, platform: Platform) -> None:
        self.workloads = workloads
        self._is_borrowed = True
        self._durations: defaultdict[str, Durations] = defaultdict(lambda: Durations(platform))
        self.outcomes: list[Outcome] = []
        faults: list[str] = []
        for name, workload in workloads.by_name.items():
            try:
                self.outcomes += self._durations[name].outcomes(workload.jobs.values(), workload)
            except InvalidWorkload as error:
                faults += error.faults
        if faults:
            raise InvalidWorkload(faults)
        self.outcomes.sort(key=lambda outcome: outcome.job.submit)
        self._listed = self.outcomes[::-1]
        self._numbers = count()
        self._added: list[tuple[float, int, Outcome]] = []
        """A heap, apart from the listed jobs so that those need none."""
        self.next_time = inf
        self._look_ahead()

    def _look_ahead(self) -> None:
        time = max(self._listed[-1].job.submit, 0.0) if self._listed else inf
        self.next_time = min(time, self._added[0][0]) if self._added else time

    def pop(self) -> Outcome:
        """The job that is due at `next_time`."""
        is_listed = self._listed and self._listed[-1].job.submit <= self.next_time
        outcome = self._listed.pop() if is_listed else heappop(self._added)[2]
        outcome.submitted = self.next_time
        self._look_ahead()
        return outcome

    def add(self, name: str, reader: Reader, now: float) -> list[Outcome]:
        """The jobs that are new. One whose time has passed is due `now`. After a fault, nothing is added."""
        new, document = self.workloads.read(name, reader)
        try:
            outcomes = self._durations[name].outcomes(
                new.jobs.values(), self.workloads.by_name.get(name) or Workload(name), new
            )
        except InvalidWorkload:
            del self._durations[name]  # It may remember profiles that are now not added.
            raise
        if self._is_borrowed:
            self.workloads, self._is_borrowed = self.workloads.copy(), False
        self.workloads.accept(new, document)
        self.outcomes += outcomes
        for outcome in outcomes:
            heappush(self._added, (max(outcome.job.submit, now), next(self._numbers), outcome))
        self._look_ahead()
        return outcomes
