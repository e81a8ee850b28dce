"""A cluster control plane on RabbitMQ. Each public name is imported when it is first used, to keep commands quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from controlplane.client.client import Client as Client
    from controlplane.client.results import ClusterEvent as ClusterEvent
    from controlplane.client.results import Completed as Completed
    from controlplane.client.results import Job as Job
    from controlplane.client.results import JobDetail as JobDetail
    from controlplane.client.results import Node as Node
    from controlplane.client.results import Output as Output
    from controlplane.client.results import Reservation as Reservation
    from controlplane.client.results import Status as Status
    from controlplane.client.topologies import OperationFailed as OperationFailed
    from controlplane.client.topologies import Topology as Topology
    from controlplane.client.topologies import TopologyState as TopologyState
    from controlplane.errors import ControlPlaneError as ControlPlaneError
    from controlplane.errors import Refused as Refused
    from controlplane.errors import Unreachable as Unreachable
    from controlplane.errors import UsageError as UsageError
    from controlplane_agents.devices.channels import Stopped as Stopped
    from controlplane_agents.devices.controlled import DeviceError as DeviceError
    from controlplane_agents.devices.device import Device as Device
    from controlplane_agents.rank.errors import BootstrapError as BootstrapError
    from controlplane_agents.rank.peers import Peer as Peer
    from controlplane_agents.rank.peers import Step as Step
    from controlplane_agents.rank.rank import Message as Message
    from controlplane_agents.rank.rank import Rank as Rank
    from controlplane_agents.rank.rank import bootstrap as bootstrap

_NAMES = {
    "controlplane.client.topologies": "OperationFailed Topology TopologyState",
    "controlplane_agents.devices.channels": "Stopped",
    "controlplane_agents.devices.controlled": "DeviceError",
    "controlplane_agents.devices.device": "Device",
    "controlplane_agents.rank.errors": "BootstrapError",
    "controlplane_agents.rank.peers": "Peer Step",
    "controlplane_agents.rank.rank": "Message Rank bootstrap",
    "controlplane.client.client": "Client",
    "controlplane.client.results": "ClusterEvent Completed Job JobDetail Node Output Reservation Status",
    "controlplane.errors": "ControlPlaneError Refused Unreachable UsageError",
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}


def __dir__() -> list[str]:
    return sorted(_MODULE_OF)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'controlplane' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)
