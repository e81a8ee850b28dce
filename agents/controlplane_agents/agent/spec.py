"""What a node is, as its operator declared it or its agent found it."""

from collections.abc import Sequence
from typing import NamedTuple

from controlplane_schemas.events.keeper import Network


class Hardware(NamedTuple):
    cpus: int
    memory_mib: int = 0
    gpus: Sequence[str] = ()
    """As CUDA_VISIBLE_DEVICES names them."""
    labels: Sequence[str] = ()
    pin_to: Sequence[int] = ()
    """The kernel's number for each CPU on offer. Empty where tasks are not pinned."""


class NodeSpec(NamedTuple):
    name: str
    hardware: Hardware
    network: Network
    manager_account: str | None = None
    """Whose orders it takes. By default, those of the first manager that it meets."""
    keep_output: float = 0.0
    """Seconds from an allocation's end. 0 is for ever."""
    cgroup: str | None = None
