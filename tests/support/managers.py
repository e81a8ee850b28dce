"""Managers that run as services in the test's own process."""

import asyncio
import contextlib
import itertools

from controlplane.manager.policy import Policy
from controlplane.manager.service import Manager
from controlplane_agents.runtime.concurrency import first_of
from controlplane_schemas import routes, wire
from controlplane_schemas.validation import validated
from support.simulated import job_spec

_numbers = itertools.count()


def manager_on(network, seat, connect=None):
    return Manager(connect or network.connect, seat, Policy({"manager": network.account, "admins": [], "gateways": []}))


@contextlib.asynccontextmanager
async def running(manager):
    task = asyncio.ensure_future(manager.run())
    try:
        yield task
    finally:
        manager.stop()
        await task


@contextlib.asynccontextmanager
async def leading(network, seat, connect=None):
    """Run a manager, and give a Caller once it leads."""
    manager = manager_on(network, seat, connect)
    async with running(manager) as task:
        await first_of(manager.leading.wait(), asyncio.wait([task]))
        if task.done():
            task.result()
        yield await Caller.on(network)


async def submit_under(network, seat, jobs=1, **options):
    """One term of office. Returns the ids of the jobs that were submitted in it."""
    async with leading(network, seat) as caller:
        return [await caller.submit(**options) for _ in range(jobs)]


class Caller:
    def __init__(self, bus):
        self.bus, self.token, self.replies = bus, f"t{next(_numbers)}", asyncio.Queue()

    @classmethod
    async def on(cls, network, account=None):
        caller = cls(await network.connect(account))
        key = routes.reply_key(caller.bus.account, caller.token)
        await caller.bus.consume(f"cplane.reply.{key}", [(routes.REPLIES, key)], caller._receive)
        return caller

    def _receive(self, message):
        for event in wire.decode(message.body)["events"]:
            self.replies.put_nowait(validated(event, routes.REPLIES))

    async def send(self, body):
        self.bus.publish(routes.COMMANDS, [routes.MANAGER_KEY], body, self.token)
        return await self.replies.get()

    async def ask(self, kind, header=(), **fields):
        event = {"type": kind, "id": f"c{next(_numbers)}", **fields}
        return await self.send(next(wire.encode([event], **dict(header))))

    async def submit(self, **options):
        return (await self.ask("job.submit", spec=job_spec(**options)))["job"]

    async def status(self):
        return (await self.ask("cluster.status"))["status"]


def jobs_in(seat):
    return seat.store.jobs({"ended": True}, 1000)[0]
