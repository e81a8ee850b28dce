"""The cluster as a whole: its nodes, its health, its public events and its journal."""

from typing import Literal, NotRequired, TypedDict

from controlplane_schemas.events.fields import (
    Command,
    JobState,
    Natural,
    NodeName,
    NodeState,
    Reply,
    Request,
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


class NodeView(TypedDict):
    name: str
    state: NodeState
    cpus: int
    cpus_used: int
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
    nodes: dict[str, int]
    cpus: int
    cpus_used: int
    jobs: dict[str, int]
    invalid_events: int


class Status(Reply):
    type: Literal["reply.status"]
    status: StatusView


NoticeType = Literal[
    "job.submitted",
    "job.started",
    "job.requeued",
    "job.ended",
    "job.element_failed",
    "step.init",
    "step.finalize",
    "step.abort",
    "topology.command",
    "topology.done",
    "topology.failed",
    "controller.boot",
    "node.boot",
    "node.up",
    "node.unreachable",
    "node.shutdown",
    "node.removed",
    "manager.boot",
    "manager.shutdown",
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
    host: str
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


class JournalMarker(TypedDict):
    """A new leader's first message. Entries of any other term that follow it are void."""

    type: Literal["journal.marker"]
    term: Token


class JournalEntry(TypedDict):
    """One piece of an entry. The pieces' data, joined, is a JSON list of [table, key, row or null]."""

    type: Literal["journal.entry"]
    cluster: Token
    term: Token
    epoch: Natural
    seq: Natural
    piece: Natural
    pieces: Natural
    data: bytes
