"""A cluster control plane on RabbitMQ. Each public name is imported when it is first used, to keep commands quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from controlplane.client.client import Client as Client
    from controlplane.client.results import ClusterEvent as ClusterEvent
    from controlplane.client.results import Completed as Completed
    from controlplane.client.results import Failure as Failure
    from controlplane.client.results import Job as Job
    from controlplane.client.results import JobDetail as JobDetail
    from controlplane.client.results import JobStep as JobStep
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
    from controlplane.scheduling.model import JobClass as JobClass
    from controlplane.workloads.additions import add_to_replay as add_to_replay
    from controlplane.workloads.catalog import Workloads as Workloads
    from controlplane.workloads.catalog import load_workloads as load_workloads
    from controlplane.workloads.export import export_history as export_history
    from controlplane.workloads.faults import InvalidWorkload as InvalidWorkload
    from controlplane.workloads.model import WorkloadJob as WorkloadJob
    from controlplane.workloads.outcomes import Outcome as Outcome
    from controlplane.workloads.platform import Platform as Platform
    from controlplane.workloads.replaying import replay as replay
    from controlplane.workloads.results import Results as Results
    from controlplane.workloads.simgrid import load_platform as load_platform
    from controlplane.workloads.simulation import Simulation as Simulation
    from controlplane.workloads.simulation import simulate as simulate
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
    "controlplane.client.results": (
        "ClusterEvent Completed Failure Job JobDetail JobStep Node Output Reservation Status"
    ),
    "controlplane.errors": "ControlPlaneError Refused Unreachable UsageError",
    "controlplane.scheduling.model": "JobClass",
    "controlplane.workloads.additions": "add_to_replay",
    "controlplane.workloads.catalog": "Workloads load_workloads",
    "controlplane.workloads.export": "export_history",
    "controlplane.workloads.faults": "InvalidWorkload",
    "controlplane.workloads.model": "WorkloadJob",
    "controlplane.workloads.outcomes": "Outcome",
    "controlplane.workloads.platform": "Platform",
    "controlplane.workloads.replaying": "replay",
    "controlplane.workloads.results": "Results",
    "controlplane.workloads.simgrid": "load_platform",
    "controlplane.workloads.simulation": "Simulation simulate",
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}


def __dir__() -> list[str]:
    return sorted(_MODULE_OF)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'controlplane' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)
