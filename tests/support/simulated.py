"""Stand-ins for what surrounds the manager: a network of either kind, and nodes that run nothing."""

import asyncio
import itertools
from collections import Counter, deque

from controlplane.bus.address import parse_address
from controlplane.bus.memory import MemoryBroker
from controlplane.bus.rabbit import RabbitBus
from controlplane.manager.core import ManagerCore
from controlplane.manager.policy import Policy
from controlplane.manager.queries import Queries
from controlplane.store.sqlite import Position, Store, encoded
from controlplane_schemas import routes, wire
from controlplane_schemas.names import node_account
from controlplane_schemas.validation import validated

TRUST = {"manager": "head", "admins": ["root"], "gateways": []}


async def until(condition):
    """The first true value of `condition()`. `Network.run` sets the deadline."""
    while not (value := condition()):
        await asyncio.sleep(0.002)
    return value


class Network:
    """Connections to a RabbitMQ `broker`, or with None to one in this process."""

    def __init__(self, broker=None):
        self.account = parse_address(broker.url).account if broker else "guest"
        self._broker = broker
        self._memory = MemoryBroker()
        self._buses = []

    @classmethod
    def for_test(cls, request, kind):
        if kind == "memory":
            return cls()
        request.getfixturevalue("broker_url")
        return cls(request.getfixturevalue("broker"))

    async def connect(self, account=None):
        if self._broker:
            url = self._broker.account_url(account) if account else self._broker.url
            bus = await RabbitBus.connect(parse_address(url))
        else:
            bus = await self._memory.connect(account or self.account)
        self._buses.append(bus)
        return bus

    def forget(self, bus):
        self._buses.remove(bus)

    async def disconnect_all(self):
        buses, self._buses = self._buses, []
        for bus in buses:
            await bus.close()

    async def wipe(self):
        await self.disconnect_all()
        self._memory = MemoryBroker()
        if self._broker:
            self._broker.clean()

    def run(self, scenario, seconds=30):
        """The scenario's result. An exception in any callback fails it too."""
        unhandled = []

        async def guarded():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
            try:
                async with asyncio.timeout(seconds):
                    return await scenario
            finally:
                await self.disconnect_all()

        result = asyncio.run(guarded())
        assert not unhandled, unhandled
        return result


def over_the_wire(event):
    """The event as its receiver would see it."""
    (decoded,) = wire.decode(next(wire.encode([event])))["events"]
    return validated(decoded, routes.ROUTES[event["type"]].exchange)


def job_spec(tasks=1, **options):
    return {"programs": [{"argv": ["/bin/true"], "tasks": tasks}], "cwd": "/", **options}


class SimulatedNode:
    """Speaks the agent's protocol. Its tasks end only when the test says so."""

    def __init__(self, name, cpus, **hardware):
        self.name, self.cpus, self.hardware = name, cpus, hardware
        self.reservation = None
        self.inbox, self.outbox = deque(), deque()
        self.launches, self.reports, self.directives = {}, {}, {}
        self.starts = Counter()
        """By (job, index)."""
        self.cluster = self.session = self.rejection = self.ticket = None
        self.welcomed = False
        self.incarnation = self.process = self.seq = self.applied = 0
        self._sessions = itertools.count()

    def hello(self):
        self.session, self.welcomed, self.seq, self.applied = f"s{next(self._sessions)}", False, 0, 0
        self._send(
            "node.hello",
            process=f"p{self.process}",
            incarnation=f"i{self.incarnation}",
            cluster=self.cluster if self.launches else None,
            cpus=self.cpus,
            **self.hardware,
            **({"ticket": self.ticket} if self.ticket else {}),
            held=list(self.launches),
            reports=list(self.reports.values()),
        )

    def restart_agent(self):
        self.process += 1
        self.inbox.clear()
        self.hello()

    def reboot(self):
        self.incarnation += 1
        self.launches, self.reports, self.directives = {}, {}, {}
        self.restart_agent()

    def beat(self, **fields):
        self.seq += 1
        self._send("node.report", seq=self.seq, applied=self.applied, **fields)

    def tell(self, launch, state, **fields):
        self.reports[launch] = {"launch": launch, "state": state, **fields}
        self.beat(reports=[self.reports[launch]])

    def _send(self, kind, **fields):
        self.outbox.append({"type": kind, "node": self.name, "session": self.session, **fields})

    def _in_state(self, state):
        return [launch for launch in self.launches if self.reports.get(launch, {"state": "queued"})["state"] == state]

    @property
    def running(self):
        return self._in_state("running")

    @property
    def queued(self):
        return self._in_state("queued")

    def finish(self, launch=None, exit_code=0, elapsed=1.0, **fields):
        launch = self.running[0] if launch is None else launch
        given = self.launches[launch]
        tasks = given["counts"][given["nodes"].index(self.name)]
        self.tell(launch, "ended", exit_codes=[exit_code] * tasks, elapsed=elapsed, **fields)
        self._advance()

    def receive(self, event):
        if event.get("session", self.session) != self.session:
            return
        self.ticket = event.get("ticket", self.ticket)
        if event["type"] == "node.rejected":
            self.rejection = event["message"]
        elif event["type"] == "node.welcome":
            self.welcomed, self.cluster = True, event["cluster"]
        elif event["type"] == "node.resync" or not self.welcomed or event["seq"] != self.applied + 1:
            self.hello()
        else:
            self.applied += 1
            self._obey(event)

    def _obey(self, orders):
        directives = orders.get("directives", [])
        self.reservation = orders.get("reservation", self.reservation)
        if work := orders.get("work"):
            for launch in work["launches"]:
                self.launches.setdefault(launch["id"], {**launch, "job": work["job"], "spec": work["spec"]})
            directives = [launch["directive"] for launch in work["launches"] if "directive" in launch] + directives
        self.directives.update((each["launch"], each) for each in directives if each["launch"] in self.launches)
        for launch in orders.get("forget", ()):
            if launch not in self.running:
                for table in (self.launches, self.reports, self.directives):
                    table.pop(launch, None)
        self._advance()

    def _advance(self):
        busy = {self.launches[launch]["slot"] for launch in self.running}
        for launch in self.queued:
            given, directive = self.launches[launch], self.directives.get(launch, {})
            if directive.get("recall") or "stop" in directive:
                self.tell(launch, "returned")
            elif given["slot"] not in busy:
                busy.add(given["slot"])
                self.reports[launch] = {"launch": launch, "state": "running"}
                self.starts[given["job"], given.get("index", 0)] += 1


class SimulatedCluster:
    """A manager's core and store with simulated nodes, in virtual time. Every event passes validation."""

    def __init__(self, **policy):
        self.store = Store(":memory:")
        self.policy = Policy(TRUST, **policy)
        self.nodes, self.notices, self.answers = {}, [], []
        self.now, self.epoch, self.entries = 1000.0, 0, 0
        self._ids = (f"c{number}" for number in itertools.count())
        self.restart()

    def restart(self):
        """Whatever has not been committed is lost."""
        self.epoch += 1
        self.core = ManagerCore(self.store, self.policy, "test", self.epoch)
        self.core.set_time(self.now)
        self.core.boot("head")
        self.queries = Queries(self.core.state, self.store, "head", lambda: 0)
        self.commit()

    def commit(self):
        changes, sends = self.core.settle()
        if changes:
            self.entries += 1
            self.store.apply(Position("test", "term", self.epoch, self.entries, 0), encoded(changes))
        for event, key in sends:
            if key is None:
                self.notices.append(over_the_wire(event))
            for node in self.nodes.values():
                if key in (routes.ALL_NODES_KEY, routes.node_key(node.name)):
                    node.inbox.append(over_the_wire(event))
        self._answer([], changes, tick=False)

    def _answer(self, asked, changes, tick):
        self.answers += [over_the_wire(event) for event, _ in self.queries.answer(asked, changes, self.now, tick)]

    def hear(self, node):
        self.core.report(node_account(node.name), over_the_wire(node.outbox.popleft()))

    def run(self, cut_off=()):
        """Carry messages until there are none. Those to and from the nodes that are `cut_off` are lost."""
        for _ in range(100):
            self.commit()
            for node in cut_off:
                node.inbox.clear()
                node.outbox.clear()
            if not any(node.inbox or node.outbox for node in self.nodes.values()):
                return
            for node in self.nodes.values():
                while node.inbox:
                    node.receive(node.inbox.popleft())
                while node.outbox:
                    self.hear(node)
        raise AssertionError("the manager and the nodes never stop talking")

    def tick(self, seconds):
        self.now += seconds
        self.core.set_time(self.now)
        self.core.tick(seconds)

    def pass_time(self, seconds, cut_off=()):
        for _ in range(seconds):
            for node in self.nodes.values():
                node.beat()
            self.run(cut_off)
            self.tick(1)
            self.run(cut_off)
            self._answer([], [], tick=True)

    def add_node(self, name, cpus, **hardware):
        node = self.nodes[name] = SimulatedNode(name, cpus, **hardware)
        node.hello()
        self.run()
        return node

    def event(self, kind, /, **fields):
        return over_the_wire({"type": kind, "id": next(self._ids), **fields})

    def command(self, kind, /, user="alice", cut_off=(), **fields):
        reply = self.core.command(user, self.event(kind, **fields))
        self.run(cut_off)
        return over_the_wire(reply)

    def submit(self, tasks=1, user="alice", cut_off=(), **options):
        return self.command("job.submit", user, cut_off, spec=job_spec(tasks, **options))["job"]

    def ask(self, kind, user="alice", **fields):
        """The reply, or None if the question is held. Then it will come to `answers`."""
        before = len(self.answers)
        self._answer([Queries.question(user, self.event(kind, **fields), "key", self.now)], [], tick=False)
        return self.answers.pop() if len(self.answers) > before else None

    def job(self, job, index=None):
        return self.ask("job.show", job=job, index=index)["job"]

    def finish_all(self, elapsed=1.0):
        self.run()
        while busy := [node for node in self.nodes.values() if node.running]:
            for node in busy:
                node.finish(elapsed=elapsed)
            self.run()
