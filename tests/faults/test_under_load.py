"""Each part of a busy cluster fails in turn. `under_load` then checks the promises against the tasks' own ledger."""

import asyncio
import signal

import pytest

from controlplane.bus.address import parse_address
from controlplane.bus.rabbit import RabbitBus
from controlplane_schemas import routes
from support.broker import PrivateBroker, wait_until
from support.broker_cluster import BrokerCluster
from support.cluster import is_running
from support.namespaces import FAR, HEAD, Network
from support.rig import Rig, trial_on, under_load

pytestmark = pytest.mark.timeout(400)
slow = pytest.mark.slow_fault


def test_the_leader_is_killed_and_returns_and_so_does_its_successor(broker_url, tmp_path):
    with trial_on(broker_url, tmp_path) as trial:
        rig = trial.rig
        for _ in range(2):
            rig.kill(victim := rig.leader)
            trial.load.wait_for_progress()
            assert rig.leader != victim
            rig.revive(victim)
            trial.recover()


def test_the_leader_freezes_and_wakes_to_find_itself_replaced(broker_url, tmp_path):
    with trial_on(broker_url, tmp_path) as trial:
        rig, victim = trial.rig, trial.rig.leader
        with rig.frozen(victim):
            trial.load.wait_for_progress()
            epoch = rig.client.status().epoch
        trial.recover()
        assert (rig.standby, rig.client.status().epoch) == (victim, epoch)


@slow
def test_the_standby_freezes_and_later_takes_over(broker_url, tmp_path):
    with trial_on(broker_url, tmp_path) as trial:
        rig = trial.rig
        with rig.frozen(rig.standby):
            trial.load.wait_for_progress()
        trial.recover()
        rig.kill(victim := rig.leader)
        trial.load.wait_for_progress()
        rig.revive(victim)


def test_each_agent_is_killed(broker_url, tmp_path):
    with trial_on(broker_url, tmp_path) as trial:
        for node in ("node1", "node2"):
            _, pid = trial.start_long_task(f"on-{node}", node)
            trial.rig.kill(node)
            trial.rig.revive(node)
            wait_until(lambda node=node: trial.rig.log(node).count('"joined"') > 1, "the agent to join again", 30)
            trial.recover()
            assert is_running(pid)


def test_a_keeper_is_killed(broker_url, tmp_path):
    with trial_on(broker_url, tmp_path, may_lose_on="node2") as trial:
        plain, pid = trial.start_long_task("plain", "node2")
        trial.start_long_task("retryable", "node2", retryable=True)
        trial.rig.keeper("node2").kill()
        assert trial.rig.client.wait(plain, 30).reason == "keeper_died"
        wait_until(lambda: len(trial.ledger.notes("start")["retryable.0"]) == 2, "the second attempt", 60)
        assert not is_running(pid)


@slow
@pytest.mark.parametrize("how", ["kill", "wipe"])
def test_the_broker_crashes_with_or_without_its_disk(tmp_path, how):
    with PrivateBroker(tmp_path / "broker") as broker, trial_on(broker.url, tmp_path) as trial:
        cluster = trial.rig.client.status().cluster
        trial.rig.wait_until_broker_may_crash()
        getattr(broker, how)()
        broker.start()
        trial.recover()
        assert trial.rig.client.status().cluster == cluster


@slow
def test_on_a_wiped_broker_a_manager_waits_for_the_one_that_led(tmp_path):
    with PrivateBroker(tmp_path / "broker") as broker, trial_on(broker.url, tmp_path) as trial:
        rig, leader, standby = trial.rig, trial.rig.leader, trial.rig.standby
        with rig.frozen(standby):
            trial.load.wait_for_progress()  # Only the leader's store has these jobs.
            rig.kill(leader)
            broker.wipe()
        broker.start()
        wait_until(lambda: "cannot lead" in rig.log(standby), "the older store to hold back", 60)
        rig.revive(leader)
        trial.recover()
        assert rig.leader == leader


@slow
def test_a_disk_alarm_outlasts_the_time_after_which_a_silent_node_is_given_up(private_broker, tmp_path):
    private_broker.clean()
    with trial_on(private_broker.url, tmp_path, lost_after="10s") as trial:
        rig = trial.rig
        _, pid = trial.start_long_task("plain", "node2")
        trial.start_long_task("retryable", "node2", retryable=True)
        with private_broker.alarm("disk"):
            for _ in range(20):  # Each takes half a second or more.
                assert "the broker has an alarm (low on disk)" in rig.cplane("status").stderr
        trial.recover()
        assert is_running(pid)
        assert "node.unreachable" not in rig.event_types()


@slow
def test_a_node_is_cut_off_and_returns(tmp_path):
    with (
        Network() as network,
        network.on(HEAD),
        PrivateBroker(tmp_path / "broker", HEAD) as broker,
        Rig(tmp_path / "home", broker.url, lost_after="20s") as rig,
    ):
        rig.start_all(["node1"])
        with network.on(FAR):
            rig.revive("node2")
        rig.wait_for_nodes("node2")
        with under_load(rig, may_lose_on="node2") as trial:
            plain, plain_pid = trial.start_long_task("plain", "node2")
            rig.client.drain("node1")  # So that it begins on the far node, without being tied to it.
            _, retryable_pid = trial.start_long_task("retryable", None, retryable=True)
            rig.client.resume("node1")
            with network.partition():
                wait_until(lambda: not is_running(retryable_pid), "the lifeline to run out", 30)
                assert rig.client.wait(plain, 60).state == "lost"
                wait_until(lambda: len(trial.ledger.notes("start")["retryable.0"]) > 1, "the second attempt", 30)
                trial.load.wait_for_progress()
                assert is_running(plain_pid)
            wait_until(lambda: not is_running(plain_pid), "the node to end what was given up", 60)
            assert [each[:2] for each in trial.ledger.notes("start")["retryable.0"]] == [(1, "node2"), (2, "node1")]
            trial.start_long_task("afterwards", "node2")


@pytest.fixture
def brokers(tmp_path):
    with BrokerCluster(tmp_path / "broker") as cluster:
        yield cluster


def change_leader(trial):
    trial.rig.kill(victim := trial.rig.leader)
    trial.load.wait_for_progress()
    trial.rig.revive(victim)
    trial.recover()


@slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["crashes", "falls silent"])
def test_of_three_broker_nodes_the_one_that_holds_everything(brokers, tmp_path, how):
    with trial_on(brokers.url, tmp_path) as trial:
        (victim,) = {brokers.home_of(queue) for queue in (routes.MANAGER_QUEUE, routes.JOURNAL, routes.DEAD)}
        victim.send_signal(how)
        trial.recover()
        change_leader(trial)
        if how == signal.SIGKILL:
            victim.kill()
            victim.start()
            trial.recover()
            # The lock's first name is free again, while the leader may hold a spare one.
            assert not asyncio.run(on_bus(victim.url, lambda bus: bus.claim(routes.MANAGER_QUEUE)))


async def on_bus(url, action):
    bus = await RabbitBus.connect(parse_address(url))
    try:
        return await action(bus)
    finally:
        await bus.close()


@slow
def test_of_three_broker_nodes_the_streams_leader_crashes_under_open_connections(brokers, tmp_path):
    victim, *others = brokers.nodes
    asyncio.run(on_bus(victim.url, lambda bus: bus.declare()))
    with trial_on(";".join(node.url for node in others), tmp_path) as trial:
        assert brokers.home_of(routes.JOURNAL) is victim
        victim.kill()
        trial.recover()
        change_leader(trial)
