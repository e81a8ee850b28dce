"""Each daemon's metrics and health, as Prometheus's parser reads them."""

import json
import re
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from controlplane import OperationFailed, Refused
from controlplane.endpoints import parse_endpoint
from controlplane.errors import UsageError
from support import topologies
from support.broker import wait_until
from support.cluster import Cluster
from support.web import fetch


def get(cluster, daemon, path):
    site = wait_until(lambda: re.search(r"(http://127\.0\.0\.1:\d+)/metrics", cluster.log(daemon)), "the URL", 30)[1]
    return fetch(site + path)


def scrape(cluster, daemon):
    """By the name without its prefix, and the labels' values in the order of their names."""
    families = list(text_string_to_metric_families(get(cluster, daemon, "/metrics")[1]))
    assert len({family.name for family in families}) == len(families)
    return {
        (sample.name.removeprefix("cplane_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture(scope="module")
def watched(broker, tmp_path_factory):
    broker.clean()
    with Cluster(tmp_path_factory.mktemp("home"), broker.url) as cluster:
        cluster.start_manager("manager", "controller", "gateway", "--metrics", 0)
        cluster.start_agent("node1", *cluster.as_self, "--metrics", 0, "--memory", "1G")
        cluster.wait_for_nodes("node1")
        yield cluster


def test_the_queue_tasks_and_nodes_are_counted(watched):
    client, before = watched.client, scrape(watched, "manager")
    client.wait_many([client.submit(["true"], array="1-30"), client.submit(["false"], ntasks=2)])
    client.submit(["sleep", "100"], ntasks=4)
    client.submit(["true"], array="1-5", ntasks=2)
    client.drain("node1")
    wait_until(lambda: scrape(watched, "node1")["agent_launches",] == 1, "the agent to hold one launch")
    now = scrape(watched, "manager")
    client.resume("node1")
    watched.cancel_all()
    grown = {key: value - before.get(key, 0) for key, value in now.items()}
    assert (grown["tasks_ended_total", "completed"], grown["tasks_ended_total", "failed"]) == (30, 2)
    assert (grown["tasks_started_total",], grown["start_delay_seconds_count",]) == (36, 3)
    assert grown["journal_entries_total",] >= grown["journal_commit_seconds_count",] > 0
    assert (now["jobs", "normal", "running"], now["jobs", "normal", "pending"], now["queued_tasks",]) == (1, 1, 10)
    assert now["longest_wait_seconds",] > 0
    assert (now["node_state", "node1", "draining"], now["node_state", "node1", "up"]) == (1, 0)
    assert (now["node_used_cpus", "node1"], now["node_memory_bytes", "node1"]) == (4, 1 << 30)


def test_a_failed_device_is_counted_under_any_name(watched, tmp_path):
    name = 'a"b\\c{d}'
    devices = topologies.device("good"), topologies.device("bad", fail_in="init")
    topology = topologies.up(watched, tmp_path, *devices, name=name)
    wait_until(lambda: scrape(watched, "manager").get(("devices", "IDLE", name)) == 2, "two idle devices")
    with pytest.raises(OperationFailed):
        topology.configure()
    keys = [("devices", "ERROR", name), ("topology_failed", name)]
    wait_until(lambda: [*map(scrape(watched, "manager").get, keys)] == [1, 1], "the failure to be counted")
    topology.down()
    assert not scrape(watched, "manager").keys() & keys


def test_an_invalid_event_is_counted_by_whoever_refuses_it(watched):
    before = scrape(watched, "manager")
    for request in ({"type": "job.show"}, {"type": "topo.state"}):
        with pytest.raises(Refused):
            watched.client.session.call(request)
    now = scrape(watched, "manager")
    keys = [("invalid_events_total", name) for name in ("manager", "controller", "gateway")]
    assert [now[key] > before[key] for key in keys] == [True, True, False]


def test_a_standby_shows_its_lag_and_not_the_queue(watched):
    watched.start("standby", "serve", "--metrics", 0, env={"CPLANE_HOME": str(watched.home / "standby")})
    wait_until(lambda: scrape(watched, "manager")["journal_standbys",] == 1, "the standby to be in step", 30)
    wait_until(lambda: scrape(watched, "standby").get(("journal_lag_entries",)) == 0, "the standby to have no lag")
    found = scrape(watched, "standby")
    watched.stop("standby")
    assert (found["leading", "manager"], found["leading", "controller"]) == (0, 0)
    assert ("queued_tasks",) not in found


def test_health_has_a_status_for_probes(watched):
    wait_until(lambda: get(watched, "manager", "/health")[0] == 200, "all to be well")
    assert json.loads(get(watched, "node1", "/health")[1]) == {"agent node1": "ok"}
    assert get(watched, "node1", "/")[0] == 404
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        watched.start("lonely", "agent", "--metrics", 0, "--broker", f"amqp://127.0.0.1:{closed.getsockname()[1]}")
        status, text = get(watched, "lonely", "/health")
        assert (status, scrape(watched, "lonely")["healthy", "agent"]) == (503, 0)
        assert "no connection to the broker" in text
        watched.stop("lonely")


def test_a_port_that_is_taken_is_named(watched):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = watched.cplane("agent", "--name", "other", "--metrics", taken.getsockname()[1])
    assert done.returncode == 1
    assert "Address already in use; give another --metrics" in done.stderr


@pytest.mark.parametrize(
    ("text", "meant"), [("9464", "127.0.0.1:9464"), ("0.0.0.0:1", "0.0.0.0:1"), ("[::1]:80", "[::1]:80")]
)
def test_an_endpoint_is_on_the_loopback_unless_it_names_a_host(text, meant):
    assert str(parse_endpoint(text)) == meant


@pytest.mark.parametrize("text", ["", ":9464", "head", "65536", "-1", "a..b:1", "::1:80"])
def test_anything_else_is_no_endpoint(text):
    with pytest.raises(UsageError, match="HOST:PORT"):
        parse_endpoint(text)
