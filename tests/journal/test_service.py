"""The manager as a service, on both buses: its epochs, and what it does with bad events."""

import asyncio
import json
import os
import weakref

import pytest

from controlplane_agents.runtime.connection import Fatal
from controlplane_schemas import routes, wire
from controlplane_schemas.limits import MAX_COMMAND_BYTES
from controlplane_schemas.validation import validated
from support.managers import Caller, jobs_in, leading, manager_on, running, submit_under
from support.simulated import SimulatedNode, job_spec, until


def test_a_job_runs_on_a_node_and_its_waiter_is_told(network, seat):
    async def scenario():
        async with leading(network, seat) as caller:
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


def test_each_start_has_a_higher_epoch_and_reuses_no_id(network, seat):
    async def scenario():
        seen = []
        for _ in range(3):
            async with leading(network, seat) as caller:
                status = await caller.status()
                seen.append((status["cluster"], status["epoch"], await caller.submit()))
        return seen

    seen = network.run(scenario())
    assert seen == [(seat.store.position().cluster, number, number) for number in (1, 2, 3)]


def test_a_journal_of_a_newer_version_stops_the_manager(network, seat):
    async def scenario():
        bus = await network.connect()
        await bus.declare()
        await bus.append(b'{"v":2}')
        with pytest.raises(Fatal, match="version 2"):
            await submit_under(network, seat)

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


def test_bad_events_are_answered_or_dead_lettered_and_the_manager_goes_on(network, seat):
    async def scenario():
        async with leading(network, seat) as caller:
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


def test_a_bad_event_does_not_spoil_its_batch(network, seat):
    async def scenario():
        async with leading(network, seat) as caller:
            batch = raw({"type": "job.submit", "id": "bad"}, {"type": "job.submit", "id": "good", "spec": job_spec()})
            return {reply["to"]: reply["type"] for reply in (await caller.send(batch), await caller.replies.get())}

    assert network.run(scenario()) == {"bad": "reply.error", "good": "reply.accepted"}


def test_the_owner_is_the_validated_account_unless_a_gateway_names_another(network, seat):
    async def scenario():
        async with leading(network, seat) as gateway:
            alice = await Caller.on(network, "alice")
            assert (await alice.ask("job.submit", {"as": "bob"}, spec=job_spec()))["code"] == "forbidden"
            await alice.submit(owner="bob")
            await gateway.ask("job.submit", {"as": "bob"}, spec=job_spec())

    network.run(scenario())
    assert [job["owner"] for job in jobs_in(seat)] == ["alice", "bob"]


def test_a_disk_that_is_down_to_its_reserve_is_named_in_the_status_and_the_refusal(network, seat, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((1, 1 << 20, 100_000, 9, 9, 0, 0, 0, 0, 0)))

    async def scenario():
        async with leading(network, seat) as caller:
            return (await caller.ask("job.submit", spec=job_spec()))["message"], await caller.status()

    refusal, status = network.run(scenario())
    assert status["components"][0]["health"] == "its disk is down to the reserve of 256 MiB"
    assert status["components"][0]["health"] in refusal


def test_a_lost_terms_state_is_freed_before_the_next_is_built(network, seat):
    async def scenario():
        buses = []

        async def connect():
            buses[:] = [await network.connect()]
            network.forget(buses[0])
            return buses[0]

        manager = manager_on(network, seat, connect)
        async with running(manager):
            await manager.leading.wait()
            await (await Caller.on(network)).submit(held=True)
            first = weakref.ref(manager.state)
            await buses.pop().close()
            await until(lambda: manager.state and manager.state.epoch == 2)
            return first()

    assert network.run(scenario()) is None
