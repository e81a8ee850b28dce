"""All that a part needs before its ranks can find each other, and its removal afterwards."""

import asyncio
import json
import os
import socket
import time
from collections.abc import Callable
from functools import cached_property, partial

from controlplane_agents.bootstrap import environment
from controlplane_agents.bootstrap.host import Host
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.bootstrap.stepmap import Place
from controlplane_agents.keeper.pmix_step import PmixStep
from controlplane_agents.keeper.scratch import remove_abandoned_memory, remove_folder
from controlplane_agents.keeper.services import Owner, Services
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.keeper import Network
from controlplane_schemas.events.nodes import Launch
from controlplane_schemas.wire import to_json


class Wireup:
    """A task that runs alone and never asks for its bootstrap pays for none of it."""

    def __init__(
        self,
        services: Services,
        cluster: str,
        launch: Launch,
        layout: Layout,
        network: Network,
        owner: Owner,
    ) -> None:
        self._services = services
        self._cluster = cluster
        self._launch = launch
        self._layout = layout
        self._network = network
        self._owner = owner
        self._began = time.time()
        self._places: list[Place] = []
        self._port: int | None = None
        self._scratch: str | None = None
        self._pmix: PmixStep | None = None
        self._pmix_variables: dict[str, str] = {}

    @property
    def in_use(self) -> bool:
        return "bootstrap" in vars(self)

    @property
    def hub(self) -> Hub:
        services, layout, allocation = self._services, self._layout, self._launch["allocation"]
        if allocation not in services.hubs:
            host = self._host(allocation, partial(services.fail_job, allocation))
            services.hubs[allocation] = Hub(layout.job_nodes, layout.node, layout.routing, host)
        return services.hubs[allocation]

    @cached_property
    def bootstrap(self) -> Bootstrap:
        bootstrap = Bootstrap(self._layout, self.hub, self._host(self._launch["id"], self._owner.fail))
        if self._places:
            bootstrap.set_places(self._places)
        return bootstrap

    def _host(self, launch: int, fail: Callable[[Cause], None]) -> Host:
        stamp, transmit = (
            {"cluster": self._cluster, "launch": launch, "node": self._layout.node},
            self._services.transmit,
        )
        later = asyncio.get_running_loop().call_later
        return Host(lambda event, nodes: transmit({**event, **stamp}, nodes), fail, self._owner.has_news, later)

    def _own_place(self) -> Place:
        if self._layout.position == 0:
            self._port = self._services.ports.take(self._network["ports"])
        return {
            "host": socket.gethostname(),
            "machine": self._services.machine,
            "address": self._network["address"],
            "port": self._port,
            "pmix": self._pmix.major if self._pmix else None,
        }

    def prepare_alone(self) -> None:
        bootstrap = self.bootstrap if self._layout.origin or self.in_use else None  # Others may ask for its map.
        self._places = [self._own_place()]
        if self._layout.caller and not self._layout.has_ranks:
            self._scratch = self._services.scratch.make(self._launch["id"])
        if bootstrap:
            bootstrap.set_places(self._places)

    async def prepare(self, spec: JobSpec) -> None:
        """Returns once every node of the step has come this far, so also once all have emptied its output files."""
        services, bootstrap = self._services, self.bootstrap
        self._scratch = services.scratch.make(self._launch["id"])
        self._pmix = PmixStep(bootstrap, self._owner)
        self._pmix_variables = await self._pmix.open(
            services.pmix, services.children, self._scratch, spec.get("env", {})
        )
        arrived: asyncio.Future[list[bytes]] = asyncio.get_running_loop().create_future()
        own = to_json(self._own_place()).encode()
        bootstrap.exchange("start", None, own, lambda pieces: None if arrived.done() else arrived.set_result(pieces))
        self._places = [json.loads(piece) for piece in await arrived]
        bootstrap.set_places(self._places)

    def variables(self, crowded: bool) -> tuple[dict[str, str], dict[str, str]]:
        """Those that the user may override, and those that say who the ranks are."""
        layout = self._layout
        if not layout.has_ranks:
            # Two nodes may be one machine, and the daemons of Open MPI's launcher name their files after that.
            folders = environment.shared_memory_folders(self._scratch) if self._scratch else {}
            return {**environment.network_defaults(self._network, self._places, False), **folders}, {}
        defaults = environment.network_defaults(self._network, self._places, layout.origin is None)
        identity = environment.for_step(layout, self._launch.get("attempt", 1), self._places)
        if self._scratch:
            neighbours = layout.size if environment.on_one_machine(self._places) else len(layout.ranks)
            crowded = crowded or neighbours > len(os.sched_getaffinity(0))
            identity.update({**self._pmix_variables, **environment.open_mpi(self._scratch, crowded)})
        return defaults, identity

    def close(self, done: Callable[[], None]) -> None:
        self._services.ports.given.discard(self._port or 0)
        if self._pmix:
            self._pmix.close()
        if self._scratch:
            remove_folder(self._scratch)
        if self.in_use:
            self.bootstrap.close()
        if self.in_use and self.bootstrap.attendance.progress == "initialized":
            self._services.children.in_thread(partial(self._tidy, done))
        else:
            done()

    def _tidy(self, done: Callable[[], None]) -> Callable[[], None]:
        remove_abandoned_memory(self._began)
        return done
