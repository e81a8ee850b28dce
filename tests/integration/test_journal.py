"""The manager as a service, on both buses: its journal, its lock, and what it does with bad events."""

import asyncio
import contextlib
import itertools
import json

import pytest

from controlplane.manager import journal
from controlplane.manager.journal import Journal
from controlplane.manager.policy import Policy
from controlplane.manager.service import Manager
from controlplane.store.sqlite import Store
from controlplane_agents.runtime.connection import Fatal, first_of
from controlplane_schemas import routes, wire
from controlplane_schemas.limits import MAX_COMMAND_BYTES
from controlplane_schemas.validation import validated
from support.simulated import Network, SimulatedNode, job_spec, until

_numbers = itertools.count()


@pytest.fixture(params=["memory", "rabbit"])
def network(request):
    return Network.for_test(request, request.param)


@pytest.fixture
def store():
    with contextlib.closing(Store(":memory:")) as opened:
        yield opened


@pytest.fixture
def other():
    with contextlib.closing(Store(":memory:")) as opened:
        yield opened


def manager_on(network, store, connect=None):
    return Manager(
        connect or network.connect, store, Policy({"manager": network.account, "admins": [], "gateways": []})
    )


@contextlib.asynccontextmanager
async def running(manager):
    task = asyncio.ensure_future(manager.run())
    try:
        yield task
    finally:
        manager.stop()
        await task


@contextlib.asynccontextmanager
async def leading(network, store, connect=None):
    """Run a manager, and give a Caller once it leads."""
    manager = manager_on(network, store, connect)
    async with running(manager) as task:
        await first_of(manager.leading.wait(), asyncio.wait([task]))
        if task.done():
            task.result()
        yield await Caller.on(network)


async def submit_under(network, store, jobs=1, **options):
    """One term of office. Returns the ids of the jobs that were submitted in it."""
    async with leading(network, store) as caller:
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


def copy(source, target):
    source._db.backup(target._db)


def jobs_in(store):
    return store.jobs({"ended": True}, 1000)[0]


def test_a_job_runs_on_a_node_and_its_waiter_is_told(network, store):
    async def scenario():
        async with leading(network, store) as caller:
            node = SimulatedNode("n1", 1)

            def on_orders(message):
                for event in wire.decode(message.body)["events"]:
                    node.receive(validated(event, routes.ORDERS))
                while node.running:
                    node.finish(elapsed=0.001)
                flush()

            def flush():
                for body in wire.encode(node.outbox):
                    caller.bus.publish(routes.REPORTS, [routes.node_key("n1")], body)
                node.outbox.clear()

            await caller.bus.consume(routes.node_queue("n1"), [(routes.ORDERS, routes.node_key("n1"))], on_orders)
            node.hello()
            flush()
            return (await caller.ask("job.wait", job=await caller.submit(array="1-200")))["job"]

    assert network.run(scenario())["elements"] == {"completed": 200}


def test_each_start_has_a_higher_epoch_and_reuses_no_id(network, store):
    async def scenario():
        seen = []
        for _ in range(3):
            async with leading(network, store) as caller:
                status = await caller.status()
                seen.append((status["cluster"], status["epoch"], await caller.submit()))
        return seen

    seen = network.run(scenario())
    assert seen == [(store.position().cluster, number, number) for number in (1, 2, 3)]


@pytest.mark.parametrize("piece_bytes", [100, 1 << 20])
def test_an_empty_store_and_then_an_older_one_catch_up(network, store, other, monkeypatch, piece_bytes):
    monkeypatch.setattr(journal, "_PIECE_BYTES", piece_bytes)

    async def scenario():
        return [await submit_under(network, each, 2, env={"A": "\udcff"}) for each in (store, other, store)]

    assert network.run(scenario()) == [[1, 2], [3, 4], [5, 6]]
    assert jobs_in(store)[:4] == jobs_in(other)
    assert other.environment(other.spec(1)["environment"]) == {"A": "\udcff"}
    assert store.position().epoch == 3


def test_another_clusters_journal_is_refused_and_left_usable(network, store, other):
    async def scenario():
        await submit_under(network, other, 10)
        await network.wipe()
        await submit_under(network, store)
        before = other.position()
        with pytest.raises(Fatal, match=f"belongs to cluster {store.position().cluster}"):
            await submit_under(network, other)
        assert other.position() == before
        assert await submit_under(network, store) == [2]

    network.run(scenario())


def test_the_last_leader_reseeds_a_wiped_broker_which_an_empty_store_then_cannot_join(network, store, other):
    async def scenario():
        await submit_under(network, store, 5)
        await network.wipe()
        assert await submit_under(network, store) == [6]
        with pytest.raises(Fatal, match="no longer holds entry 1"):
            await submit_under(network, other)
        assert await submit_under(network, store) == [7]

    network.run(scenario())


@pytest.mark.parametrize("theirs", [1, 6, 12])
def test_a_store_whose_history_has_forked_from_the_journals_is_refused(network, store, other, theirs):
    async def scenario():
        await submit_under(network, store)
        copy(store, other)
        for _ in range(2):
            await submit_under(network, store, 2)
        await network.wipe()
        await submit_under(network, other, theirs)
        before = store.position()
        with pytest.raises(Fatal, match="copy its manager folder"):
            await submit_under(network, store)
        assert store.position() == before

    network.run(scenario())


def test_entries_of_a_replaced_leader_are_void(network, store, other):
    async def scenario():
        bus = await network.connect()
        await bus.declare()
        with contextlib.closing(Store(":memory:")) as stale:
            replaced = await Journal.take_over(bus, stale)
            await replaced.record([("environments", ("kept",), {})])
            current = await Journal.take_over(bus, store)
            await current.record([("environments", ("new",), {})])
            await replaced.record([("environments", ("void",), {})])
            await replaced.record([("environments", ("void",), {})])
        for each in (store, other):
            await Journal.take_over(bus, each)
            assert [each.environment(name) for name in ("kept", "new", "void")] == [{}, {}, None]

    network.run(scenario())


@pytest.mark.parametrize(("confirmed", "applied"), [(1, False), (1000, True)])
def test_a_submit_cut_off_before_its_commit_is_applied_once_when_repeated(
    network, store, monkeypatch, confirmed, applied
):
    monkeypatch.setattr(journal, "_PIECE_BYTES", 200)
    command = {"id": "same", "spec": job_spec()}

    async def scenario():
        buses = []

        async def connect():
            buses.append(await network.connect())
            return buses[-1]

        async def append_then_fail(body):
            await append(body)
            (entry,) = wire.decode(body)["events"]
            if entry["piece"] + 1 in (confirmed, entry["pieces"]):
                await buses[0].close()
                raise await buses[0].wait_closed()

        async with leading(network, store, connect) as caller:
            append, buses[0].append = buses[0].append, append_then_fail
            unanswered = asyncio.ensure_future(caller.ask("job.submit", **command))
            await until(lambda: store.position().epoch == 2)
            assert not unanswered.done()
            unanswered.cancel()
            assert len(jobs_in(store)) == applied
            assert (await caller.ask("job.submit", **command))["job"] == 1
        assert await submit_under(network, store) == [2]

    network.run(scenario())


def test_a_standby_waits_and_then_takes_over_with_all_that_was_acknowledged(network, store, other):
    async def scenario():
        tries = []

        async def connect():
            tries.append(await network.connect())
            return tries[-1]

        standby = manager_on(network, other, connect)
        async with contextlib.AsyncExitStack() as stack:
            async with leading(network, store) as caller:
                await stack.enter_async_context(running(standby))
                await until(lambda: len(tries) > 1)
                assert (await caller.submit(), standby.leading.is_set()) == (1, False)
            await standby.leading.wait()
            assert (await caller.submit(), (await caller.status())["epoch"]) == (2, 2)

    network.run(scenario())


def test_a_journal_of_a_newer_version_stops_the_manager(network, store):
    async def scenario():
        bus = await network.connect()
        await bus.declare()
        await bus.append(b'{"v":2}')
        with pytest.raises(Fatal, match="version 2"):
            await submit_under(network, store)

    network.run(scenario())


def raw(*events, **header):
    return json.dumps({"v": 1, **header, "events": events}).encode()


BAD_MESSAGES = [
    (b"\xff not JSON", "malformed"),
    (raw(**{"as": 7}), "malformed"),
    (bytes(MAX_COMMAND_BYTES + 1), "too_large"),
    (raw(v=2), "version"),
    (raw({"type": "job.teleport", "id": "x"}), "unknown_event"),
    (raw({"type": "node.resync", "id": "x"}), "misrouted"),
    (raw({"type": "job.submit", "id": "x", "spec": job_spec(0)}), "invalid"),
    (raw({"type": "output.locate", "id": "x", "job": 1, "open": [2**64]}), "invalid"),
]


def test_bad_events_are_answered_or_dead_lettered_and_the_manager_goes_on(network, store):
    async def scenario():
        async with leading(network, store) as caller:
            await caller.submit()
            dead = asyncio.Queue()
            await caller.bus.consume("cplane.t", [(routes.DEAD, "#")], dead.put_nowait)
            for body, code in BAD_MESSAGES:
                assert (await caller.send(body))["code"] == code
                caller.bus.publish(routes.COMMANDS, [routes.MANAGER_KEY], body)
                assert (await dead.get()).body[:100] == body[:100]
            assert (await caller.status())["invalid_events"] == 2 * len(BAD_MESSAGES)
            assert dead.empty()

    network.run(scenario())


def test_a_bad_event_does_not_spoil_its_batch(network, store):
    async def scenario():
        async with leading(network, store) as caller:
            batch = raw({"type": "job.submit", "id": "bad"}, {"type": "job.submit", "id": "good", "spec": job_spec()})
            return {reply["to"]: reply["type"] for reply in (await caller.send(batch), await caller.replies.get())}

    assert network.run(scenario()) == {"bad": "reply.error", "good": "reply.accepted"}


def test_the_owner_is_the_validated_account_unless_a_gateway_names_another(network, store):
    async def scenario():
        async with leading(network, store) as gateway:
            alice = await Caller.on(network, "alice")
            assert (await alice.ask("job.submit", {"as": "bob"}, spec=job_spec()))["code"] == "forbidden"
            await alice.submit(owner="bob")
            await gateway.ask("job.submit", {"as": "bob"}, spec=job_spec())

    network.run(scenario())
    assert [job["owner"] for job in jobs_in(store)] == ["alice", "bob"]
