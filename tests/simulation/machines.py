"""What runs in the simulation: the real manager, the real agent core over a model of its keeper, and a user."""

import asyncio
import contextlib
import contextvars
import copy
import os
from functools import partial

from controlplane.bus.caller import Caller, Silence
from controlplane.errors import Refused
from controlplane.journal.seat import Seat
from controlplane.manager.service import Manager
from controlplane.store.sqlite import Store
from controlplane_agents.agent.core import AgentCore
from controlplane_agents.agent.network import LOCAL_ONLY
from controlplane_agents.agent.spec import Hardware, NodeSpec
from controlplane_agents.keeper.lifelines import Lifelines
from controlplane_agents.runtime.concurrency import first_of
from controlplane_agents.runtime.connection import stay_connected, until_lost
from controlplane_agents.runtime.port import Port
from controlplane_schemas import causes, routes
from controlplane_schemas.bus import BusError
from simulation.virtual import Process

ACCOUNT, USER = "head", "alice"


def environment_of(job_name):
    """Some jobs share one, so that it is not always sent."""
    return {"KIND": str(sum(job_name.encode()) % 3)}


class Machine:
    """Its supervisor starts the daemon again after a while."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.process, self.is_cut_off = None, False

    def start(self):
        if not (self.world.is_over or (self.process and self.process.alive)):
            self.process = Process(self.world, self, self.main)

    def on_death(self, _):
        self.world.note(f"{self.name} is dead")
        self.world.later(self.world.outage(), self.start)

    def connector(self, process, account=ACCOUNT):
        return partial(self.world.broker.connect, process, account)


class _MortalStore(Store):
    process = None

    def apply(self, position, changes):
        if not self.process.may_act():
            raise BusError("the process is dead")
        super().apply(position, changes)

    def replace_with(self, other):
        if not self.process.may_act():
            raise BusError("the process is dead")
        super().replace_with(other)


class Head(Machine):
    def __init__(self, world, name):
        super().__init__(world, name)
        self.store, self.clock_error, self.manager = _MortalStore(":memory:"), 0.0, None
        self.folder = os.path.join(world.folder, name)
        os.makedirs(self.folder, exist_ok=True)

    async def main(self, process):
        store = copy.copy(self.store)
        store.process = process
        seat, world = Seat(store, self.name, self.folder, self.name), self.world
        self.manager = Manager(
            self.connector(process), seat, world.policy, lambda: 1e9 + world.loop.now + self.clock_error
        )
        await self.manager.run()


class Keeper:
    """It runs each slot's launches in turn, and holds their outcomes until told to forget them."""

    def __init__(self, node):
        self.crashed, self.launches, self.reports, self.running = False, {}, {}, {}
        self._node, self._world = node, node.world
        self._lifelines = contextvars.Context().run(Lifelines, node.name, self._end)

    def hello(self):
        return {
            "held": [*(self.launches | self.reports)],
            "reports": list(self.reports.values()),
            "crashed": self.crashed,
        }

    def take(self, event):
        if event["type"] == "keeper.bury":
            self.crashed = False
            self.reports.update((report["launch"], report) for report in event["reports"])
            return
        if "heard" in event:
            self._lifelines.pulse(event["heard"])
        directives = list(event.get("directives", ()))
        for launch in event.get("work", {"launches": ()})["launches"]:
            if launch["id"] not in self.launches and launch["id"] not in self.reports:
                spec = event["work"]["spec"]
                self.launches[launch["id"]] = {**launch, "name": spec["name"]}
                if spec["env"] != environment_of(spec["name"]):
                    self._world.fail(f"{spec['name']} got the environment of another job")
                if "lifeline" in launch:
                    self._lifelines.add(launch["id"], launch["lifeline"])
            directives += [launch["directive"]] if "directive" in launch else []
        for directive in directives:
            launch = directive["launch"]
            if launch in self.running and "stop" in directive:
                self._world.later(
                    0.2, self._end, launch, causes.rank_failure("signal", 143, 0, self._node.name, "ended")
                )
            elif self._is_queued(launch) and (directive.get("recall") or "stop" in directive):
                self._report(launch, "returned")
        for launch in event.get("forget", ()):
            if launch in self.reports:
                del self.reports[launch]
                self.launches.pop(launch, None)
        self._advance()

    def _is_queued(self, launch):
        return launch in self.launches and launch not in self.running and launch not in self.reports

    def _advance(self):
        self._lifelines.check_if_due()
        for launch, given in list(self.launches.items()):
            if self._is_queued(launch) and all(self.launches[each]["slot"] != given["slot"] for each in self.running):
                seconds, code = self._world.promises.on_start(self._node.name, given)
                self.running[launch] = self._world.loop.now
                cause = causes.rank_failure("exit_code", code, 0, self._node.name, "failed") if code else None
                self._world.later(seconds, self._end, launch, cause, True)

    def _end(self, launch, cause, by_itself=False):
        if launch in self.running:
            self._world.promises.on_end(self._node.name, self.launches[launch], cause, by_itself)
            elapsed = self._world.loop.now - self.running.pop(launch)
            self._report(launch, "ended", elapsed=elapsed, output=0, **({"cause": cause} if cause else {}))
            self._world.later(0, self._advance)
        elif self._is_queued(launch):
            self._report(launch, "ended", cause=cause, output=0)

    def _report(self, launch, state, **fields):
        self._lifelines.discard(launch)
        report = self.reports[launch] = {"launch": launch, "state": state, **fields}
        self._node.tell_agent(lambda core: core.from_keeper(USER, {"type": "keeper.report", "reports": [report]}, []))

    def crash(self):
        """Its successor ends what it had started."""
        for launch in self.running:
            self._world.promises.on_end(self._node.name, self.launches[launch], None, False)
        for launch in self.launches:
            self._lifelines.discard(launch)
        self.crashed, self.launches, self.reports, self.running = True, {}, {}, {}


class Node(Machine):
    def __init__(self, world, name, cpus):
        super().__init__(world, name)
        self.spec = NodeSpec(name, Hardware(cpus), LOCAL_ONLY)
        self.identity = {"incarnation": "first", "cluster": None, "epoch": 0, "trust": None}
        self.keeper, self.agent = Keeper(self), None

    async def main(self, process):
        self.agent = Agent(self, process)
        await self.agent.run()

    def tell_agent(self, news):
        if (agent := self.agent) and agent.process.alive:
            self.world.loop.call_soon(agent.hear_keeper, news, context=agent.process.context)

    def crash_keeper(self):
        self.keeper.crash()
        if self.agent:
            self.agent.is_linked = False
        self.tell_agent(lambda core: self.agent.link(core.holdings.of(USER)))


class Agent:
    """The shell around the real core."""

    def __init__(self, node, process):
        self.process, self.is_linked, self._waiting = process, True, []
        self._node, self._port, self._sender = node, None, None
        self.core = AgentCore(node.spec, node.identity, self, lambda: os.urandom(8).hex())
        self.link([])

    def link(self, orphaned):
        self.is_linked, waiting, self._waiting = True, self._waiting, []
        self.core.keeper_hello(USER, self._node.keeper.hello(), orphaned)
        for event in waiting:
            self.to_keeper(USER, event)

    async def run(self):
        await first_of(
            stay_connected("agent", self._node.connector(self.process), self._serve, asyncio.Event()), self._tick()
        )

    async def _tick(self):
        while True:
            self.core.tick(self._node.world.loop.now)
            await asyncio.sleep(0.75)

    async def _serve(self, bus):
        port, name = Port(bus, "agent"), self._node.name
        bindings = [(routes.ORDERS, routes.node_key(name)), (routes.ORDERS, routes.ALL_NODES_KEY)]
        await port.listen(routes.node_queue(name), bindings, self._receive)
        self._port = port
        try:
            self.core.connect()
            await until_lost(bus)
        finally:
            self.core.disconnect()
            self._port = None

    def _receive(self, delivery):
        self._sender, was_joined = delivery.event["epoch"], self.core.joined
        self.core.from_manager(delivery.account, delivery.event)
        if delivery.event["type"] == "node.welcome" and self.core.joined and not was_joined and self.process.alive:
            self._node.world.promises.on_obeying(self._node.name, self._sender)
        self._sender = None
        self.core.flush()

    def hear_keeper(self, news):
        if self.process.alive:
            news(self.core)
            self.core.flush()

    def publish(self, event, *keys):
        if self._port:
            self._port.send(event, *keys)

    def to_keeper(self, owner, event):
        if not self.is_linked:
            self._waiting.append(event)
        elif self.process.may_act():
            if self._sender:
                self._node.world.promises.on_obeying(self._node.name, self._sender)
            self._node.world.context.run(self._node.keeper.take, event)

    def why_unserved(self, owner):
        return None

    def save(self, identity):
        if self.process.may_act():
            self._node.identity = identity

    def log(self, level, event, **details):
        self._node.world.note(f"{self._node.name}: {event} {details}")


class User(Machine):
    """It repeats each request under one id, over one connection after another, until it is answered."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self._caller, self._connected = None, asyncio.Event()

    async def main(self, process):
        await stay_connected("user", self.connector(process, USER), self._serve, asyncio.Event())

    async def _serve(self, bus):
        port = Port(bus, "user")
        caller = Caller(port)
        binding = (routes.REPLIES, routes.reply_key(USER, caller.token))
        await port.listen(caller.token, [binding], lambda delivery: caller.take(delivery.event))
        self._caller = caller
        self._connected.set()
        try:
            await until_lost(bus)
        finally:
            self._connected.clear()

    async def ask(self, request, hold=0):
        request_id = os.urandom(8).hex()
        while True:
            await self._connected.wait()
            with contextlib.suppress(Silence):
                try:
                    return await self._caller.call({**request, "id": request_id}, 1 + hold, hold)
                except Refused as refusal:
                    return {"code": refusal.code}
