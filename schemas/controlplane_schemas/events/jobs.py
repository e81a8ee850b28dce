"""Commands and queries about jobs, and their replies."""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.events.fields import (
    Between,
    Cause,
    Command,
    CpuCount,
    GpuCount,
    JobState,
    Length,
    Mebibytes,
    Name,
    Natural,
    NodeName,
    Path,
    Reply,
    Request,
    Seconds,
    SignalNumber,
    TaskCount,
    Token,
)


class Program(TypedDict):
    argv: Annotated[list[str], Length(1, limits.MAX_COMMAND_BYTES)]
    tasks: TaskCount


Programs = Annotated[list[Program], Length(1, limits.MAX_PROGRAMS)]


class Dependency(TypedDict):
    when: Literal["afterok", "afternotok", "afterany"]
    job: Natural
    index: NotRequired[Natural | None]


class MemoryLimit(TypedDict):
    mib: Natural
    per: Literal["task", "node"]


class Batch(TypedDict):
    script: Annotated[str, Length(0, limits.MAX_SCRIPT_BYTES)]
    """It runs once, on the first node, with the first program's arguments. That program's tasks are only room."""
    variables: dict[str, str]
    """The `SLURM_*` variables that repeat what was asked for."""
    fills: bool
    """It gave no number of tasks, so it has room for as many as its CPUs allow."""


class Forewarning(TypedDict):
    signal: SignalNumber
    seconds: Seconds
    """Before the time limit."""
    script: bool
    """For the batch script's own process, and not for its steps."""


class Window(TypedDict):
    rows: Annotated[int, Between(0, 65535)]
    columns: Annotated[int, Between(0, 65535)]


class JobSpec(TypedDict):
    programs: Programs
    cwd: Path
    env: NotRequired[dict[str, str]]
    umask: NotRequired[Annotated[int, Between(0, 0o777)]]
    name: NotRequired[Name]
    cpus_per_task: NotRequired[CpuCount]
    memory_per_task: NotRequired[Mebibytes]
    memory_per_node: NotRequired[Mebibytes]
    memory_limit: NotRequired[MemoryLimit]
    """The manager sets it, and rounds the request up to whole shares."""
    gpus: NotRequired[GpuCount]
    gpus_per_node: NotRequired[GpuCount]
    gpus_per_task: NotRequired[GpuCount]
    constraint: NotRequired[Annotated[list[str], Length(1, 64)]]
    """Labels that each node must have. One entry may give alternatives, with `|` between them."""
    job_class: NotRequired[Name]
    reservation: NotRequired[Name]
    dependencies: NotRequired[Annotated[list[Dependency], Length(1, limits.MAX_DEPENDENCIES)]]
    held: NotRequired[bool]
    retries: NotRequired[Annotated[int, Between(0, limits.MAX_RETRIES)]]
    service: NotRequired[bool]
    lines: NotRequired[Annotated[list[str], Length(1, limits.MAX_COMMAND_BYTES)]]
    """Element i of the array gets line i, counted from 1."""
    nodes: NotRequired[Annotated[int, Between(1, limits.MAX_NODES)]]
    tasks_per_node: NotRequired[TaskCount]
    nodelist: NotRequired[Annotated[list[NodeName], Length(1, limits.MAX_NODES)]]
    exclusive: NotRequired[bool]
    overcommit: NotRequired[bool]
    distribution: NotRequired[Literal["block", "cyclic"]]
    routing: NotRequired[Literal["direct", "debruijn"]]
    """How its nodes reach each other. By default, that follows from their number."""
    time_limit: NotRequired[Seconds]
    array: NotRequired[Annotated[str, Length(1, limits.MIB)]]
    output: NotRequired[Path]
    error: NotRequired[Path]
    keep_going: NotRequired[bool]
    attached: NotRequired[bool]
    """A client reads the output as it comes, and the job is slowed to its pace."""
    stdin: NotRequired[bool]
    """Rank 0 reads what `input.write` sends, instead of /dev/null."""
    broadcast: NotRequired[bool]
    """In a step with a caller: every rank reads that input."""
    terminal: NotRequired[Window]
    """Rank 0's three streams are a terminal of this size."""
    input: NotRequired[Path]
    """Each task reads this file."""
    append: NotRequired[bool]
    """Its output files are not emptied first."""
    batch: NotRequired[Batch]
    warning: NotRequired[Forewarning]
    partition: NotRequired[Annotated[list[Name], Length(1, 64)]]
    """Classes or labels, any of which will do. The manager turns it into a class or a constraint."""
    exclude: NotRequired[Annotated[list[NodeName], Length(1, limits.MAX_NODES)]]
    most_nodes: NotRequired[Annotated[int, Between(1, limits.MAX_NODES)]]
    """The manager raises `nodes` as far as this, if fewer could never hold the job."""
    singleton: NotRequired[bool]
    """The manager makes it depend on its owner's other jobs of the same name."""
    no_requeue: NotRequired[bool]
    """If it is preempted, it does not start again."""


class Target(TypedDict):
    job: Natural
    index: NotRequired[Natural | None]
    """One element of an array."""


class Submit(Command):
    type: Literal["job.submit"]
    spec: JobSpec


class SubmitMany(Command):
    """If the command as a whole is valid, each job is accepted or refused by itself."""

    type: Literal["job.submit_many"]
    specs: Annotated[list[JobSpec], Length(1, limits.MAX_JOBS_A_COMMAND)]
    env: NotRequired[dict[str, str]]
    """For those that have none of their own."""


class Cancel(Command, Target):
    type: Literal["job.cancel"]
    signal: NotRequired[SignalNumber]
    """What the tasks get first; SIGTERM by default. SIGKILL follows after a grace period."""


class Signal(Command, Target):
    type: Literal["job.signal"]
    signal: SignalNumber


class Hold(Command):
    type: Literal["job.hold", "job.release"]
    job: Natural


class Rerun(Command, Target):
    type: Literal["job.rerun"]
    failed: bool
    """Only what did not complete."""
    force: NotRequired[bool]
    """Even if a lost task may still be alive."""
    time_limit: NotRequired[Seconds]
    memory_per_node: NotRequired[Mebibytes]
    """Each takes the place of what the job had, and 0 means no limit."""


class Accepted(Reply):
    """The command is durable."""

    type: Literal["reply.accepted"]
    job: NotRequired[Natural]


class Objection(TypedDict):
    code: Token
    message: str


class Submitted(Reply):
    """The jobs are durable."""

    type: Literal["reply.submitted"]
    jobs: list[int | None]
    """For each spec its job, or null if it was refused."""
    refusal: NotRequired[Objection]
    """Of the first that was."""


class Wait(Request, Target):
    """Answered when the job has ended, or else after `HOLD_SECONDS`."""

    type: Literal["job.wait"]
    hold: NotRequired[bool]
    """With false, it is answered at once."""


class Show(Request, Target):
    type: Literal["job.show"]


class ListFailures(Request):
    """The elements of an array whose last attempt did not complete. Only its owner and admins may ask."""

    type: Literal["job.failures"]
    job: Natural
    after: NotRequired[Natural]


class ListJobs(Request):
    type: Literal["job.list"]
    after: NotRequired[Natural]
    newest_first: NotRequired[bool]
    """Then a page has the ids below `after`, or for 0 the highest."""
    limit: NotRequired[Annotated[int, Between(1, limits.MAX_INTEGER)]]
    """A page may have fewer."""
    ended: NotRequired[bool]
    """Include jobs that have ended."""
    own: NotRequired[bool]
    owner: NotRequired[Name]
    name: NotRequired[Name]
    states: NotRequired[list[JobState]]
    since: NotRequired[float]
    until: NotRequired[float]
    """Jobs that existed, and had not ended, at some time between these."""


class JobView(TypedDict):
    id: int
    index: int | None
    name: str
    owner: str
    state: JobState
    exit_code: int | None
    reason: str
    message: str
    nodes: list[str]
    attempt: int
    ntasks: int
    memory_limit_mib: int | None
    submitted: float
    started: float | None
    ended: float | None
    elements: dict[str, int] | None
    """For an array, how many elements are in each state."""


class TaskGroup(TypedDict):
    """The tasks of one step on one node."""

    step: int
    node: str
    ranks: list[int]
    exit_codes: list[int | None]


class StepView(TypedDict):
    """A step that was started inside the job."""

    step: int
    name: str
    command: list[str] | None
    """Only for the owner and admins, as is `message`."""
    state: JobState
    exit_code: int | None
    message: str
    ntasks: int
    nodes: list[str]
    started: float | None
    ended: float | None


class JobStatus(Reply):
    type: Literal["reply.job"]
    job: JobView


class JobDetail(Reply):
    type: Literal["reply.detail"]
    job: JobView
    spec: JobSpec | None
    """Without the environment, and only for the owner and admins."""
    tasks: list[TaskGroup]
    steps: list[StepView]
    """Like `tasks`, it leaves out the earlier ones of very many."""
    expected_start: float | None
    cpu_seconds: float | None
    peak_mib: int | None
    cause: Cause | None
    """The first, of the latest attempt that has one."""
    stderr_tail: str
    line: NotRequired[str]
    """The element's, in a job that has `lines`."""


class FailureView(TypedDict):
    index: int
    state: JobState
    exit_code: int
    reason: str
    message: str
    line: str | None


class FailurePage(Reply):
    """A page looks at a bounded part of the array, so it may be empty."""

    type: Literal["reply.failures"]
    failures: list[FailureView]
    after: int
    more: bool


class JobPage(Reply):
    type: Literal["reply.jobs"]
    jobs: list[JobView]
    after: int
    more: bool
