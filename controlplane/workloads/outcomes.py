"""What becomes of each job."""

from dataclasses import dataclass
from math import nan

from controlplane.workloads.model import WorkloadJob

SUCCEEDED = "COMPLETED_SUCCESSFULLY"
FAILED = "COMPLETED_FAILED"
TIMED_OUT = "COMPLETED_WALLTIME_REACHED"
KILLED = "COMPLETED_KILLED"
REJECTED = "REJECTED"


@dataclass(eq=False, slots=True)
class Outcome:
    """Times are in the workload's seconds. One that has not come, or never will, is NaN."""

    job: WorkloadJob
    run_time: float
    state: str
    """Batsim's name for how it ends."""
    exit_code: int = 0
    submitted: float = nan
    started: float = nan
    note: str = ""

    @property
    def finished(self) -> float:
        return self.started + self.run_time

    @property
    def waiting_time(self) -> float:
        return self.started - self.submitted
