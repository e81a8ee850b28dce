"""Additions to a running replay, which the manager passes on, and the history from which a workload is exported."""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas.events.fields import (
    FinalState,
    Length,
    Matches,
    Name,
    Natural,
    Path,
    Reply,
    Request,
    Sentence,
    Token,
)

WORKLOAD_NAME = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,63}"
WORKLOAD_NAME_RULE = "must be 1 to 64 letters, digits, '.', '_' or '-', and start with neither '.' nor '-'"
MAX_WORKLOADS = 1000
MAX_FAULTS_SENT = 100

WorkloadName = Annotated[str, Matches(WORKLOAD_NAME, WORKLOAD_NAME_RULE)]


class AddToReplay(Request):
    """Answered once the replay has checked it. A repeat adds nothing."""

    type: Literal["workload.add"]
    workload: WorkloadName
    """It is created if the replay has none of that name."""
    replay: NotRequired[WorkloadName]
    """A workload that the replay has. By default `workload`, or else the sender's only replay."""
    owner: NotRequired[Name]
    """Whose replay, if several users have one that fits."""
    source: NotRequired[Path]
    """The file's path. Faults name it, and traces are looked for beside it."""
    data: bytes
    """Batsim JSON or SWF, plain or gzipped."""


class Verdict(TypedDict):
    addition: Natural
    jobs: Natural
    profiles: Natural
    """Both count those that were new."""
    faults: Annotated[list[Sentence], Length(0, MAX_FAULTS_SENT + 1)]
    """If there is any, nothing was added."""


class Added(Reply):
    type: Literal["reply.added"]
    verdict: Verdict


class PollReplay(Request):
    """A replay makes itself known, and asks for the next addition. It is held while there is none."""

    type: Literal["workload.poll"]
    replay: Token
    workloads: Annotated[list[WorkloadName], Length(0, MAX_WORKLOADS)]
    verdict: NotRequired[Verdict]
    """On the last addition."""
    over: NotRequired[bool]


class NextAddition(Reply):
    """With only `to` if there is none."""

    type: Literal["reply.addition"]
    addition: NotRequired[Natural]
    workload: NotRequired[WorkloadName]
    source: NotRequired[Path]
    data: NotRequired[bytes]


class ReadHistory(Request):
    type: Literal["history.read"]
    since: NotRequired[float]
    until: NotRequired[float]
    """As in `job.list`."""
    after_job: NotRequired[Natural]
    after_allocation: NotRequired[Natural]
    """Of the job that follows `after_job`."""


class Run(TypedDict):
    """One attempt that has ended. Anyone may see it, so it has nothing of the job's arguments or environment."""

    job: int
    index: int | None
    attempt: int
    name: str
    owner: str
    job_class: str
    cpus: int
    time_limit: float | None
    eligible: float
    """When it was submitted, or if later, when the attempt before it and the jobs that it depends on had ended."""
    started: float
    ended: float
    state: FinalState
    exit_code: int


class HistoryPage(Reply):
    type: Literal["reply.history"]
    runs: list[Run]
    left_out: dict[str, int]
    """By the reason."""
    after_job: int
    after_allocation: int
    more: bool
