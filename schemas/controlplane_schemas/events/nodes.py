"""What the manager and the agents say to each other.

A session starts with the agent's whole inventory and the manager's whole set of orders for it. Both sides then
number their changes, and a gap on either side starts a new session.
"""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.events.calls import Call, CallAnswer, Caller, Changes, Extent
from controlplane_schemas.events.fields import (
    Between,
    Cause,
    CpuCount,
    GpuCount,
    Length,
    LogLevel,
    Mebibytes,
    Name,
    Natural,
    NodeName,
    Path,
    Seconds,
    Sentence,
    SignalNumber,
    Token,
)
from controlplane_schemas.events.jobs import JobSpec, Programs
from controlplane_schemas.events.members import Assignment
from controlplane_schemas.trust import Trust


class Directive(TypedDict):
    """All that is wanted of a launch beyond running it. Safe to repeat."""

    launch: Natural
    recall: NotRequired[bool]
    """Give it back unless it has started."""
    stop: NotRequired[SignalNumber]
    grace: NotRequired[Seconds]
    signal_count: NotRequired[Natural]
    signals: NotRequired[list[int]]
    """The latest of the `signal_count` signals sent so far."""
    revision: NotRequired[Natural]
    """Of its devices, if it is a topology."""
    assignment: NotRequired[Assignment]
    answer: NotRequired[CallAnswer]


class Spawn(TypedDict):
    """A rank's request for a new step."""

    number: Natural
    """Counts the requests of one part."""
    rank: Natural
    programs: Programs
    cwd: NotRequired[Path]
    keys: dict[str, str]
    """What the new step's key store starts with."""


class Origin(TypedDict):
    """Where a spawned step came from. The node that asked for it is the first of its own."""

    launch: Natural
    number: Natural
    step: Natural
    rank: Natural
    keys: dict[str, str]
    job_nodes: list[str]
    earlier: list[int]
    """For each of its nodes, how many ranks the job has had there before."""
    time_left: NotRequired[Seconds]


class Launch(TypedDict):
    """One step of one allocation. A node runs the part of it that `nodes` and `counts` give it.

    A batch script's counts are 1 for the first node and 0 for the others, which only hold the allocation.
    """

    id: Natural
    allocation: Natural
    slot: Natural
    """Allocations that share a slot run one after another."""
    index: NotRequired[Natural]
    step: NotRequired[Natural]
    attempt: NotRequired[Natural]
    nodes: list[str]
    counts: list[int]
    origin: NotRequired[Origin]
    caller: NotRequired[Caller]
    changes: NotRequired[Changes]
    extent: NotRequired[Extent]
    """In a batch job, and for any step that has a caller."""
    topology: NotRequired[bool]
    cpu_ids: NotRequired[list[int]]
    """The allocation's on this node, counted from 0 among those that the node offers. Absent if it is overcommitted."""
    gpu_ids: NotRequired[list[int]]
    line: NotRequired[str]
    lifeline: NotRequired[Seconds]
    """It may be run again elsewhere, so it must end if the manager has not been heard for this long."""
    directive: NotRequired[Directive]


class Work(TypedDict):
    job: Natural
    owner: Name
    spec: JobSpec
    """For a receiver that `keeps_env`, it leaves out `env` if that is the same as in the work before."""
    launches: list[Launch]


class Leaver(TypedDict):
    rank: Natural
    fences: Natural
    """How many fences it entered before it ended."""


class PartReport(TypedDict):
    """Everything that a node knows about its part of a launch. Safe to repeat."""

    launch: Natural
    state: Literal["running", "ended", "returned"]
    cause: NotRequired[Cause]
    """What ends the whole job."""
    failure: NotRequired[Cause]
    """The first rank to fail in a job that keeps going."""
    left: NotRequired[Leaver]
    waiting: NotRequired[Natural]
    """The number of the latest fence in which ranks have had to wait."""
    awaited: NotRequired[list[str]]
    """From a fence's root: some of the nodes that it has long been waiting for."""
    bootstrap: NotRequired[Literal["initialized", "finalized"]]
    spawns: NotRequired[list[Spawn]]
    """Those whose step has not arrived yet."""
    calls: NotRequired[list[Call]]
    exit_codes: NotRequired[Annotated[list[int | None], Length(0, limits.MAX_TASKS)]]
    elapsed: NotRequired[Seconds]
    cpu_seconds: NotRequired[Annotated[float, Between(0, limits.MAX_INTEGER)]]
    peak_mib: NotRequired[Natural]
    """Of the task that used most, or of the whole part if its limit is for the node."""
    stderr_tail: NotRequired[Sentence]
    """With a cause or failure: the last lines from the rank that it names, or from any if it names none."""
    output: NotRequired[Natural | None]
    """Where the allocation's spool on this node ends: 0 if absent, and null if that is not known."""


Closing = Literal["drain", "evict"]
"""The node is about to stop, and its tasks with it: give it no more, or end those that it has."""


class FromManager(TypedDict):
    cluster: Token
    epoch: Natural


class Hello(TypedDict):
    type: Literal["node.hello"]
    node: NodeName
    session: Token
    process: Token
    """Changes with each start of the agent."""
    incarnation: Token
    """Changes whenever the node may have forgotten a launch that it was given."""
    cluster: Token | None
    """The cluster that the held launches belong to."""
    served: NotRequired[FromManager]
    """The last leader that it took orders from."""
    ticket: NotRequired[Token]
    """The manager's latest. Each is good for one hello."""
    clock: NotRequired[float]
    cpus: CpuCount
    memory_mib: NotRequired[Mebibytes]
    gpus: NotRequired[GpuCount]
    labels: NotRequired[Annotated[list[str], Length(0, 256)]]
    """Each is NAME or NAME=VALUE."""
    closing: NotRequired[Closing]
    keeps_env: NotRequired[bool]
    """It remembers the environment of its latest work."""
    held: list[int]
    reports: list[PartReport]


class Report(TypedDict):
    """Changes since the last report. With none, it is the heartbeat."""

    type: Literal["node.report"]
    node: NodeName
    session: Token
    seq: Natural
    applied: Natural
    """The number of the last orders taken."""
    clock: NotRequired[float]
    """The node's monotonic clock, for the manager to send back."""
    reports: NotRequired[list[PartReport]]
    invalid: NotRequired[Natural]
    leaving: NotRequired[bool]
    closing: NotRequired[Closing]
    log_level: NotRequired[LogLevel]
    """Absent for info."""


class Relayed(TypedDict):
    launch: Natural
    connection: Natural
    data: bytes
    """A whole message of requests, or of replies."""


class NodeRequest(Relayed):
    """What a task of a launch on this node asks, as its job's owner."""

    type: Literal["node.request"]
    node: NodeName


class NodeAnswer(FromManager, Relayed):
    type: Literal["node.answer"]


class Welcome(FromManager):
    type: Literal["node.welcome"]
    session: Token
    trust: Trust
    ticket: NotRequired[Token]


class Rejected(FromManager):
    type: Literal["node.rejected"]
    session: Token
    message: Sentence


class Resync(FromManager):
    """Start a new session. Without `session` it is a new leader's call to every node."""

    type: Literal["node.resync"]
    ticket: NotRequired[Token]
    session: NotRequired[Token]


class Reserved(TypedDict):
    name: Name
    users: list[str]


class Orders(FromManager):
    type: Literal["node.orders"]
    session: Token
    seq: Natural
    heard: NotRequired[float]
    """The `clock` of the node's latest report. Lifelines count from it, so no delay of these orders extends them."""
    work: NotRequired[Work]
    directives: NotRequired[list[Directive]]
    forget: NotRequired[list[int]]
    """Launches whose end the manager has recorded."""
    reservation: NotRequired[Reserved | None]
    """The one that this node is in. It comes with each change, and at the start of a session if there is one."""
    log_level: NotRequired[LogLevel]
