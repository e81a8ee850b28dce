"""Finding and reading a job's output, and feeding its input."""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas import limits
from controlplane_schemas.events.fields import Between, Length, Name, Natural, NodeName, Reply, Request
from controlplane_schemas.events.jobs import JobView, Target, Window


class Locate(Request, Target):
    """Ask the manager which nodes hold a job's output."""

    type: Literal["output.locate"]
    after: NotRequired[Natural]
    """List the allocations with a higher id than this..."""
    open: NotRequired[Annotated[list[int], Length(0, 100_000)]]
    """...and these."""
    seen: NotRequired[Natural]
    """Hold the request while the job's revision is still this one."""


class Spools(TypedDict):
    allocation: int
    index: int | None
    state: Literal["queued", "running", "ended"]
    ends: dict[str, int | None]
    """For each node, where its output ends; null until the node has said. Rank 0's node is first."""


class Located(Reply):
    type: Literal["reply.located"]
    job: JobView
    revision: int
    files: list[str]
    """The job's own output files, if it named any."""
    spools: list[Spools]
    removed: NotRequired[list[str]]
    """Those of their nodes that are no longer in the cluster."""
    after: int
    more: bool


class NodeRequest(Request):
    node: NodeName
    owner: Name
    allocation: Natural


class Read(NodeRequest):
    type: Literal["output.read"]
    offset: Natural
    limit: Annotated[int, Between(0, limits.MAX_CHUNK_BYTES)]
    hold: NotRequired[bool]
    """Wait for output if there is none yet."""
    paces: NotRequired[bool]
    """This is the attached client, which has received everything before `offset`."""


class Chunk(Reply):
    type: Literal["reply.output"]
    data: bytes
    """Frames, as `controlplane_schemas.frames` defines them. The first and last may be partial."""
    next: Natural
    end: NotRequired[Natural]
    """While tasks are writing: where the spool ends at present."""
    skipped: bool
    """Output before this chunk went to an attached client and was not kept. `data` starts on a frame."""


class Write(NodeRequest):
    type: Literal["input.write"]
    offset: Natural
    data: Annotated[bytes, Length(0, limits.MAX_CHUNK_BYTES)]
    last: bool
    window: NotRequired[Window]
    """The new size of its terminal."""


class Written(Reply):
    type: Literal["reply.written"]
    state: Literal["taken", "busy", "closed"]
