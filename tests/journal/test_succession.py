"""Standbys, takeover, and which store may lead."""

import asyncio
import contextlib
import shutil
from pathlib import Path

import pytest

from controlplane.journal import writer
from controlplane.journal.election import Election
from controlplane.store.sqlite import Store
from controlplane_agents.runtime.connection import Fatal
from controlplane_agents.runtime.port import Port
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import BusError
from support.managers import Caller, jobs_in, leading, manager_on, running, submit_under
from support.simulated import job_spec, until


def members(seat):
    return sorted((seat.store.roster() or {"members": {}})["members"].values())


async def crash(task):
    task.cancel()
    await asyncio.wait([task])


@contextlib.asynccontextmanager
async def pair(network, seat, other):
    """A leader and a standby that is in step, as tasks, and a caller."""
    managers = [manager_on(network, seat), manager_on(network, other)]
    tasks = [asyncio.ensure_future(managers[0].run())]
    try:
        await managers[0].leading.wait()
        tasks.append(asyncio.ensure_future(managers[1].run()))
        await until(lambda: (tasks[1].done() and tasks[1].result()) or members(other) == ["first", "second"])
        yield *tasks, await Caller.on(network)
    finally:
        for task in reversed(tasks):
            await crash(task)


async def refusal(network, seat):
    """What users are told by a manager that may not lead."""
    async with running(manager_on(network, seat)):
        reply = await insist(network, "job.submit", spec=job_spec())
    assert reply["code"] == "unavailable"
    return reply["message"]


async def insist(network, kind, **fields):
    while True:
        with contextlib.suppress(TimeoutError, BusError):
            async with asyncio.timeout(0.3):
                return await (await Caller.on(network)).ask(kind, **{"id": "insisted", **fields})
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("piece_bytes", [100, 1 << 20])
def test_after_a_clean_stop_any_store_that_catches_up_may_lead(network, seat, other, monkeypatch, piece_bytes):
    monkeypatch.setattr(writer, "_PIECE_BYTES", piece_bytes)

    async def scenario():
        return [await submit_under(network, each, 2, env={"A": "\udcff"}) for each in (seat, other, seat)]

    assert network.run(scenario()) == [[1, 2], [3, 4], [5, 6]]
    assert jobs_in(seat)[:4] == jobs_in(other)
    assert other.store.environment(other.store.spec(1)["environment"]) == {"A": "\udcff"}


def test_a_standby_has_each_job_before_it_is_acknowledged_and_takes_over(network, seat, other):
    async def scenario():
        async with pair(network, seat, other) as (leader, _, caller):
            for _ in range(20):
                assert await caller.submit() == jobs_in(other)[-1]["id"]
            await until(lambda: seat.store.components())
            await crash(leader)
            assert (await insist(network, "job.submit", spec=job_spec()))["job"] == 21
            async with running(manager_on(network, seat)):
                await until(lambda: members(seat) == ["first", "second"] and len(jobs_in(seat)) == 21)
                await until(lambda: other.store.components())
        events = [event for event in other.store.notices(0, 100, None) if event["type"].startswith("manager.")]
        return [(event["type"].removeprefix("manager."), event["role"]) for event in events]

    expected = [("boot", "leader"), ("boot", "standby"), ("lost", "leader"), ("role", "leader"), ("boot", "standby")]
    assert network.run(scenario())[:5] == expected


def test_a_standby_that_was_dropped_may_not_take_over_unless_forced(network, seat, other):
    async def scenario():
        async with pair(network, seat, other) as (_, standby, caller):
            await crash(standby)
            assert (await caller.submit(), members(seat)) == (1, ["first"])
        assert "was not in step with the last leader; start the manager on first" in await refusal(network, other)
        other.take_over = True
        assert await submit_under(network, other) == [2]

    network.run(scenario())


def test_on_a_wiped_broker_the_last_leader_goes_on_and_a_new_standby_gets_a_copy(network, seat, other):
    async def scenario():
        await submit_under(network, seat, 3, env={"BIG": "x" * 1_500_000})
        await network.wipe()
        async with pair(network, seat, other) as (_, _, caller):
            assert await caller.submit() == 4
            assert jobs_in(other) == jobs_in(seat)
        assert {path.name for each in (seat, other) for path in Path(each.folder).glob("*.db")} == {"store.db"}

    network.run(scenario())


def test_a_standby_behind_the_streams_start_notices_the_gap(network, seat, other):
    async def scenario():
        async with pair(network, seat, other) as (_, standby, caller):
            await crash(standby)
            await caller.submit()
        await network.wipe()
        async with pair(network, seat, other):
            await until(lambda: jobs_in(other))
        assert not list(Path(other.folder).glob("replaced*"))

    network.run(scenario())


def test_on_a_wiped_broker_a_store_waits_for_each_that_may_be_newer(network, seat, other):
    async def scenario():
        async with pair(network, seat, other) as (leader, _, _):
            await crash(leader)
            await insist(network, "job.submit", spec=job_spec())
        await network.wipe()
        assert "the manager on second may have a newer store" in await refusal(network, seat)
        async with running(manager_on(network, seat)):
            await insist(network, "cluster.status")
            assert await submit_under(network, other) == [2]

    network.run(scenario())


def test_a_copy_of_the_folder_or_a_store_that_a_node_knows_to_be_old_does_not_reseed(network, seat, new_seat, tmp_path):
    async def scenario():
        await submit_under(network, seat)
        shutil.copytree(seat.folder, tmp_path / "copy")
        await network.wipe()
        assert "was not in step" in await refusal(network, new_seat("copy"))
        port = Port(await network.connect(), "test")
        election, told = Election(port, seat), []
        election.hear(
            {"type": "node.hello", "node": "n1", "served": {"cluster": seat.store.position().cluster, "epoch": 2}}
        )
        task = asyncio.ensure_future(election.run(0, told.append))
        assert "node n1 has served a later leader" in (await until(lambda: told))[0]
        await crash(task)

    network.run(scenario())


def test_a_forced_old_store_reuses_no_id_and_the_newer_one_is_kept_aside(network, seat, other):
    async def scenario():
        await submit_under(network, other)
        await submit_under(network, seat, 2)
        await network.wipe()
        other.identity, other.take_over = "restored", True
        async with leading(network, other) as caller, running(manager_on(network, seat)):
            assert await caller.submit() == 1_000_002
            assert (await caller.ask("job.show", job=1))["job"]["reason"] == "held"
            await until(lambda: jobs_in(seat) == jobs_in(other))

    network.run(scenario())
    (kept,) = Path(seat.folder).glob("replaced-*.db")
    with contextlib.closing(Store(str(kept))) as store:
        assert store.job(3)


@pytest.mark.parametrize("is_led", [False, True])
def test_another_clusters_journal_is_refused_and_left_usable(network, seat, other, is_led):
    async def scenario():
        await submit_under(network, other, 10)
        await network.wipe()
        await submit_under(network, seat)
        before = other.store.position()
        async with leading(network, seat) if is_led else contextlib.nullcontext():
            with pytest.raises(Fatal, match="virtual host of its own"):
                await submit_under(network, other)
        assert other.store.position() == before
        assert await submit_under(network, seat) == [2]

    network.run(scenario())


def test_a_replaced_leader_that_still_has_its_lock_acknowledges_nothing(network, seat, other):
    async def scenario():
        async with pair(network, seat, other) as (_, _, caller):
            await caller.submit()
            await caller.bus.append(next(wire.encode([{"type": "journal.marker", "term": "usurper"}])))
            unanswered = asyncio.ensure_future(caller.submit(name="void"))
            await until(lambda: unanswered.done() or other.store.position().epoch > 1)
            assert not unanswered.done()
            unanswered.cancel()

    network.run(scenario())


@pytest.mark.parametrize(("confirmed", "applied"), [(1, False), (1000, True)])
def test_a_submit_cut_off_before_its_commit_is_applied_once_when_repeated(
    network, seat, monkeypatch, confirmed, applied
):
    monkeypatch.setattr(writer, "_PIECE_BYTES", 200)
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

        async with leading(network, seat, connect) as caller:
            append, buses[0].append = buses[0].append, append_then_fail
            unanswered = asyncio.ensure_future(caller.ask("job.submit", **command))
            await until(lambda: seat.store.position().epoch == 2)
            assert not unanswered.done()
            unanswered.cancel()
            assert len(jobs_in(seat)) == applied
            assert (await caller.ask("job.submit", **command))["job"] == 1
        assert await submit_under(network, seat) == [2]

    network.run(scenario())


def test_only_the_leaders_account_stands_by_and_only_admins_copy_the_store(network, seat):
    async def scenario():
        async with leading(network, seat):
            alice = await Caller.on(network, "alice")
            progress = await alice.ask("journal.progress", store="s", host="h", last=None)
            return progress["code"], (await alice.ask("store.read", copy="c", offset=0))["code"]

    assert network.run(scenario()) == ("forbidden", "forbidden")


def test_an_onlooker_on_the_commands_does_not_keep_a_standby_from_taking_over(network, seat, other, monkeypatch):
    monkeypatch.setattr("controlplane_agents.runtime.connection._POLLS_A_CLAIM", 3)

    async def scenario():
        async with pair(network, seat, other) as (leader, _, caller):
            await caller.bus.consume("cplane.onlooker", [(routes.COMMANDS, "#")], lambda _: None)
            await crash(leader)
            await until(lambda: members(other) == ["second"])
        return other.store.position().epoch

    assert network.run(scenario()) == 2


@pytest.mark.parametrize("network", ["memory"], indirect=True)
def test_what_a_stream_loses_with_the_leaders_power_is_still_with_the_standby(network, seat, other):
    async def scenario():
        async with pair(network, seat, other) as (leader, _, caller):
            jobs = [await caller.submit() for _ in range(5)]
            leader.cancel()
            await network.disconnect_all()
            for _ in jobs:
                network._memory.journal.pop()
            return (await insist(network, "job.submit", spec=job_spec()))["job"]

    assert network.run(scenario()) == 6 == len(jobs_in(other))


def test_a_leader_whose_store_cannot_be_written_lets_go_and_acknowledges_nothing_more(network, seat, other):
    async def scenario():
        async with pair(network, seat, other) as (leader, _, caller):
            seat.store._db.execute("PRAGMA max_page_count = 1")
            command = {"id": "insisted", "spec": job_spec(env={"BIG": "x" * 100_000})}
            unanswered = asyncio.ensure_future(caller.ask("job.submit", **command))
            with pytest.raises(Fatal, match="disk is full"):
                await leader
            assert not unanswered.done()
            unanswered.cancel()
            return (await insist(network, "job.submit", **command))["job"]

    assert network.run(scenario()) == 1 == len(jobs_in(other))
