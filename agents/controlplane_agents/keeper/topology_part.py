"""A topology's part on this node. Each device runs as a part of its own, which only this keeper knows of."""

import asyncio
import itertools
import signal
import socket
import sys
from typing import Any, Literal

from controlplane_agents.bootstrap.environment import LOOPBACK
from controlplane_agents.bootstrap.host import Host
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.devices.addresses import Addresses
from controlplane_agents.devices.group import DeviceGroup
from controlplane_agents.keeper.diagnosis import StartError
from controlplane_agents.keeper.output import Output
from controlplane_agents.keeper.part import Part
from controlplane_agents.keeper.services import Services
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.keeper import Network
from controlplane_schemas.events.members import Placed
from controlplane_schemas.events.nodes import Directive, Launch, PartReport, Work
from controlplane_schemas.limits import MAX_INTEGER
from controlplane_schemas.timing import FAILURE_GRACE_SECONDS

_local_launches = itertools.count(MAX_INTEGER + 1)
"""Above any that a manager gives."""


class _Reservations:
    def __init__(self, services: Services, network: Network, alone: bool) -> None:
        self.bind_host, self.public_host = (LOOPBACK, LOOPBACK) if alone else (network["bind"], network["address"])
        self._ports = services.ports
        self._allowed = network["ports"]
        self.held: dict[str, socket.socket] = {}

    def reserve(self, key: str) -> int:
        if key not in self.held:
            self.held[key] = self._ports.hold(self._allowed)
        return int(self.held[key].getsockname()[1])

    def release(self, key: str) -> None:
        if key in self.held:
            self.held.pop(key).close()


def _command(member: Placed) -> list[str]:
    if member["kind"] == "fairmq":
        return [sys.executable, "-P", "-m", "controlplane_agents.devices.fairmq", *member["argv"]]
    is_script = member["kind"] == "python" and member["argv"][0].endswith(".py")
    return [sys.executable, *member["argv"]] if is_script else member["argv"]


class TopologyPart:
    answers_for_others = False

    def __init__(self, services: Services, cluster: str, work: Work, launch: Launch, network: Network) -> None:
        self.id = launch["id"]
        self.slot = launch["slot"]
        self.allocation = launch["allocation"]
        self.phase: Literal["queued", "running", "ended", "returned"] = "queued"
        self.children: dict[int, tuple[int, Part]] = {}
        """By local launch: the device's number, and its part."""
        self._services = services
        self._cluster = cluster
        self._work = work
        self._network = network
        self._gpu_ids = launch.get("gpu_ids", [])
        self._loop = loop = asyncio.get_running_loop()
        self._by_number: dict[int, Part] = {}
        self._output: Output | None = None
        self._news: PartReport = {"launch": self.id, "state": "running"}
        self._stop: Directive | None = None
        self._signals_taken = 0
        self._reservations = _Reservations(services, network, alone=len(launch["nodes"]) == 1)
        stamp = {"cluster": cluster, "launch": self.id, "node": services.node}
        host = Host(
            lambda event, to: services.transmit({**event, **stamp}, to), self.fail, lambda _: None, loop.call_later
        )
        hub = services.hubs[self.allocation] = Hub(launch["nodes"], services.node, None, host)
        self.group = DeviceGroup(self, Addresses(hub, services.node, self._reservations), loop.call_later)

    def report(self) -> PartReport | None:
        return self._news.copy() if self.phase == "ended" or "cause" in self._news else None

    def start(self) -> None:
        self.phase = "running"
        self._output = self._services.streams.open_output(self._cluster, self.allocation, 0, attached=False)

    def direct(self, directive: Directive) -> None:
        if self.phase == "queued":
            self.start()
        if self.phase != "running":
            return
        if (new := directive.get("signal_count", 0) - self._signals_taken) > 0:
            self._signals_taken += new
            for _, part in self.children.values():
                for number in directive.get("signals", [])[-new:]:
                    part.signal_groups(number)
        if "stop" in directive:
            self._stop = {"launch": 0, "stop": directive["stop"], "grace": directive["grace"]}
            for _, part in list(self.children.values()):
                part.direct(self._stop)
            self._finish_if_over()
        elif "assignment" in directive and not self._stop:
            self.group.assign(directive["assignment"], StartError)

    def fail(self, cause: Cause) -> None:
        if self.phase == "running" and not self._stop:
            self._news["cause"] = cause
            self._services.changed(self.id)

    def cut_off(self, cause: Cause) -> None:
        if self.phase == "queued":
            self.start()
        self.fail(cause)
        self.direct({"launch": self.id, "stop": signal.SIGTERM, "grace": FAILURE_GRACE_SECONDS})

    def launch(self, member: Placed) -> None:
        if self._stop:
            return
        number, shared = member["number"], self._work["spec"]
        spec: JobSpec = {
            **shared,
            "programs": [{"argv": _command(member), "tasks": 1}],
            "env": {**shared.get("env", {}), **member["env"], "CPLANE_DEVICE": member["path"]},
            "cpus_per_task": member["cpus"] or 1,
        }
        launch: Launch = {
            "id": next(_local_launches),
            "allocation": self.allocation,
            "slot": self.slot,
            "step": number,
            "nodes": [self._services.node],
            "counts": [1],
            "gpu_ids": self._gpu_ids,
        }
        services = self._services._replace(changed=self._on_change, spawned=self._on_spawned)
        part = Part(services, self._cluster, {**self._work, "spec": spec}, launch, {**self._network, "ports": None})
        self.children[part.id], self._by_number[number] = (number, part), part
        self._loop.call_soon(lambda: part.start() if part.phase == "queued" else None)

    def end(self, number: int) -> None:
        self._by_number[number].direct({"launch": 0, "stop": signal.SIGTERM, "grace": 4 * FAILURE_GRACE_SECONDS})

    def _on_spawned(self, launch: int) -> None:
        if proxy := self.group.proxies.get(self.children[launch][0]):
            proxy.spawned()

    def _on_change(self, launch: int) -> None:
        if self.children[launch][1].phase == "ended":
            self._loop.call_soon(self._on_end, launch)

    def _on_end(self, launch: int) -> None:
        number, part = self.children.pop(launch)
        del self._by_number[number]
        last_words = part.last_words.strip().splitlines()
        if (proxy := self.group.proxies.get(number)) and not self._stop:
            report: Any = part.report()
            how = report["cause"]["message"] if "cause" in report else "exited with code 0"
            how = how.removeprefix(f"rank 0 of step {number} on {self._services.node} ")
            proxy.exited(f"its process {how}" + (f": {last_words[-1]}" if last_words else ""))
        self._finish_if_over()

    def _finish_if_over(self) -> None:
        if self._stop and not self.children and self.phase == "running":
            assert self._output
            self.group.close()
            for key in list(self._reservations.held):
                self._reservations.release(key)
            self.phase = self._news["state"] = "ended"
            self._news["output"] = self._output.spool.end
            self._services.streams.close_output(self.allocation)
            self._services.changed(self.id)

    def forget(self) -> None:
        self.group.proxies.clear()
