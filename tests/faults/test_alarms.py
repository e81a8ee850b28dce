"""Under a broker's alarm, commands are refused with the cause, and those who wait go on waiting."""

import asyncio
import contextlib
import os

import pytest

from controlplane import Client, Unreachable
from controlplane.bus import kombu_line, rabbit_connection
from controlplane.bus.address import parse_address
from controlplane.bus.rabbit import RabbitBus
from controlplane_agents.runtime.users import user_name
from support.broker import wait_until
from support.cluster import Cluster, running_cluster


@pytest.fixture
def broker_url(private_broker):
    private_broker.clean()
    return private_broker.url


@pytest.fixture
def cluster(broker_url, tmp_path):
    with Cluster(tmp_path / "home", broker_url) as cluster:
        cluster.start_manager("--admin", user_name(os.getuid()))
        cluster.start("gateway", "serve", "gateway")
        cluster.start_agent("n1")
        cluster.wait_for_nodes("n1")
        yield cluster


@pytest.mark.parametrize("resource", ["disk", pytest.param("memory", marks=pytest.mark.slow_fault)])
def test_commands_name_the_alarm_and_followers_ride_through(private_broker, cluster, tmp_path, resource):
    cause = f"the broker has an alarm (low on {resource})"
    gateway = {"CPLANE_BROKER": f"unix:{cluster.home}/gateway.sock"}
    runner = cluster.popen("run", "sh", "-c", f"echo one; until [ -e {tmp_path}/go ]; do sleep .02; done; echo two")
    assert runner.stdout.readline() == "one\n"
    wait_until((cluster.home / "gateway.sock").exists, "the gateway")
    with private_broker.alarm(resource):
        assert cause in cluster.cplane("status", env=gateway).stderr  # A gateway learns of it at its next heartbeat.
        # Begun under the alarm, and with less patience than it lasts.
        followers = [
            cluster.popen(*words, env={"CPLANE_PATIENCE": "1s", **way})
            for words in (("wait", 1), ("logs", "-f", 1))
            for way in ({}, gateway)
        ]
        for each in (runner, *followers):
            assert any(cause in line for line in each.stderr)
        for way in ({}, gateway):
            for words in (("status",), ("jobs",), ("submit", "true"), ("run", "true"), ("cancel", 1)):
                done = cluster.cplane(*words, env={"CPLANE_PATIENCE": "1h", **way})
                assert (done.returncode, done.stdout) == (1, "")
                assert cause in done.stderr
                assert ("was not applied" in done.stderr) == (words[0] not in ("status", "jobs"))
        with pytest.raises(Unreachable, match="was not applied"):
            cluster.client.submit(["true"])  # Its connection is older than the alarm.
        (tmp_path / "go").touch()
    assert (runner.stdout.read(), runner.wait()) == ("two\n", 0)
    for each, output in zip(followers, ["", "", "one\ntwo\n", "one\ntwo\n"], strict=True):
        assert (each.stdout.read(), each.wait()) == (output, 0), each.stderr.read()
    assert cluster.client.submit(["true"]) == 2
    assert "node.unreachable" not in cluster.ok("events")


def test_a_command_that_the_alarm_holds_in_the_broker_expires_there(private_broker, broker_url, tmp_path, monkeypatch):
    monkeypatch.setattr(kombu_line, "_PROBE_LASTS_SECONDS", 3600)  # As if the alarm came just after a probe.
    with running_cluster(tmp_path / "home", broker_url, []), Client(broker_url, patience=3) as client:
        wait_until(lambda: works(client), "the manager", 30)
        with private_broker.alarm("disk"), pytest.raises(Unreachable, match="low on disk") as raised:
            client.submit(["true"])
        assert raised.value.maybe_applied
        wait_until(lambda: works(client), "the alarm to end", 30)
        assert client.jobs(all=True) == []  # On the same connection, so it is behind the submit.


def works(client):
    with contextlib.suppress(Unreachable):
        return client.status()
    return None


def test_a_deadline_does_not_run_under_an_alarm(private_broker, broker_url, monkeypatch):
    async def scenario():
        bus = await RabbitBus.connect(parse_address(broker_url))
        await bus.declare()
        await bus.append(b"before")
        with contextlib.ExitStack() as alarm:
            await asyncio.to_thread(alarm.enter_context, private_broker.alarm("disk"))
            monkeypatch.setattr(rabbit_connection, "ANSWER_SECONDS", 2)
            appending = asyncio.ensure_future(bus.append(b"during"))
            assert not (await asyncio.wait([appending], timeout=3))[0]
            assert bus.blocked == "low on disk"
            await asyncio.to_thread(alarm.close)
        await appending
        assert bus.blocked is None
        await bus.close()

    asyncio.run(scenario())
