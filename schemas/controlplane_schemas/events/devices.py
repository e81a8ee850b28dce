"""The command set of devices. One event speaks for all that a topology has on a node, in columns of equal length."""

from typing import Annotated, Literal, NotRequired, TypedDict

from controlplane_schemas.events.fields import Between, Name, Natural, Reply, Seconds, Sentence
from controlplane_schemas.events.output import NodeRequest

Hold = Annotated[float, Between(0, 5)]
UNIT_FAILED = "another device of its collection has failed"
"""The reason of a device that was ended for that."""


class DeviceRequest(NodeRequest):
    devices: NotRequired[list[int]]
    """Their numbers; by default all."""
    epoch: NotRequired[Natural]
    """The controller's. A node refuses one that has been replaced."""
    revision: NotRequired[Natural]
    """A node that has not been given this revision yet answers `not_ready`."""


class Simple(DeviceRequest):
    type: Literal["device.check_state", "device.dump_config", "device.unsubscribe", "device.exiting_received"]


class Driving(DeviceRequest):
    """Answered when all have an outcome, or after `hold`. Within one `operation`, a repeat starts nothing again."""

    operation: Name
    hold: Hold


class ChangeState(Driving):
    type: Literal["device.change_state"]
    transition: Name
    timeout: Seconds
    patient: NotRequired[bool]
    """Wait for a transition that is under way, instead of being refused."""
    skip: NotRequired[list[str]]
    """The paths of failed devices, to which nobody is to connect."""
    mode: NotRequired[Literal["now", "after_message", "when_quiet"]]
    reason: NotRequired[Sentence]


class AwaitLaunch(Driving):
    type: Literal["device.launch"]
    again: bool


class Status(Reply):
    type: Literal["device.status"]
    devices: list[int]
    states: list[str]
    outcomes: list[str]
    """`reached`, `pending`, `refused` or `failed`; none for `check_state`."""
    reasons: dict[str, str]
    failed_in: dict[str, str]
    """For each in ERROR, its state before, or the lower one that it has been told to go to since."""
    unwired: dict[str, str]
    """For each that left peers out when it connected, their paths. `*` where a peer has moved since."""


class Subscribe(DeviceRequest):
    """Answered with every present state, and then with each change, until three intervals pass without a repeat."""

    type: Literal["device.subscribe"]
    interval: Annotated[float, Between(0.05, 600)]


class StateChange(Reply):
    type: Literal["device.state_change"]
    devices: list[int]
    last: list[str]
    current: list[str]
    seq: list[int]
    reasons: list[str]


class Done(Reply):
    type: Literal["device.done"]


class CountMessages(DeviceRequest):
    type: Literal["device.count"]
    links: list[str]
    pause: NotRequired[Seconds]
    """First make Python devices' sends on these links wait, for so long at most. 0 lets them go on."""


class Counts(Reply):
    type: Literal["device.counts"]
    sent: dict[str, int]
    received: dict[str, int]
    since: dict[str, str]
    """For each link, when its counts began. Empty if that differs between its devices, or some do not count."""
    idle: bool
    """Every running receiver is waiting for input."""
    taken: int
    """How many messages the running Python devices have received on these links, since whenever."""
    dry: bool
    """None of those found input on these links when it last looked."""


class GetProperties(DeviceRequest):
    type: Literal["device.get_properties"]
    key: Name
    """One key, or with `.` after it, all that begin so."""


class SetProperties(DeviceRequest):
    type: Literal["device.set_properties"]
    properties: dict[str, str]


class PropertyColumns(TypedDict):
    devices: list[int]
    keys: list[str]
    values: list[str]


class Properties(Reply, PropertyColumns):
    type: Literal["device.properties"]
    refusals: dict[str, str]
