"""Constrained field types that events share."""

from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.names import NODE_NAME, NODE_NAME_RULE


class Between(NamedTuple):
    low: float
    high: float


class Length(NamedTuple):
    low: int
    high: int


class Matches(NamedTuple):
    pattern: str
    rule: str


Natural = Annotated[int, Between(0, limits.MAX_INTEGER)]
TaskCount = Annotated[int, Between(1, limits.MAX_TASKS)]
CpuCount = Annotated[int, Between(1, limits.MAX_CPUS)]
Mebibytes = Annotated[int, Between(0, limits.MAX_MEMORY_MIB)]
GpuCount = Annotated[int, Between(0, limits.MAX_GPUS)]
Seconds = Annotated[float, Between(0, limits.MAX_SECONDS)]
SignalNumber = Annotated[int, Between(1, 64)]
Token = Annotated[str, Matches(r"[A-Za-z0-9_-]{1,64}", "must be 1 to 64 letters, digits, '_' or '-'")]
NodeName = Annotated[str, Matches(NODE_NAME, NODE_NAME_RULE)]
Name = Annotated[str, Length(1, limits.MAX_NAME_LENGTH)]
Path = Annotated[str, Matches(r"[^\0]{1,4096}", "must be 1 to 4096 characters, none of them NUL")]
Sentence = Annotated[str, Length(0, 16 * limits.KIB)]

FinalState = Literal["completed", "failed", "cancelled", "timeout", "lost"]
JobState = Literal["pending", "running", FinalState]
NodeState = Literal["up", "draining", "unreachable", "down"]
LogLevel = Literal["debug", "info", "warning", "error"]


class Cause(TypedDict):
    """Why work ended as it did."""

    state: FinalState
    reason: Token
    exit_code: Annotated[int, Between(0, 255)]
    message: Sentence
    node: NotRequired[NodeName]
    rank: NotRequired[Natural]


class Request(TypedDict):
    id: Token
    """Made by the client. A repeat carries the same id, and the reply names it."""


class Command(Request):
    expires: NotRequired[float]
    """Unix time on the manager's clock after which the command must not be applied."""


class Reply(TypedDict):
    to: Token
