"""What admins set and see. Each test has a cluster of its own."""

import json

import pytest

from support.broker import wait_until
from support.cluster import Cluster, is_running, read_when_written


def test_log_levels_are_read_and_set_on_running_daemons(rabbit_cluster):
    cluster = rabbit_cluster

    def logs_debug(daemon, component):
        cluster.ok("topo", "list")
        lines = map(json.loads, cluster.log(daemon).splitlines()[:-1])
        return any(line["level"] == "debug" and line["component"] == component for line in lines)

    wait_until(lambda: [each["health"] for each in cluster.client.status().components] == ["ok"] * 2, "the controller")
    assert cluster.ok("log-level", "node1") == "info\n"
    assert cluster.ok("log-level", "manager", "DEBUG") == "debug\n"
    wait_until(lambda: logs_debug("manager", "manager"), "the manager's debug lines")
    cluster.ok("log-level", "node1", "debug")
    cluster.ok("run", "-N", 2, "true")
    wait_until(lambda: logs_debug("node1", "agent"), "the agent's debug lines")
    assert not logs_debug("node2", "agent") and not logs_debug("manager", "controller")
    assert "no node9 is running" in cluster.cplane("log-level", "node9").stderr


def test_the_admins_flags_set_the_policy(broker_url, tmp_path):
    with Cluster(tmp_path / "home", broker_url) as cluster:
        cluster.start_manager("--policy", "easy", "--share-quantum", "1G", "--class", "night:weight=5,preemptible")
        cluster.start_agent("node1", "--memory", "8G", *cluster.as_self)
        cluster.wait_for_nodes("node1")
        jobs = [cluster.submit("--class", "night", "--mem", size, "true") for size in ("512M", "1536M")]
        assert [cluster.json("show", job)["memory_limit_mib"] for job in jobs] == [1075, 2150]
        assert cluster.json("status")["policy"] == "easy"


@pytest.mark.parametrize("flags", ["--class a:speed=1", "--class :", "--share-quantum 0", "--keep-history 1m"])
def test_a_bad_policy_is_a_usage_error(fresh, flags):
    done = fresh.cplane("serve", *flags.split())
    assert (done.returncode, flags.split()[0] in done.stderr) == (2, True)


def test_history_needs_no_set_up_and_outlives_the_cluster(fresh):
    fresh.ok("run", "-J", "kept", "true")
    fresh.ok("local", "stop")
    assert [job["name"] for job in fresh.json("jobs", "--all")] == ["kept"]


def test_a_restarted_node_serves_again_and_its_retried_jobs_first_process_is_gone(rabbit_cluster, tmp_path):
    cluster = rabbit_cluster
    script = "echo $$ > pid.$CPLANE_ATTEMPT; exec sleep 600"
    job = cluster.submit("-w", "node1", "--retries", 1, "sh", "-c", script, cwd=tmp_path)
    first = int(read_when_written(tmp_path / "pid.1"))
    keeper = cluster.keeper("node1")
    cluster.kill("node1")
    keeper.kill()
    cluster.start_agent("node1")
    read_when_written(tmp_path / "pid.2")
    assert (is_running(first), cluster.job(job).attempt) == (False, 2)
