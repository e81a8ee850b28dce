"""What is missing, refused or malformed gets a clear error, and nothing stops."""

import asyncio
import signal
import socket

import pytest

from controlplane.bus.address import parse_address
from controlplane.bus.rabbit import RabbitBus
from controlplane_schemas import routes, wire
from support.broker import wait_until
from support.cluster import Cluster
from support.messages import BAD_MESSAGES


def test_a_broker_that_is_down_is_an_error_and_never_a_fall_back(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        with Cluster(tmp_path, f"amqp://me:hunter2@127.0.0.1:{port}") as cluster:
            done = cluster.cplane("submit", "true")
            gateway = cluster.cplane("jobs", "--broker", f"unix:{tmp_path}/none")
    assert (done.returncode, done.stdout, gateway.returncode) == (1, "", 1)
    assert f"cannot reach the broker at 127.0.0.1:{port}: Connection refused" in done.stderr
    assert "cannot reach the gateway" in gateway.stderr
    assert "hunter2" not in done.stderr
    assert not (tmp_path / "embedded").exists()


@pytest.mark.parametrize("words", [("jobs",), ("serve",), ("agent",)])
def test_a_wrong_password_is_named_and_not_shown(broker, tmp_path, words):
    with Cluster(tmp_path, broker.url_for("guest", "hunter2")) as cluster:
        done = cluster.cplane(*words)
    assert done.returncode == 1
    assert "refused the user name or password of 'guest'" in done.stderr
    assert "hunter2" not in done.stderr


def test_with_no_manager_a_command_says_so_and_expires_unapplied(broker_url, tmp_path):
    with Cluster(tmp_path, broker_url) as cluster:
        done = cluster.cplane("submit", "true", env={"CPLANE_PATIENCE": "2s"})
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.splitlines()[1:] == [
            "cplane: no manager answers; start one with `cplane serve`",
            "cplane: the command was not applied",
        ]
        patient = cluster.popen("submit", "true")
        assert "no manager answers; trying again" in patient.stderr.readline()
        cluster.start_manager()
        assert patient.communicate()[0] == "1\n"
        assert cluster.job(1).reason == "no_nodes"


def test_a_command_that_a_frozen_manager_finds_late_is_not_applied(rabbit_cluster):
    cluster = rabbit_cluster
    cluster.daemons["manager"].send_signal(signal.SIGSTOP)
    done = cluster.cplane("submit", "true", env={"CPLANE_PATIENCE": "0.5s"})
    cluster.daemons["manager"].send_signal(signal.SIGCONT)
    assert "may have been applied; check with `cplane jobs --all`" in done.stderr
    assert cluster.json("jobs", "--all") == []


def test_a_command_repeated_to_a_frozen_manager_is_applied_once(rabbit_cluster):
    cluster = rabbit_cluster
    cluster.daemons["manager"].send_signal(signal.SIGSTOP)
    repeater = cluster.popen("submit", "true")
    assert "no manager answers" in repeater.stderr.readline()
    cluster.daemons["manager"].send_signal(signal.SIGCONT)
    assert repeater.communicate()[0] == "1\n"
    assert len(cluster.json("jobs", "--all")) == 1


def test_bad_events_on_the_broker_are_answered_or_counted_and_stop_no_consumer(rabbit_cluster):
    async def send_all():
        bus, replies, codes = await RabbitBus.connect(parse_address(rabbit_cluster.broker)), asyncio.Queue(), []
        await bus.consume("cplane.test", [(routes.REPLIES, routes.reply_key(bus.account, "me"))], replies.put_nowait)
        for key in (routes.MANAGER_KEY, routes.node_key("node1")):
            for body in BAD_MESSAGES.values():
                bus.publish(routes.COMMANDS, [key], body, reply_to="me")
                codes.append(wire.decode((await replies.get()).body)["events"][0]["code"])
        for exchange in (routes.REPORTS, routes.ORDERS, routes.TRAFFIC):
            bus.publish(exchange, [routes.node_key("node1")], b"\xff\x00garbage")
        await bus.close()
        return codes

    assert asyncio.run(send_all()) == list(BAD_MESSAGES) * 2
    wait_until(lambda: rabbit_cluster.client.status().invalid_events == 2 * len(BAD_MESSAGES) + 3, "all to be counted")
    assert rabbit_cluster.ok("run", "-N", 2, "echo", "alive") == "alive\n" * 2
