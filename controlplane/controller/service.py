"""The device controller's shell."""

import asyncio
import contextlib
from typing import Any

import structlog

from controlplane.bus.caller import Caller
from controlplane.controller.desk import Desk
from controlplane.controller.topology import Topologies
from controlplane.errors import Refused
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.connection import Fatal, stand_by, stay_connected, until_lost
from controlplane_agents.runtime.port import Delivery, Port
from controlplane_agents.runtime.presence import Presence
from controlplane_schemas import routes
from controlplane_schemas.bus import Bus, Connect
from controlplane_schemas.trust import Forbidden, Trust, caller
from controlplane_schemas.wire import error_reply


class Controller:
    def __init__(self, connect: Connect) -> None:
        self.leading = asyncio.Event()
        self.invalid_events = 0
        self._topologies: Topologies | None = None
        self._connect = connect
        self._log = structlog.get_logger(component="controller")
        self._stopping = asyncio.Event()
        self._presence = Presence("controller")

    def stop(self) -> None:
        self._stopping.set()

    @property
    def health(self) -> dict[str, str]:
        return {"controller": self._presence.health(self.leading.is_set())}

    async def survey(self, seconds: float) -> list[dict[str, Any]]:
        """The state of each topology that is up and can be had in that time. A standby knows of none."""
        topologies, states = self._topologies, []
        if topologies is None:
            return []

        async def look_at(name: str) -> None:
            with contextlib.suppress(Refused):
                topology = await topologies.get(name)
                await topology.survey()
                states.append(topology.reply("", None))

        with contextlib.suppress(Refused, TimeoutError):
            async with asyncio.timeout(seconds):
                listing = await topologies.ask_manager({"type": "topology.list"})
                await asyncio.gather(*(look_at(record["name"]) for record in listing["records"]))
        return states

    def _count_invalid(self) -> None:
        self.invalid_events += 1

    async def run(self) -> None:
        await stay_connected("controller", self._connect, self._serve, self._stopping)

    async def _serve(self, bus: Bus) -> None:
        lock = (routes.CONTROLLER_QUEUE, routes.CONTROLLER_KEY)
        if not (await bus.claim(lock[0]) or await stand_by(bus, *lock, self._presence, self._stopping)):
            return
        port = Port(bus, "controller", self._count_invalid)
        own, inbox = Caller(port), asyncio.Queue[Delivery]()

        def receive(delivery: Delivery) -> None:
            if "to" in delivery.event:
                if routes.may_answer(delivery.account, delivery.event):
                    own.take(delivery.event)
                    self._presence.take(delivery.event)
            else:
                inbox.put_nowait(delivery)

        replies = (routes.REPLIES, routes.reply_key(bus.account, own.token))
        await port.listen(routes.CONTROLLER_QUEUE, [(routes.COMMANDS, routes.CONTROLLER_KEY), replies], receive)
        try:
            beating = self._presence.keep_beating(bus, "leader", own.token, self._stopping)
            await first_of(self._lead(port, own, inbox), beating, until_lost(bus), self._stopping.wait())
        finally:
            self.leading.clear()
            self._topologies = None

    async def _lead(self, port: Port, own: Caller, inbox: "asyncio.Queue[Delivery]") -> None:
        epoch = (await _insist(own, {"type": "controller.register"}))["job"]
        listing = await _insist(own, {"type": "topology.list"})
        self._topologies = Topologies(own, epoch)
        desk, tasks = Desk(self._topologies), set[asyncio.Task[None]]()
        for record in listing["records"]:
            if record["operation"] and "result" not in record["operation"]:
                self._log.info("resuming", topology=record["name"], command=record["operation"]["verb"])
                desk.resume(record["name"], record["operation"])
        self._log.info("leading", epoch=epoch)
        self.leading.set()
        try:
            while True:
                task = asyncio.create_task(self._answer(port, desk, listing["trust"], await inbox.get()))
                tasks.add(task)
                task.add_done_callback(tasks.discard)
        finally:
            desk.close()
            for task in tasks:
                task.cancel()

    async def _answer(self, port: Port, desk: Desk, trust: Trust, delivery: Delivery) -> None:
        request = delivery.event
        try:
            if routes.key_of(request) != routes.CONTROLLER_KEY:
                raise Forbidden(f"{request['type']} is not for the device controller")
            reply = await desk.answer(caller(trust, delivery.account, delivery.acting_for), request)
        except Forbidden as error:
            reply = error_reply(request["id"], "forbidden", str(error))
        except Refused as error:
            reply = error_reply(request["id"], error.code, str(error))
        except Exception as error:
            self._log.exception("a request could not be handled", type=request["type"])
            reply = error_reply(request["id"], "fault", f"the device controller failed: {error!r}; see its log")
        port.reply(delivery, reply)


async def _insist(own: Caller, request: dict[str, Any]) -> Any:
    try:
        return await own.call(request, float("inf"))
    except Refused as error:
        raise Fatal(str(error)) from None
