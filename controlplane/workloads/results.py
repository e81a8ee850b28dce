"""The results of a simulation or a replay."""

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from math import fsum
from typing import NamedTuple

from controlplane.workloads.outcomes import FAILED, KILLED, REJECTED, SUCCEEDED, TIMED_OUT, Outcome

_SHORT_JOB_SECONDS = 10.0
"""The customary floor under a run time in the bounded slowdown."""


class Summary(NamedTuple):
    """Times are in seconds. Means and maxima are over the jobs that ran, and 0 if none did."""

    policy: str
    nodes: int
    jobs: int
    succeeded: int
    failed: int
    timed_out: int
    killed: int
    rejected: int
    preemptions: int
    longest_queue: int
    makespan: float
    """The last end, as in Batsim 4."""
    node_seconds: float
    utilisation: float
    """From the first submission to the last end."""
    mean_waiting_time: float
    median_waiting_time: float
    p95_waiting_time: float
    max_waiting_time: float
    mean_turnaround_time: float
    max_turnaround_time: float
    mean_slowdown: float
    max_slowdown: float
    mean_bounded_slowdown: float
    dropped: dict[str, int]
    """SWF lines, by the reason."""


def slowdown(outcome: Outcome) -> float:
    """Batsim calls it stretch. A job that takes no time counts as taking a microsecond, the finest that is written."""
    return 1 + outcome.waiting_time / max(outcome.run_time, 1e-6)


def _mean(values: list[float]) -> float:
    return fsum(values) / len(values) if values else 0.0


@dataclass(eq=False)
class Results:
    policy: str
    nodes: int
    outcomes: list[Outcome] = field(repr=False)
    """By submit time, and then those that were added on the way."""
    dropped: dict[str, int]
    real_seconds: float
    deciding_seconds: float = 0.0
    longest_queue: int = 0
    preemptions: int = 0
    lost_node_seconds: float = 0.0
    """Used by attempts that were preempted."""

    @cached_property
    def ran(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.started >= 0]

    @cached_property
    def summary(self) -> Summary:
        ran, states = self.ran, Counter(each.state for each in self.outcomes)
        waits = sorted([each.waiting_time for each in ran]) or [0.0]
        turnarounds = [each.finished - each.submitted for each in ran]
        slowdowns = [*map(slowdown, ran)]
        bounded = [
            max(1.0, time / max(each.run_time, _SHORT_JOB_SECONDS)) for time, each in zip(turnarounds, ran, strict=True)
        ]
        makespan = max([each.finished for each in ran], default=0.0)
        span = makespan - min([each.submitted for each in ran], default=0.0)
        used = fsum([each.run_time * min(each.job.size, self.nodes) for each in ran]) + self.lost_node_seconds
        return Summary(
            policy=self.policy,
            nodes=self.nodes,
            jobs=len(self.outcomes),
            succeeded=states[SUCCEEDED],
            failed=states[FAILED],
            timed_out=states[TIMED_OUT],
            killed=states[KILLED],
            rejected=states[REJECTED],
            preemptions=self.preemptions,
            longest_queue=self.longest_queue,
            makespan=makespan,
            node_seconds=used,
            utilisation=used / (span * self.nodes) if span else 0.0,
            mean_waiting_time=_mean(waits),
            median_waiting_time=(waits[len(waits) // 2] + waits[~(len(waits) // 2)]) / 2,
            p95_waiting_time=waits[(95 * len(waits) - 1) // 100],
            max_waiting_time=waits[-1],
            mean_turnaround_time=_mean(turnarounds),
            max_turnaround_time=max(turnarounds, default=0.0),
            mean_slowdown=_mean(slowdowns),
            max_slowdown=max(slowdowns, default=0.0),
            mean_bounded_slowdown=_mean(bounded),
            dropped=self.dropped,
        )

    def write(self, folder: str | os.PathLike[str]) -> None:
        """jobs.csv and schedule.csv, in Batsim 4's columns."""
        from controlplane.workloads.csv_files import write_csv_files

        write_csv_files(self, os.fspath(folder))

    def plot(self, folder: str | os.PathLike[str]) -> None:
        """gantt.png and utilisation.png. It needs matplotlib."""
        from controlplane.workloads.plots import write_plots

        write_plots(self, os.fspath(folder))
