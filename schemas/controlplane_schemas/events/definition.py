"""A topology as it is sent and stored: declarations with counts, not yet expanded."""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.events.fields import Between, Length, Name, Natural
from controlplane_schemas.events.members import ChannelName, DevicePath, Kind, SocketType

Count = Annotated[int, Between(0, limits.MAX_DEVICES)]
Origin = Annotated[str, Length(0, 512)]
Pick = Annotated[str, Length(1, 64)]
Method = Literal["bind", "connect"]
Wiring = Literal["all", "instance", "each"]
Format = Literal["toml", "dds", "fairmq"]


class Channel(TypedDict):
    """Sub-channels that are alike. Entries of one name add up to one channel."""

    name: ChannelName
    type: SocketType
    method: Method
    address: Annotated[str, Length(0, 64 * limits.KIB)]
    """Endpoints in FairMQ's spelling. Empty to bind any port, or to look the binders up."""
    count: Annotated[int, Between(1, limits.MAX_SOCKETS)]
    link: ChannelName
    wiring: Wiring
    options: dict[str, str]
    pick_socket: NotRequired[Pick]
    """The `I` of --dds-i. It is text because it may hold the instance's number."""
    pick_binder: NotRequired[Pick]
    """The `I-N` of --dds-i-n."""


class Program(TypedDict):
    name: DevicePath
    origin: Origin
    """The file and line that declare it, for messages."""
    kind: Kind
    argv: list[str]
    env: dict[str, str]
    properties: dict[str, str]
    channels: list[Channel]
    cpus: Annotated[int, Between(0, limits.MAX_CPUS)]
    expendable: bool


class Part(TypedDict):
    """The instances of one program in each instance of a collection."""

    program: Natural
    """Its place in `programs`."""
    count: Count | None
    """Null for one, with no number in its path."""


class Family(TypedDict):
    """The instances of one device or of one collection."""

    path: DevicePath
    """That of each instance, without its number."""
    origin: Origin
    count: Count | None
    """Null for one, with no number in its path."""
    program: Natural | None
    """Its place in `programs`; null for a collection."""
    parts: list[Part]
    local: list[str]
    """The links that stay inside each instance of a collection."""
    minimum: Natural | None
    per_node: Annotated[int, Between(1, limits.MAX_INTEGER)] | None
    node: Annotated[str, Length(1, 1024)] | None


class Definition(TypedDict):
    name: Name
    format: Format
    """Decides how an instance's number is spelled. A `fairmq` one has only channels, so it cannot be started."""
    programs: Annotated[list[Program], Length(0, limits.MAX_DEVICES)]
    families: Annotated[list[Family], Length(0, limits.MAX_DEVICES)]
