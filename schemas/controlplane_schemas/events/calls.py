"""Calls: the steps that a job's own processes start, with `srun` or `cplane run`.

The caller's node lists its open calls in each report, and the manager answers any whose state it has got wrong. The
step's nodes and the caller's exchange its input and output as letters, which need no manager.
"""

from typing import Literal, NotRequired, TypedDict

from controlplane_schemas.events.bootstrap import Letter
from controlplane_schemas.events.fields import Cause, Natural, NodeName, Seconds, Sentence, SignalNumber
from controlplane_schemas.events.jobs import JobSpec, Window


class Changes(TypedDict):
    """To the job's environment."""

    set: dict[str, str]
    unset: list[str]
    ulimits: NotRequired[dict[str, int]]
    """Soft limits, by what follows `RLIMIT_` in their names. -1 is none."""


class StepRequest(TypedDict):
    spec: JobSpec
    """With no environment. A count of 0 GPUs asks for none of the job's."""
    changes: Changes
    width: NotRequired[Literal["tasks", "slots"]]
    """It gave no number of tasks, and takes as many as the job has, or has room for."""
    overlap: NotRequired[bool]
    """It shares resources with other steps, so it never waits."""
    first_node: NotRequired[Natural]
    bare: NotRequired[bool]
    """It is another launcher's daemon, and no rank."""


class Call(TypedDict):
    number: Natural
    state: Literal["new", "waiting", "started", "finished"]
    """As far as the caller knows. `finished`: all of its tasks have ended well."""
    request: NotRequired[StepRequest]
    """While it is new."""
    stop: NotRequired[SignalNumber]


class CallAnswer(TypedDict):
    number: Natural
    state: Literal["refused", "waiting", "started", "ended"]
    step: NotRequired[Natural]
    message: NotRequired[Sentence]
    cause: NotRequired[Cause]
    nodes: NotRequired[list[str]]
    """Once it has ended: those that ran their part, and so send `call.done`."""


class Alarm(TypedDict):
    after: Seconds
    signal: SignalNumber


class Caller(TypedDict):
    """Who waits for a step, and what the step's nodes need to know of the job."""

    node: NodeName
    number: Natural
    bare: bool
    copied: bool
    """The start of its output is kept for `logs` too."""
    time_left: NotRequired[Seconds]
    alarm: NotRequired[Alarm]
    """The job's warning of its time limit."""


class Extent(TypedDict):
    """A whole allocation, node by node."""

    nodes: list[str]
    tasks: list[int]
    cpus: list[int]
    memory_limit_mib: NotRequired[Natural]
    """For all of its steps together, on the node that is told."""


class ToCaller(Letter):
    number: Natural


class Begun(ToCaller):
    """A node's first letter."""

    type: Literal["call.begun"]
    step: Natural
    size: Natural
    parts: Natural
    readers: Natural
    """How many of the parts take input."""


class Printed(ToCaller):
    type: Literal["call.output"]
    rank: Natural
    stream: Natural
    data: bytes


class Hungry(ToCaller):
    """The node's ranks can take more input."""

    type: Literal["call.hungry"]
    closed: bool
    """Instead, none of them will take any more."""


class Done(ToCaller):
    """A node's last letter."""

    type: Literal["call.done"]
    went_well: bool
    worst: Natural
    """The highest exit code of a rank that ended by itself."""


class ToStep(Letter):
    step: Natural


class Credit(ToStep):
    type: Literal["call.credit"]
    offset: Natural
    """The caller has been given this much of the node's output."""


class Input(ToStep):
    type: Literal["call.input"]
    data: bytes
    """Empty at the end."""


class Resize(ToStep):
    type: Literal["call.resize"]
    window: Window


class PassSignal(ToStep):
    type: Literal["call.signal"]
    signal: SignalNumber
