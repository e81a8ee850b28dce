"""The rows of the store. Their JSON is the stored format, and the journal's."""

from typing import Any, NotRequired, TypedDict

from controlplane_schemas.events.calls import Caller, Changes, StepRequest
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
    "strays": ("name",),
    "reservations": ("name",),
    "components": ("name",),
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
    unknown_launches: NotRequired[list[int]]
    """After a forced takeover: the range of those that may have been given out unrecorded."""


class Roster(TypedDict):
    """The stores that commit each entry before it is acted on."""

    leader: str
    members: dict[str, str]
    """Each with its host. The leader is one."""
    retired: bool
    """This is the leader's last entry, so any store that has it has everything."""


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
    attempts: NotRequired[dict[str, tuple[int, int]]]
    """By index, for those that have been requeued: the number of the present attempt, and the failures before it."""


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
    closed: NotRequired[Cause]
    """Why nothing more of it may start."""
    attempt: NotRequired[int]
    culprit: NotRequired[int]
    """The allocation that the cause came from, or while it waits to run again, the last."""
    memory_limit_mib: NotRequired[int]
    cpu_seconds: NotRequired[float]
    peak_mib: NotRequired[int]
    held_by: NotRequired[str]
    may_have_run: NotRequired[bool]
    """It is held because history is missing."""
    cool_off: NotRequired[float]
    """Seconds to wait, until the lost attempts of the elements that are `cooling` have surely ended."""
    cooling: NotRequired[list[int]]
    not_before: NotRequired[float]
    ends: NotRequired[list[float]]
    """Of a service: when it has lately ended."""
    is_topology: NotRequired[bool]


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
    shares: list[tuple[str, int, int, int, int]]
    """Node, tasks, CPUs, MiB and GPUs."""
    seating: NotRequired[dict[str, tuple[list[int], list[int]]]]
    """Until it ends: by node, the numbers of its CPUs and GPUs."""
    started: float | None
    """Null while it is queued behind another allocation in its slot."""
    ended: float | None
    cause: NotRequired[Cause]
    failure: NotRequired[Cause]
    directive: NotRequired[Directive]
    final: NotRequired[bool]
    """Its element has been cancelled, or may still be running, so it gets no other attempt."""
    is_retried: NotRequired[bool]
    lifeline: NotRequired[float]
    stderr_tail: NotRequired[str]
    cpu_seconds: NotRequired[float]
    peak_mib: NotRequired[int]


class CallRow(TypedDict):
    """What is known of a step that one of the job's processes asked for."""

    parent: int
    """The launch that asked."""
    caller: Caller
    name: str
    command: list[str]
    """Its beginning, if it is long."""
    tasks: int
    distribution: str
    started: float | None
    ended: float | None
    request: NotRequired[StepRequest]
    """Until it ends."""
    shares: NotRequired[list[tuple[str, int, int, int, int]]]
    """What it keeps from other steps."""
    seating: NotRequired[dict[str, tuple[list[int], list[int]]]]
    cause: NotRequired[Cause]
    failure: NotRequired[Cause]
    stop: NotRequired[tuple[int, float]]
    """A signal, and the grace after it."""
    silent: NotRequired[list[str]]
    """The nodes that never ran their part, or lost it."""


class StepRow(TypedDict):
    number: int
    nodes: list[str]
    counts: list[int]
    programs: NotRequired[list[Program]]
    """Absent for the first step, which runs the job's own."""
    cwd: NotRequired[str]
    origin: NotRequired[Origin]
    call: NotRequired[CallRow]
    """A call has no nodes while it waits."""
    changes: NotRequired[Changes]
    signals_before: NotRequired[int]
    """How many the job had been sent when this step started."""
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
    memory_mib: NotRequired[int]
    gpus: NotRequired[int]
    labels: NotRequired[list[str]]
    drained: NotRequired[str]
    """By whom, and why."""


class StrayRow(TypedDict):
    """Launches that were given up, and that their node may still be running."""

    node: str
    jobs: list[tuple[int, int]]
    """Launch and job."""


class ComponentRow(TypedDict):
    process: str
    kind: str
    host: str
    role: str
    since: float


class CommandRow(TypedDict):
    time: float
    reply: dict[str, Any]


class StoredStep(TypedDict):
    launch: int
    row: StepRow
    parts: dict[int, PartRow]
