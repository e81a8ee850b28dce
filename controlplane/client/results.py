"""What the Client returns."""

from collections.abc import Callable, Mapping
from functools import cache
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeVar

from controlplane_schemas.names import job_label


class Job(NamedTuple):
    id: int
    element: int | None
    """The index, where one element of an array was asked for."""
    name: str
    owner: str
    state: Literal["pending", "running", "completed", "failed", "cancelled", "timeout", "lost"]
    exit_code: int | None
    reason: str
    """A stable code for why it waits or how it ended. `message` says the same in words."""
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

    @property
    def label(self) -> str:
        return job_label(self.id, self.element)


class Task(NamedTuple):
    step: int
    rank: int
    node: str
    exit_code: int | None


class JobStep(NamedTuple):
    """One that was started inside the job, with `srun`, `mpiexec` or `cplane run`."""

    step: int
    name: str
    command: list[str] | None
    """Its first 500 characters. Only the owner and admins see it, and `message`."""
    state: Literal["pending", "running", "completed", "failed", "cancelled", "timeout", "lost"]
    exit_code: int | None
    message: str
    ntasks: int
    nodes: list[str]
    started: float | None
    ended: float | None


class JobDetail(NamedTuple):
    job: Job
    spec: dict[str, Any] | None
    """What was asked for, without the environment; for an element also its `line`. Only the owner and admins see it."""
    tasks: list[Task]
    expected_start: float | None
    """For a pending job, where the time limits of those before it allow an estimate."""
    cpu_seconds: float | None
    peak_mib: int | None
    cause: dict[str, Any] | None
    """The first thing that went wrong: `reason`, `message`, `exit_code`, and where known `node` and `rank`."""
    stderr_tail: str
    steps: list[JobStep]
    """Like `tasks`, it leaves out the earlier ones of very many."""


class Failure(NamedTuple):
    """An element of an array that did not complete."""

    element: int
    state: Literal["failed", "cancelled", "timeout", "lost"]
    exit_code: int
    reason: str
    message: str
    line: str | None
    """Its own, if the job was submitted with `each_line`."""


class Output(NamedTuple):
    """Bytes that one task wrote. They may begin or end within a line."""

    element: int | None
    step: int
    rank: int
    stream: Literal["stdout", "stderr"]
    data: bytes


class Completed(NamedTuple):
    job: Job
    stdout: bytes
    stderr: bytes

    @property
    def exit_code(self) -> int:
        assert self.job.exit_code is not None
        return self.job.exit_code


class Node(NamedTuple):
    name: str
    state: str
    cpus: int
    cpus_used: int
    memory_mib: int
    memory_used_mib: int
    gpus: int
    gpus_used: int
    labels: list[str]
    reservation: str | None
    drain_reason: str | None
    since: float


class Reservation(NamedTuple):
    name: str
    nodes: list[str]
    users: list[str]
    since: float
    until: float | None


class Status(NamedTuple):
    cluster: str
    epoch: int
    manager: str
    since: float
    journal_seq: int
    policy: str
    components: list[dict[str, Any]]
    """Each daemon of the head: `kind`, `host`, `role`, `since`, and `health`, which is "ok" or says what is wrong."""
    nodes: dict[str, int]
    cpus: int
    cpus_used: int
    memory_mib: int
    memory_used_mib: int
    gpus: int
    gpus_used: int
    jobs: dict[str, int]
    invalid_events: int


class ClusterEvent(NamedTuple):
    seq: int
    time: float
    type: str
    details: dict[str, Any]

    @classmethod
    def of(cls, notice: dict[str, Any]) -> "ClusterEvent":
        return cls(notice.pop("seq"), notice.pop("time"), notice.pop("type"), notice)


_Result = TypeVar("_Result", Failure, Job, JobStep, Node, Reservation, Status)


@cache
def _picker(fields: tuple[str, ...]) -> Callable[[Mapping[str, Any]], Any]:
    return itemgetter(*("index" if name == "element" else name for name in fields))


def build(kind: type[_Result], view: Mapping[str, Any]) -> _Result:
    """Fields that a newer cluster adds are left out."""
    return kind._make(_picker(kind._fields)(view))
