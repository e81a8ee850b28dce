"""Daemons and clients find a node of the broker that answers, and leave one that has stopped answering."""

import asyncio
import socket

import pytest

from controlplane import Client, ControlPlaneError, Refused
from controlplane.bus import kombu_line, rabbit_connection
from controlplane.daemons.running import rabbit
from controlplane_schemas.bus import AccessRefused, BusError
from support.broker import wait_until
from support.cluster import running_cluster
from support.relay import Relay


@pytest.fixture
def relays(private_broker):
    private_broker.clean()
    with Relay(private_broker.url) as first, Relay(private_broker.url) as second:
        yield first, second


@pytest.fixture
def dead():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def url_of(*addresses, login="guest:guest"):
    return f"amqp://{login}@{','.join(addresses)}/%2F"


def test_a_cluster_runs_with_a_dead_and_a_silent_node_first_in_its_list(relays, dead, tmp_path):
    silent, alive = relays
    silent.is_silent = True
    url = f"{url_of(dead, silent.address)};{url_of(alive.address)}"
    with running_cluster(tmp_path / "home", url, ["n1"]) as cluster:
        environment = cluster.ok("run", "env", env={"COPY": url_of(alive.address)})
        assert "CPLANE_NODE=n1" in environment
        assert "guest@" not in environment
        assert "cannot reach" not in cluster.log("manager") + cluster.log("n1")
    assert silent.accepted


def from_daemon(url):
    with pytest.raises(BusError) as raised:
        asyncio.run(rabbit(url, "serve")[0]())
    return raised.value


def from_client(url):
    with pytest.raises(ControlPlaneError) as raised:
        Client(url).status()
    return raised.value


@pytest.mark.parametrize("error_of", [from_daemon, from_client])
def test_an_error_names_each_address_with_its_cause_and_no_password(relays, dead, error_of):
    error = error_of(url_of(dead, relays[0].address, login="guest:hunter2"))
    assert f"{dead}: Connection refused" in str(error)
    assert f"{relays[0].address} refused the user name or password" in str(error)
    assert "hunter2" not in repr(error)
    assert isinstance(error, AccessRefused | Refused)


def test_a_daemon_stays_with_a_node_until_that_fails_it(relays):
    first, second = relays
    connect, _ = rabbit(url_of(first.address, second.address), "serve")

    async def scenario():
        await (await connect()).close()
        bus = await connect()
        assert (first.accepted, second.accepted) == (2, 0)
        first.drop_connections()
        await bus.wait_closed()
        await (await connect()).close()
        assert (first.accepted, second.accepted) == (2, 1)

    asyncio.run(scenario())


@pytest.mark.parametrize("call", [lambda bus: bus.append(b"entry"), lambda bus: bus.claim("cplane.t")])
def test_a_call_that_gets_no_answer_ends_the_connection(relays, monkeypatch, call):
    first, second = relays
    connect, _ = rabbit(url_of(first.address, second.address), "agent")

    async def scenario():
        bus = await connect()
        await bus.declare()
        await bus.append(b"first")
        first.is_silent = True
        with monkeypatch.context() as patch, pytest.raises(BusError, match=f"{first.address}: timed out"):
            patch.setattr(rabbit_connection, "ANSWER_SECONDS", 0.1)
            await call(bus)
        await asyncio.to_thread(wait_until, lambda: not first.connections, "its socket to be dropped", 5)
        await (await connect()).close()
        assert (first.accepted, second.accepted) == (1, 1)

    asyncio.run(scenario())


def test_a_client_moves_on_from_a_node_that_breaks_or_falls_silent(relays, private_broker, tmp_path, monkeypatch):
    first, second = relays
    monkeypatch.setattr(kombu_line, "_ANSWER_SECONDS", 1)
    with running_cluster(tmp_path / "home", private_broker.url, []), Client(url_of(*(r.address for r in relays))) as me:
        assert me.submit(["true"]) == 1
        first.drop_connections()
        assert me.submit(["true"]) == 2
        assert (first.accepted, second.accepted) == (1, 1)
        second.is_silent = True
        assert me.submit(["true"]) == 3
        assert (first.accepted, second.accepted) == (2, 1)
