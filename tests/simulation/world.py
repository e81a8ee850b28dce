"""One seed: a cluster, its work, a run of faults, and then calm until all has ended."""

import asyncio
import contextlib
import contextvars
import random
import sys
import tempfile
from collections import Counter
from unittest import mock

from controlplane.manager.policy import Policy
from simulation.broker import NOTICED_AFTER, FaultyBroker
from simulation.machines import ACCOUNT, USER, Head, Node, User, environment_of
from simulation.promises import Promises
from simulation.virtual import VirtualLoop, current_machine

_STORM_SECONDS = 8.0
_GIVE_UP_SECONDS = 200.0
# Idle polling is most of a seed's cost.
_SLOWER_POLLS = {
    "controlplane.manager.leader.TICK_SECONDS": 1.0,
    "controlplane.journal.standby._REPORT_SECONDS": 1.0,
    "controlplane.journal.election._POLL_SECONDS": 0.25,
    "controlplane_agents.runtime.connection._STANDBY_POLL_SECONDS": 0.7,
    "controlplane_agents.runtime.connection._SHORTEST_PAUSE": 0.3,
    "controlplane_agents.runtime.presence.HEARTBEAT_SECONDS": 10.0,
    "controlplane_agents.runtime.presence._UNANSWERED_SECONDS": 5.0,
    "controlplane_agents.runtime.presence._POLLS_TO_GET_READY": 0,
    "controlplane.bus.caller._PAUSE_SECONDS": 0.5,
    "controlplane.bus.caller._LONGEST_PAUSE_SECONDS": 0.5,
}


class Broken(AssertionError):
    pass


class _Log:
    """In place of structlog."""

    def __init__(self, world):
        self._world = world

    def info(self, event, **details):
        if self._world.story is not None:
            self._world.note(f"{current_machine()}: {event} {details}")

    debug = warning = error = info

    def exception(self, event, **details):
        self._world.fail(f"{event} {details}", sys.exception())


class World:
    def __init__(self, seed, folder, story):
        self.rng, self.loop, self.folder, self.story = random.Random(seed), VirtualLoop(), folder, story
        self.context, self.is_over, self.failure = contextvars.Context(), False, None
        self.tally = Counter()
        self.is_harsh = self.rng.random() < 0.5
        """Nodes may die or be given up. Otherwise no work may be lost."""
        trust = {"manager": ACCOUNT, "admins": [USER], "gateways": []}
        self.policy = Policy(trust, lost_after=self.rng.choice([10.0, 20.0]) if self.is_harsh else 300.0)
        self.broker, self.promises = FaultyBroker(self), Promises(self)
        self._specs, self._cancelled, self._is_calm = {}, set(), False

    def note(self, text):
        if self.story is not None:
            self.story.append(f"{self.loop.now:8.3f}  {text}")

    def fail(self, message, cause=None):
        if not (self.failure or self.is_over):
            self.note(message)
            self.failure = Broken(message)
            self.failure.__cause__ = cause
            self._main.cancel()

    def later(self, seconds, action, *arguments):
        self.loop.call_later(seconds, action, *arguments, context=contextvars.Context())

    def outage(self):
        return self.rng.random() * (0.5 if self._is_calm else self.rng.choice([0.1, 3, 8, 16 if self.is_harsh else 8]))

    def behaviour(self, name, attempt):
        seconds = 0.002 if "array" in self._specs[name] else self.rng.choice([0.01, 1, 4])
        outlasts_a_loss = self.is_harsh and attempt == 1 and "retries" in self._specs[name] and self.rng.random() < 0.4
        return 20 if outlasts_a_loss else seconds, self.rng.choice([0, 0, 0, 3])

    async def run(self):
        self._main, rng = asyncio.current_task(), self.rng
        self.heads = [Head(self, f"head{number}") for number in range(rng.choice([1, 2, 2, 2, 3]))]
        self.nodes = [Node(self, f"node{number}", rng.choice([1, 2])) for number in range(2)]
        self.user = User(self, "user")
        machines = [*self.heads, *self.nodes, self.user]
        for machine in machines:
            machine.start()
        self.broker.mishap_rate = rng.choice([0, 0, 0.03, 0.15])
        for _ in range(rng.randint(2, 6)):
            self.later(rng.uniform(0.5, _STORM_SECONDS), self._strike)
        self.later(_STORM_SECONDS, self._calm)
        try:
            async with asyncio.timeout(_GIVE_UP_SECONDS), asyncio.TaskGroup() as users:
                for number in range(rng.randint(2, 5)):
                    users.create_task(self._use(f"job{number}"))
            async with asyncio.timeout(_GIVE_UP_SECONDS):
                while not self._is_calm or any(node.keeper.launches for node in self.nodes):
                    await asyncio.sleep(0.5)
            self.promises.at_the_end(self._specs, self._cancelled)
        except TimeoutError:
            self.fail("promise 5 is broken: the work never ends, or a node never lets go of it")
        finally:
            self.is_over = True
            for machine in machines:
                machine.process.kill()

    async def _use(self, name):
        rng = self.rng
        options = rng.choice([{}, {}, {"array": "1-6"}, {"nodes": 2}, {"job_class": "background"}])
        options = {**options, **rng.choice([{}, {"retries": 1}])}
        spec = {"programs": [{"argv": ["work"], "tasks": options.get("nodes", 1)}], "cwd": "/", "name": name, **options}
        spec["env"] = environment_of(name)
        self._specs[name] = spec
        await asyncio.sleep(rng.uniform(0.2, _STORM_SECONDS))
        while (reply := await self.user.ask({"type": "job.submit", "spec": spec})).get("code") == "too_wide":
            await asyncio.sleep(1)
        self.promises.on_acknowledged(name, job := reply["job"])
        if rng.random() < 0.15:
            await asyncio.sleep(rng.random())
            self._cancelled.add(name)
            await self.user.ask({"type": "job.cancel", "job": job})
        while "job" in reply and (reply["type"] != "reply.job" or reply["job"]["ended"] is None):
            reply = await self.user.ask({"type": "job.wait", "job": job}, hold=4)
        if "job" not in reply:
            self.fail(f"promise 6 is broken: the waiter of {name} got {reply}")
        self.promises.ends_seen[name] = reply.get("job")

    def _calm(self):
        self._is_calm, self.broker.mishap_rate = True, 0

    def _strike(self):
        rng = self.rng
        leaders = [head for head in self.heads if head.manager and head.manager.leading.is_set()]
        head, node = rng.choice([*leaders * 2, *self.heads]), rng.choice(self.nodes)
        either = rng.choice([head, node])
        faults = [
            *[(self._crash, either), (self._crash, head), (self._freeze, either), (self._partition, either)],
            *[(self._stop, head), (self._step_clock, head), (self._split_lock, head), (self._expire_stream, head)],
            *[(self._lose_power, head), (self._wipe_broker, head)],
            *([(self._reboot, node), (self._crash_keeper, node), (self._remove, node)] if self.is_harsh else ()),
        ]
        fault, machine = rng.choice(faults)
        self.note(f"FAULT {fault.__name__.strip('_')} {machine.name}")
        self.tally[fault.__name__.strip("_")] += 1
        fault(machine)

    def _crash(self, machine):
        machine.process.effects_left = self.rng.randrange(12)

    def _freeze(self, machine):
        process, seconds = machine.process, self.outage()
        if process.alive:
            process.freeze()
            self.later(seconds, process.thaw)
            for bus in process.buses if seconds > NOTICED_AFTER else ():
                self.later(NOTICED_AFTER, self.broker.drop, bus)

    def _partition(self, machine, at_least=0):
        machine.is_cut_off = True
        for bus in machine.process.buses:
            bus.cut()
        self.later(at_least + self.outage(), setattr, machine, "is_cut_off", False)

    def _stop(self, head):
        self.loop.call_soon(head.manager.stop, context=head.process.context)

    def _step_clock(self, head):
        head.clock_error += self.rng.choice([-1, 1]) * self.rng.choice([5, 3600, 200_000, 1e8])

    def _split_lock(self, head):
        self.broker.split_lock()
        if self.rng.random() < 0.7:
            self._freeze(head)

    def _may_lose_stream(self):
        """Not while a store is empty, or has retired and knows nothing of its successor: see the promises' limits."""
        rosters = [head.store.roster() for head in self.heads]
        return all(rosters) and (len(rosters) == 1 or not any(roster["retired"] for roster in rosters))

    def _expire_stream(self, _):
        if self._may_lose_stream():
            self.broker.expire(self.rng.randint(1, 30))

    def _restart_broker(self):
        self.broker.go_down()
        self.later(self.outage() / 2, setattr, self.broker, "is_up", True)

    def _lose_power(self, head):
        head.process.kill()
        self._restart_broker()
        self.broker.lose_tail(self.rng.randint(0, 10))

    def _wipe_broker(self, _):
        self._restart_broker()
        if self._may_lose_stream():
            self.broker.stream, self.broker.first_offset = [], 0

    def _reboot(self, node):
        node.process.kill()
        node.keeper.crash()

    def _crash_keeper(self, node):
        node.crash_keeper()

    def _remove(self, node):
        self._partition(node, at_least=8)
        self.later(6.5, lambda: self.loop.create_task(self.user.ask({"type": "node.remove", "node": node.name})))


def simulate(seed, story=None, validate=False):
    """Raises Broken. `story` gets a line for each thing that happens. Validation is slow, and decides nothing."""
    with contextlib.ExitStack() as stack:
        world = World(seed, stack.enter_context(tempfile.TemporaryDirectory()), story)
        patches = {
            **_SLOWER_POLLS,
            "os.urandom": world.rng.randbytes,
            "random.uniform": world.rng.uniform,
            "controlplane.manager.leader.promote_survivors": lambda: None,
            "controlplane_agents.runtime.heap.release_memory": lambda: None,
            "structlog.get_logger": lambda **_: _Log(world),
        }
        if not validate:
            users = ("controlplane_agents.runtime.port", "controlplane.journal.replay")
            patches |= {f"{module}.validated": lambda event, _: event for module in users}
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        world.loop.set_exception_handler(lambda _, fault: world.fail(fault["message"], fault.get("exception")))
        with asyncio.Runner(loop_factory=lambda: world.loop) as runner, contextlib.suppress(asyncio.CancelledError):
            runner.run(world.run())
        for head in world.heads:
            head.store.close()
    if world.failure:
        world.failure.add_note(f"replay it from the tests folder with: python -m simulation {seed}")
        raise world.failure
    return world
