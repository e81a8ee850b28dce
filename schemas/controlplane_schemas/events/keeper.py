"""What an agent and its keepers say to each other over their Unix socket."""

from typing import Literal, NotRequired, TypedDict

from controlplane_schemas.events.fields import Seconds, Sentence, Token
from controlplane_schemas.events.nodes import Directive, PartReport, Relayed, Work


class KeeperHello(TypedDict):
    type: Literal["keeper.hello"]
    held: list[int]
    reports: list[PartReport]
    crashed: bool
    """An earlier keeper died with what it held, and no agent has accounted for that yet."""
    keeps_env: NotRequired[bool]
    """It remembers the environment of its latest work."""


class KeeperReport(TypedDict):
    type: Literal["keeper.report"]
    reports: list[PartReport]


class KeeperLog(TypedDict):
    type: Literal["keeper.log"]
    message: Sentence


class KeeperRequest(Relayed):
    type: Literal["keeper.request"]


class Network(TypedDict):
    """How peers on other machines reach this node's ranks."""

    address: str
    bind: str
    """The interface's own address. It differs if `address` is a name, or is forwarded to here."""
    interface: str | None
    chosen: bool
    """By the operator, so every library is told to keep to it."""
    ports: list[int] | None
    """The first and the last that ranks may listen on."""


class KeeperSettings(TypedDict):
    pin_to: list[int]
    """The kernel's number for each of the node's CPUs. Empty where tasks are not pinned."""
    gpus: list[str]
    """Each of the node's GPUs, as CUDA_VISIBLE_DEVICES names it."""
    cgroup: str | None
    """A cgroup v2 folder in which the keeper may make groups with memory limits."""


class KeeperOrders(TypedDict):
    type: Literal["keeper.orders"]
    settings: NotRequired[KeeperSettings]
    """They come first on each link."""
    heard: NotRequired[float]
    """When, by the monotonic clock, the node sent the last report that the manager has answered."""
    expire_output: NotRequired[Seconds]
    """Remove the output of allocations that ended longer ago than this."""
    cluster: NotRequired[Token]
    work: NotRequired[Work]
    network: NotRequired[Network]
    directives: NotRequired[list[Directive]]
    forget: NotRequired[list[int]]


class Bury(TypedDict):
    """Accounts for a crash: hold these reports in place of what the dead keeper held."""

    type: Literal["keeper.bury"]
    reports: list[PartReport]


class Ping(TypedDict):
    """Comes back once all that was sent before it has been dealt with."""

    type: Literal["keeper.ping"]
