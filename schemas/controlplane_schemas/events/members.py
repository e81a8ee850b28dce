"""The devices of a topology, one by one: what a definition expands to."""

from typing import Annotated, Literal, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.events.fields import Between, Length, Matches, Natural

DevicePath = Annotated[str, Matches(r"[^\s\0]{1,256}", "must be 1 to 256 characters, with no space")]
ChannelName = Annotated[str, Matches(r"[A-Za-z0-9_#\[\]-]{1,64}", "must be 1 to 64 letters, digits or -_[]#")]
SocketType = Literal["push", "pull", "pub", "sub", "xpub", "xsub", "req", "rep", "dealer", "router", "pair"]
SENDING = ("push", "pub", "xpub", "req", "dealer")
RECEIVING = ("pull", "sub", "xsub", "rep", "router")
Kind = Literal["python", "fairmq", "process"]


class Socket(TypedDict):
    """One sub-channel."""

    channel: ChannelName
    index: Natural
    type: SocketType
    automatic: bool
    """It binds a TCP port that its node chooses."""
    bind: list[str]
    """Endpoints that the file gives. `tcp://*:PORT` is published under the node's address."""
    connect: list[str]
    """Endpoints that the file gives."""
    peers: list[str]
    """The binding sockets that it looks up and connects to, each as "PATH CHANNEL INDEX"."""
    link: str
    """The same for all sockets between which messages can pass, directly or through a shared peer."""
    options: dict[str, str]
    """By FairMQ's names, such as sndBufSize."""


class Member(TypedDict):
    path: DevicePath
    kind: Kind
    argv: Annotated[list[str], Length(1, limits.MAX_COMMAND_BYTES)]
    env: dict[str, str]
    properties: dict[str, str]
    sockets: list[Socket]
    """Those of one channel are together, by index."""
    cpus: Annotated[int, Between(0, limits.MAX_CPUS)]
    expendable: bool
    unit: str
    """Members of one unit run on one node and fail together: the path of a collection's instance, or else `path`."""
    family: str
    """The same for all instances of one unit."""
    minimum: Natural | None
    """How many units of its family must be healthy; null for all."""
    per_node: Natural | None
    """How many units of its family one node may have."""
    node: str | None
    """A regular expression that its node's whole name must match."""


class Placed(Member):
    number: Natural
    """Stays with its path for the topology's life. Its output is that of the step with this number."""
    peer_nodes: dict[str, str]
    """For the path of each of its peers, that one's node."""


class Assignment(TypedDict):
    """All that one node runs of a topology."""

    revision: Natural
    members: list[Placed]
