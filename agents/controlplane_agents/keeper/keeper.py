"""Takes the agent's orders, and holds each launch's outcome until the manager has recorded it."""

import asyncio
import os
import socket
import traceback
from functools import partial
from typing import Any

from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.devices.proxy import Proxy
from controlplane_agents.keeper.batching import seconds_to_hold
from controlplane_agents.keeper.children import Children
from controlplane_agents.keeper.commons import AllCommons
from controlplane_agents.keeper.estate import Estate
from controlplane_agents.keeper.holder import Holder
from controlplane_agents.keeper.lifelines import Lifelines
from controlplane_agents.keeper.part import Part
from controlplane_agents.keeper.pmix_process import PmixProcesses
from controlplane_agents.keeper.ports import Ports
from controlplane_agents.keeper.rank_socket import serve_ranks
from controlplane_agents.keeper.readers import Readers
from controlplane_agents.keeper.retention import remove_old_output
from controlplane_agents.keeper.sampler import Sampler
from controlplane_agents.keeper.scratch import Scratch
from controlplane_agents.keeper.services import Services
from controlplane_agents.keeper.streams import Streams
from controlplane_agents.keeper.sweeper import Sweeper
from controlplane_agents.keeper.task_sockets import TaskSockets
from controlplane_agents.keeper.topology_part import TopologyPart
from controlplane_agents.runtime.link import Link
from controlplane_schemas import wire
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.keeper import KeeperOrders, KeeperRequest
from controlplane_schemas.events.nodes import Launch, PartReport

_ANSWER_FENCES_SECONDS = 600.0
_REPORTS_AN_EVENT = 500
AnyPart = Part | TopologyPart | Holder


def _machine() -> str:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


class Keeper:
    def __init__(self, node: str, estate: Estate) -> None:
        self._estate = estate
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(self._on_exception)
        children, readers = Children(), Readers()
        self._streams = Streams(readers)
        sweeper = Sweeper(children, estate.token, self._warn)
        sampler = Sampler(children.from_thread, self._warn)
        self._services = Services(
            node,
            _machine(),
            {"pin_to": [], "gpus": [], "cgroup": None},
            children,
            readers,
            sampler,
            sweeper,
            self._streams,
            Scratch(estate.token),
            Ports(),
            PmixProcesses(node, children),
            {},
            AllCommons(node, sampler, self._fail_job),
            self._transmit,
            self._on_change,
            lambda _: None,
            self._fail_job,
        )
        self._lifelines = Lifelines(node, self._cut_off)
        self._task_sockets = TaskSockets(self)
        self._link: Link | None = None
        self._environment: dict[str, str] = {}
        self._parts: dict[int, AnyPart] = {}
        self._slots: dict[int, list[AnyPart]] = {}
        """The parts that have not ended, in the order in which they run."""
        self._changed: dict[int, AnyPart] = {}
        self._unreported: dict[int, AnyPart] = {}
        self._flush_timer: asyncio.TimerHandle | None = None
        self._wake = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        """Serve one agent after another. Return when there is none, and nothing is running."""
        listener.setblocking(False)
        ranks = await serve_ranks(self._estate.token, self)
        await self._task_sockets.open(self._estate.token)
        while connection := await self._next_agent(listener):
            _, link = await self._loop.create_unix_connection(lambda: Link(self._receive), sock=connection)
            self._link = link
            held = [*self._estate.reports, *self._parts]
            inventory = {"held": held, "reports": self._reports(), "crashed": self._estate.crashed}
            link.send({"type": "keeper.hello", **inventory, "keeps_env": True})
            await link.closed.wait()
            self._link = None
        listener.close()
        ranks.close()
        self._task_sockets.close()
        self._estate.leave(self._reports())

    async def _next_agent(self, listener: socket.socket) -> socket.socket | None:
        leave_at: float | None = None
        self._loop.add_reader(listener, self._wake.set)
        try:
            while True:
                self._wake.clear()
                try:
                    return listener.accept()[0]
                except BlockingIOError:
                    pass
                if not self._slots:
                    if leave_at is None and any(part.answers_for_others for part in self._parts.values()):
                        leave_at = self._loop.time() + _ANSWER_FENCES_SECONDS
                        self._loop.call_at(leave_at + 0.01, self._wake.set)
                    if leave_at is None or self._loop.time() >= leave_at:
                        return None
                await self._wake.wait()
        finally:
            self._loop.remove_reader(listener)

    def _reports(self) -> list[PartReport]:
        return [*self._estate.reports.values(), *filter(None, (part.report() for part in self._parts.values()))]

    def _receive(self, link: Link, body: bytes) -> None:
        envelope = wire.decode(body)
        for event in envelope["events"]:
            match event["type"]:
                case "keeper.orders":
                    self._take_orders(event)
                case "output.read" | "input.write":
                    self._streams.serve(event, envelope["cluster"], lambda reply: link.relay(reply, to=envelope["to"]))
                case "node.answer":
                    self._task_sockets.answer(event["connection"], event["data"])
                case "keeper.bury":
                    self._estate.bury(event["reports"])
                case "keeper.ping":
                    self._follow_up()
                    self._flush()
                    link.send(event)
                case "fence.part" | "fence.done":
                    if isinstance(part := self._parts.get(event["launch"]), Part):
                        part.wireup.bootstrap.receive(event)
                case kind if kind.startswith("device."):
                    self._serve_devices(event, envelope["to"], link)
                case _ if hub := self._services.hubs.get(event.get("launch")):
                    hub.receive(event)

    def _serve_devices(self, request: Any, to: list[str], link: Link) -> None:
        def reply(event: wire.Event) -> None:
            (self._link or link).relay(event, to=to)  # A subscription outlives the agent that brought it.

        part = self._parts.get(request["allocation"])
        if isinstance(part, TopologyPart) and part.phase == "running":
            part.group.serve(request, to[0], reply)
        else:
            reply(wire.error_reply(request["id"], "not_ready", "it does not run this topology"))

    def _device(self, launch: int) -> tuple[TopologyPart, int, Part] | None:
        topologies = (part for chain in self._slots.values() if isinstance(part := chain[0], TopologyPart))
        return next(((each, *each.children[launch]) for each in topologies if launch in each.children), None)

    def device_of(self, launch: int) -> Proxy | None:
        found = self._device(launch)
        return found[0].group.proxies.get(found[1]) if found else None

    def bootstrap_of(self, launch: int) -> Bootstrap | None:
        part = self._parts.get(launch) or (self._device(launch) or (None,))[-1]
        return part.wireup.bootstrap if isinstance(part, Part) and part.phase == "running" else None

    def parts_behind(self, pid: int) -> list[Part]:
        parts = map(self._parts.get, self._services.sweeper.trace(pid))
        return [part for part in parts if isinstance(part, Part) and part.phase == "running"]

    @property
    def is_starting_tasks(self) -> bool:
        return self._services.children.backlog > 0

    def may_start_steps(self, pid: int, launch: int) -> bool:
        """Only in its own job, whatever its environment says. One user's jobs share this keeper."""
        allocations = {part.allocation for part in self.parts_behind(pid)}
        return launch in self._parts and allocations == {self._parts[launch].allocation}

    def relay(self, request: KeeperRequest) -> None:
        if self._link:
            self._link.send(request)

    def _fail_job(self, allocation: int, cause: Cause) -> None:
        """The earliest part comes first, and a later one's failure may be only its step's."""
        running = (part for part in self._parts.values() if part.allocation == allocation and part.phase == "running")
        if part := next(running, None):
            part.fail(cause)

    def _cut_off(self, launch: int, cause: Cause) -> None:
        """With the steps that it has spawned."""
        cut = self._parts[launch]
        for part in [part for part in self._slots.get(cut.slot, ()) if part.allocation == cut.allocation]:
            part.cut_off(cause)

    def _take_orders(self, orders: KeeperOrders) -> None:
        if "settings" in orders:
            self._services = self._services._replace(settings=orders["settings"])
        if "heard" in orders:
            self._lifelines.pulse(orders["heard"])
        if "expire_output" in orders:
            held = {part.allocation for part in self._parts.values()}
            self._services.children.in_thread(partial(remove_old_output, orders["expire_output"], held))
        directives = list(orders.get("directives", ()))
        slots = set()
        if work := orders.get("work"):
            self._environment = work["spec"].setdefault("env", self._environment)
            for launch in work["launches"]:
                if launch["id"] not in self._parts and launch["id"] not in self._estate.reports:
                    part = self._parts[launch["id"]] = self._kind_of(launch)(
                        self._services, orders["cluster"], work, launch, orders["network"]
                    )
                    self._enqueue(part)
                    slots.add(part.slot)
                    if "lifeline" in launch:
                        self._lifelines.add(part.id, launch["lifeline"])
                    self._tell_parent(launch)
                if "directive" in launch:
                    directives.append(launch["directive"])
        for directive in directives:
            if directive["launch"] in self._parts:
                self._parts[directive["launch"]].direct(directive)
        for slot in slots:
            self._advance(slot)
        for forgotten in orders.get("forget", ()):
            self._forget(forgotten)

    def _kind_of(self, launch: Launch) -> type[AnyPart]:
        if launch.get("topology"):
            return TopologyPart
        return Part if launch["counts"][launch["nodes"].index(self._services.node)] else Holder

    def _enqueue(self, part: AnyPart) -> None:
        """A later step goes with its allocation, ahead of those that are queued behind that."""
        chain = self._slots.setdefault(part.slot, [])
        if chain and chain[0].allocation == part.allocation:
            chain.insert(1, part)
        else:
            chain.append(part)

    def _tell_parent(self, launch: Launch) -> None:
        origin = launch.get("origin")
        parent = self.bootstrap_of(origin["launch"]) if origin else None
        if origin and parent and launch["nodes"][0] == self._services.node:
            parent.spawned(origin["number"], launch["step"])

    def _forget(self, launch: int) -> None:
        self._estate.reports.pop(launch, None)
        if launch in self._parts and self._parts[launch].phase in ("ended", "returned"):
            self._parts.pop(launch).forget()
        if launch in self._services.hubs and launch not in self._parts:
            self._services.hubs.pop(launch).close()

    def _advance(self, slot: int) -> None:
        """Start all steps of the slot's first allocation."""
        self._lifelines.check_if_due()
        chain = self._slots.get(slot, [])
        for part in [part for part in chain if part.phase == "queued" and part.allocation == chain[0].allocation]:
            part.start()

    def _on_change(self, launch: int) -> None:
        part = self._parts[launch]
        if not self._changed:
            self._loop.call_soon(self._follow_up)
        self._changed[part.id] = part
        if part.phase in ("ended", "returned"):
            self._lifelines.discard(launch)
            self._slots[part.slot].remove(part)
            if not self._slots[part.slot]:
                del self._slots[part.slot]
                self._wake.set()

    def _follow_up(self) -> None:
        # Successors start only here, so that all directives of one order have been applied first.
        changed, self._changed = self._changed, {}
        for part in changed.values():
            self._advance(part.slot)
        self._unreported.update(changed)
        hold = min(map(self._seconds_to_hold, changed.values()), default=0.0)
        if not hold:
            self._flush()
        elif self._flush_timer is None:
            self._flush_timer = self._loop.call_later(hold, self._flush)

    def _seconds_to_hold(self, part: AnyPart) -> float:
        if part.phase != "ended" or not (report := part.report()):
            return 0.0
        return seconds_to_hold(report, len(self._slots.get(part.slot, ())), self._services.children.backlog)

    def _flush(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None
        reports = [report for part in self._unreported.values() if (report := part.report())]
        self._unreported.clear()
        if self._link:
            for start in range(0, len(reports), _REPORTS_AN_EVENT):
                self._link.send({"type": "keeper.report", "reports": reports[start : start + _REPORTS_AN_EVENT]})
            self._link.flush()

    def _transmit(self, event: dict[str, Any], nodes: list[str]) -> None:
        if self._link:
            self._link.relay(event, to=nodes)

    def _warn(self, message: str) -> None:
        if self._link:
            self._link.send({"type": "keeper.log", "message": message[-8000:]})

    def _on_exception(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if not isinstance(error, ConnectionError):
            self._warn(context["message"] + "\n" + "".join(traceback.format_exception(error) if error else ()))
