"""The cluster as a whole: its nodes, its health and its public events."""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.events.fields import (
    Between,
    Command,
    JobState,
    Length,
    LogLevel,
    Name,
    Natural,
    NodeName,
    NodeState,
    Reply,
    Request,
    Seconds,
    Sentence,
    Token,
)


class Error(TypedDict):
    type: Literal["reply.error"]
    to: Token | None
    """Null if the request was too damaged to have an id."""
    code: Token
    message: str
    time: NotRequired[float]
    """With the code `expired`: the manager's clock."""


class ListNodes(Request):
    type: Literal["node.list"]


class RemoveNode(Command):
    type: Literal["node.remove"]
    node: NodeName


class DrainNode(Command):
    type: Literal["node.drain", "node.resume"]
    node: NodeName
    reason: NotRequired[Name]


class CreateReservation(Command):
    type: Literal["reservation.create"]
    name: Token
    users: list[Name]
    nodes: NotRequired[Annotated[int, Between(1, limits.MAX_NODES)]]
    nodelist: NotRequired[Annotated[list[NodeName], Length(1, limits.MAX_NODES)]]
    duration: NotRequired[Seconds]


class DeleteReservation(Command):
    type: Literal["reservation.delete"]
    name: Token


class ListReservations(Request):
    type: Literal["reservation.list"]


class Reservation(TypedDict):
    name: str
    nodes: list[str]
    users: list[str]
    since: float
    until: float | None


class ReservationList(Reply):
    type: Literal["reply.reservations"]
    reservations: list[Reservation]


class ComponentHeartbeat(Request):
    """Answered with the log level that it is to have."""

    type: Literal["component.heartbeat"]
    process: Token
    kind: Literal["manager", "controller", "gateway"]
    host: Name
    role: Literal["leader", "standby", "serving"]
    log_level: LogLevel
    leaving: bool
    has_led: NotRequired[bool]
    trouble: NotRequired[Sentence]


class AskLogLevel(Request):
    type: Literal["log.level"]
    component: Name
    level: NotRequired[LogLevel]


class LogLevelReply(Reply):
    type: Literal["reply.log_level"]
    level: LogLevel


class ComponentView(TypedDict):
    kind: str
    host: str
    role: str
    since: float
    health: str
    """`ok`, or what is wrong."""


class NodeView(TypedDict):
    name: str
    state: NodeState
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


class NodeList(Reply):
    type: Literal["reply.nodes"]
    nodes: list[NodeView]


class AskStatus(Request):
    type: Literal["cluster.status"]


class StatusView(TypedDict):
    cluster: str
    epoch: int
    manager: str
    since: float
    journal_seq: int
    policy: str
    components: list[ComponentView]
    nodes: dict[str, int]
    cpus: int
    cpus_used: int
    memory_mib: int
    memory_used_mib: int
    gpus: int
    gpus_used: int
    jobs: dict[str, int]
    invalid_events: int


class Status(Reply):
    type: Literal["reply.status"]
    status: StatusView


NoticeType = Literal[
    "job.submitted",
    "job.started",
    "job.requeued",
    "job.held",
    "job.released",
    "job.ended",
    "job.element_failed",
    "step.init",
    "step.finalize",
    "step.abort",
    "topology.command",
    "topology.done",
    "topology.failed",
    "node.boot",
    "node.up",
    "node.unreachable",
    "node.shutdown",
    "node.removed",
    "node.drain_set",
    "node.drain_lifted",
    "reservation.created",
    "reservation.ended",
    "manager.boot",
    "manager.role",
    "manager.shutdown",
    "manager.lost",
    "controller.boot",
    "controller.role",
    "controller.shutdown",
    "controller.lost",
    "gateway.boot",
    "gateway.shutdown",
    "gateway.lost",
]


class NoticeDetails(TypedDict, total=False):
    job: int
    index: int
    step: int
    rank: int
    owner: str
    topology: str
    command: str
    user: str
    state: JobState
    reason: str
    exit_code: int
    node: str
    reservation: str
    host: str
    role: str
    epoch: int


class Notice(NoticeDetails):
    """A public event. It carries no environment, arguments or output."""

    type: NoticeType
    seq: int
    time: float


class ReadNotices(Request):
    type: Literal["events.read"]
    after: NotRequired[Natural]
    last: NotRequired[Natural]
    """Start this many events before the end, instead of at `after`."""
    job: NotRequired[Natural]
    hold: NotRequired[bool]


class NoticePage(Reply):
    type: Literal["reply.events"]
    events: list[Notice]
    after: int
    more: bool
