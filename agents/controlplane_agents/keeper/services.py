"""What a keeper's parts share."""

from collections.abc import Callable
from typing import NamedTuple

from controlplane_agents.bootstrap.host import Transmit
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.keeper.children import Children
from controlplane_agents.keeper.commons import AllCommons
from controlplane_agents.keeper.pmix_process import PmixProcesses
from controlplane_agents.keeper.ports import Ports
from controlplane_agents.keeper.readers import Readers
from controlplane_agents.keeper.sampler import Sampler
from controlplane_agents.keeper.scratch import Scratch
from controlplane_agents.keeper.streams import Streams
from controlplane_agents.keeper.sweeper import Sweeper
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.keeper import KeeperSettings


class Owner(NamedTuple):
    """What a part does for its bootstrap."""

    fail: Callable[[Cause], None]
    has_news: Callable[[bool], None]
    complain: Callable[[int, bytes], None]
    """Writes to a rank's stderr."""


class Services(NamedTuple):
    node: str
    machine: str
    settings: KeeperSettings
    children: Children
    readers: Readers
    sampler: Sampler
    sweeper: Sweeper
    streams: Streams
    scratch: Scratch
    ports: Ports
    pmix: PmixProcesses
    hubs: dict[int, Hub]
    """By allocation."""
    commons: AllCommons
    transmit: Transmit
    changed: Callable[[int], None]
    """Tells of news about a launch."""
    spawned: Callable[[int], None]
    """Tells that its processes have been started."""
    fail_job: Callable[[int, Cause], None]
    """Through any part of an allocation that is running."""
