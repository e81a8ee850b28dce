"""Jobs, and the profiles that say what they do."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from controlplane.manager.policy import DEFAULT_CLASS

MAX_NODES = 100_000_000
MAX_TIME = 1e18
MAX_AMOUNT = 1e100
"""Of flops or bytes. Sums and products of such stay finite."""


class WorkloadJob(NamedTuple):
    workload: str
    id: str
    submit: float
    size: int
    """In nodes."""
    profile: str
    limit: float | None
    estimate: float | None
    """What the scheduler is told: as a rule the limit, and for an SWF job without one, its run time."""
    user: str = ""
    job_class: str = DEFAULT_CLASS
    hosts: tuple[int, ...] = ()
    """For each rank of a trace, which of the job's nodes it is on. By default they are dealt in turn."""

    @property
    def full_id(self) -> str:
        return f"{self.workload}!{self.id}"


@dataclass(frozen=True, slots=True)
class Delay:
    seconds: float
    exit_code: int = 0
    loses_tie: bool = True
    """Batsim stops a delay that equals its limit. In SWF, such a job was in time."""


@dataclass(frozen=True, slots=True)
class Parallel:
    """Of its vector and matrix, only the figures that bound its duration."""

    size: int
    most_flops: float
    most_bytes: float
    """Into or out of one node."""
    all_bytes: float
    exit_code: int = 0


@dataclass(frozen=True, slots=True)
class Homogeneous:
    flops: float
    bytes: float
    spread: str
    """What `bytes` is divided by: "none", "nodes" or "pairs". With the last two, the flops are a total too."""
    exit_code: int = 0


@dataclass(frozen=True, slots=True)
class Sequence:
    steps: tuple[str, ...]
    repeat: int
    exit_code: int = 0


class Action(NamedTuple):
    """One line of a trace."""

    name: str
    line: int
    flops: float = 0.0
    seconds: float = 0.0
    sent: float = 0.0
    received: float = 0.0
    """Both in bytes."""
    route: tuple[int, int, int] | None = None
    """Source, destination and tag. A negative source or tag matches any."""


@dataclass(frozen=True, slots=True)
class Trace:
    files: tuple[str, ...]
    ranks: tuple[tuple[Action, ...], ...]
    exit_code: int = 0


@dataclass(frozen=True, slots=True)
class Unmodelled:
    """Valid, but nothing here can tell how long it takes."""

    kind: str
    exit_code: int = 0


Profile = Delay | Parallel | Homogeneous | Sequence | Trace | Unmodelled


@dataclass(slots=True)
class Document:
    """One file or one addition, as read. Its jobs are in the order in which equal submit times are served."""

    source: str
    place_of: Callable[[WorkloadJob], str]
    jobs: list[WorkloadJob] = field(default_factory=list)
    profiles: dict[str, Profile] = field(default_factory=dict)
    nodes: int = 0
    policy: str | None = None
    """That of the cluster from which it was exported."""
    recorded_waits: list[float] = field(default_factory=list)
    """How long its jobs really waited there."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Lines, by the reason."""
