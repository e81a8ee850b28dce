"""Topologies: the manager's record of each, and the commands that the device controller takes."""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas.events.definition import Definition
from controlplane_schemas.events.devices import PropertyColumns
from controlplane_schemas.events.fields import (
    Between,
    Command,
    Matches,
    Name,
    Natural,
    Path,
    Reply,
    Request,
    Seconds,
    Sentence,
    Token,
)
from controlplane_schemas.trust import Trust

TopologyName = Annotated[str, Matches(r"[^\s\0\ud800-\udfff]{1,64}", "must be 1 to 64 characters, with no space")]
Verb = Literal["up", "configure", "start", "stop", "reset", "transition", "restart", "update", "down", "set"]


class Design(TypedDict):
    definition: Definition
    matches: dict[str, str]
    """For each pattern of node names, those that match. The client works it out: a pattern can take for ever."""


class Create(Command):
    type: Literal["topology.create"]
    name: TopologyName
    group: Name | None
    design: Design
    cwd: Path
    env: dict[str, str]
    umask: Annotated[int, Between(0, 0o777)]
    overcommit: bool


class Revise(Command):
    """Place a new design, or without one the old design, on the topology's nodes that are not lost."""

    type: Literal["topology.revise"]
    job: Natural
    design: NotRequired[Design]
    dry_run: NotRequired[bool]


class Close(Command):
    type: Literal["topology.close"]
    job: Natural


class Result(TypedDict):
    ok: bool
    message: Sentence
    undelivered: dict[str, int]
    seconds: float


class Operation(TypedDict):
    id: Name
    user: Name
    verb: Verb
    deadline: float
    devices: list[int] | None
    transition: NotRequired[Name]
    goal: NotRequired[Name]
    """For `restart` and `update`: the state that the new devices are to join the others in."""
    result: NotRequired[Result]


class Note(Command):
    """The controller records an operation before it acts, and again with its result."""

    type: Literal["topology.note"]
    job: Natural
    epoch: Natural
    operation: Operation


class Register(Command):
    type: Literal["controller.register"]


class GetTopology(Request):
    type: Literal["topology.get"]
    name: TopologyName
    known: NotRequired[list[int]]
    """The job and revision whose layout the asker has."""


class ListTopologies(Request):
    type: Literal["topology.list"]


class TopologyRecord(TypedDict):
    name: str
    job: int
    allocation: int
    owner: str
    group: str | None
    revision: int
    devices: int
    operation: Operation | None
    """The latest."""


class TopologyLayout(TypedDict):
    design: Design
    overcommit: bool
    numbers: dict[str, int]
    nodes: dict[str, str]
    """Both by path."""
    next_number: int


class TopologyFound(Reply):
    type: Literal["reply.topology"]
    record: TopologyRecord
    live: bool
    lost: list[str]
    layout: TopologyLayout | None
    trust: Trust


class TopologyList(Reply):
    type: Literal["reply.topologies"]
    records: list[TopologyRecord]
    trust: Trust


class ToController(Request):
    name: TopologyName


class Drive(ToController, Command):
    """Answered with `working` now and then, until it has a result."""

    type: Literal["topo.drive"]
    verb: Verb
    timeout: Seconds
    devices: list[int] | None
    transition: NotRequired[Name]
    design: NotRequired[Design]
    revision: NotRequired[Natural]
    """For `update`: the one that its plan was made for."""
    properties: NotRequired[dict[str, str]]


class AskState(ToController):
    type: Literal["topo.state"]


class AskPlan(ToController):
    type: Literal["topo.plan"]
    design: Design


class AskProperties(ToController):
    type: Literal["topo.get"]
    devices: list[int] | None
    key: Name | None


class Watch(ToController):
    type: Literal["topo.watch"]
    stream: NotRequired[Token]
    after: NotRequired[Natural]


class StateReply(Reply):
    type: Literal["reply.state"]
    record: TopologyRecord
    state: str
    numbers: list[int]
    paths: list[str]
    nodes: list[str]
    states: list[str]
    ignored: list[int]
    reasons: dict[str, str]
    result: Result | None


class PlanReply(Reply):
    type: Literal["reply.plan"]
    revision: int
    added: list[str]
    removed: list[str]
    changed: list[str]


class PropertiesReply(Reply, PropertyColumns):
    type: Literal["reply.properties"]
    paths: dict[str, str]


class Changes(Reply):
    """With a new `stream`, they begin with every device's present state."""

    type: Literal["reply.changes"]
    stream: Token
    after: int
    paths: list[str]
    last: list[str]
    current: list[str]
    seq: list[int]
    reasons: list[str]
    ended: bool
