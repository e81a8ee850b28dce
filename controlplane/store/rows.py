"""The rows of the store. Their JSON is the stored format, and the journal's."""

from typing import Any, NotRequired, TypedDict

from controlplane_schemas.events.fields import Cause, JobState, NodeState
from controlplane_schemas.events.jobs import JobSpec, Program
from controlplane_schemas.events.nodes import Directive, Origin

KEYS = {
    "counters": ("name",),
    "jobs": ("job",),
    "specs": ("job",),
    "environments": ("digest",),
    "allocations": ("allocation",),
    "steps": ("allocation", "launch"),
    "parts": ("allocation", "launch", "position"),
    "topologies": ("name",),
    "layouts": ("job",),
    "nodes": ("name",),
    "commands": ("name",),
    "notices": ("seq",),
}
"""Each table, with the columns of its key."""

Key = tuple[int | str, ...]
Change = tuple[str, Key, Any]
"""A table, a key, and the row; None deletes it."""


class Counters(TypedDict):
    """The last number given out, of each kind. Allocations and launches share a series."""

    job: int
    launch: int
    notice: int
    controller: NotRequired[int]


class Progress(TypedDict):
    """How far a job has got through its elements. A plain job has one, with index 0."""

    size: int
    cursor: int
    """How many elements have been taken from the front."""
    returned: list[int]
    """Indexes before the cursor that a node gave back."""
    withdrawn: list[int]
    """Indexes after the cursor that were cancelled."""
    counts: dict[str, int]
    """Elements that are running or have ended, by state."""


class JobRow(TypedDict):
    id: int
    owner: str
    name: str
    is_array: bool
    tasks: int
    state: JobState
    revision: int
    submitted: float
    started: float | None
    ended: float | None
    nodes: list[str]
    progress: Progress
    cancelled: Cause | None
    cause: Cause | None


class SpecRow(TypedDict):
    spec: JobSpec
    """Without its environment, which many jobs share."""
    environment: str


class AllocationRow(TypedDict):
    """One attempt at one element of a job."""

    id: int
    job: int
    index: int
    attempt: int
    slot: int
    shares: list[tuple[str, int, int]]
    """Node, tasks and CPUs."""
    started: float | None
    """Null while it is queued behind another allocation in its slot."""
    ended: float | None
    cause: NotRequired[Cause]
    failure: NotRequired[Cause]
    directive: NotRequired[Directive]


class StepRow(TypedDict):
    number: int
    nodes: list[str]
    counts: list[int]
    programs: NotRequired[list[Program]]
    """Absent for the first step, which runs the job's own."""
    cwd: NotRequired[str]
    origin: NotRequired[Origin]
    announced: NotRequired[list[str]]
    """The public events about its bootstrap so far."""


class PartRow(TypedDict):
    """The tasks of one step on one node. The row is written when they have all ended, or are lost."""

    exit_codes: list[int | None]
    output: int | None


class NodeRow(TypedDict):
    name: str
    state: NodeState
    since: float
    cpus: int
    incarnation: str
    process: str


class CommandRow(TypedDict):
    time: float
    reply: dict[str, Any]


class StoredStep(TypedDict):
    launch: int
    row: StepRow
    parts: dict[int, PartRow]
