"""A worker as a container runs it: supervised, drained when it is stopped, and gone with all its tasks when killed."""

import signal

import psutil
import pytest

from support.broker import wait_until
from support.cluster import is_running, read_when_written


def start_worker(cluster, drain="10m"):
    cluster.start_agent("worker", "--supervise", "--drain", drain, *cluster.as_self)
    cluster.wait_for_nodes("worker")
    return psutil.Process(cluster.daemons["worker"].pid)


def gated(folder):
    return (
        "sh",
        "-c",
        f"echo $$ > {folder}/pid.$CPLANE_ATTEMPT; until [ -e {folder}/go ]; do sleep .02; done; echo done",
    )


@pytest.mark.parametrize("how", ["its agent is killed", "it gets SIGHUP"])
def test_the_supervisor_restarts_only_the_agent(head, tmp_path, how):
    supervisor = start_worker(head)
    runner = head.popen("run", *gated(tmp_path))
    read_when_written(tmp_path / "pid.1")
    (agent,), keeper = supervisor.children(), head.keeper("worker")
    agent.kill() if "killed" in how else supervisor.send_signal(signal.SIGHUP)
    wait_until(lambda: head.log("worker").count('"joined"') == 2, "the next agent", 20)
    assert (is_running(agent.pid), keeper.ppid()) == (False, supervisor.pid)
    (tmp_path / "go").touch()
    assert (runner.stdout.read(), runner.wait()) == ("done\n", 0)


def test_a_worker_that_is_stopped_finishes_its_tasks_and_takes_no_more(head, tmp_path):
    supervisor = start_worker(head)
    runner = head.popen("run", *gated(tmp_path))
    read_when_written(tmp_path / "pid.1")
    service = head.submit("--service", "sleep", 600)
    supervisor.terminate()
    wait_until(lambda: head.client.nodes()[0].state == "draining", "the node to drain")
    later = head.submit("true")
    wait_until(lambda: head.job(service).state == "pending", "the service to be moved off")
    (tmp_path / "go").touch()
    assert (runner.stdout.read(), runner.wait(), head.daemons.pop("worker").wait(20)) == ("done\n", 0, 0)
    assert (head.job(later).reason, head.client.nodes()[0].state) == ("nodes_down", "down")
    start_worker(head)
    assert head.client.wait(later).state == "completed"
    head.cancel_all()


def test_what_outlasts_the_drain_is_ended_with_that_cause(head, tmp_path):
    start_worker(head, drain="100ms")
    job = head.submit(*gated(tmp_path))
    task = int(read_when_written(tmp_path / "pid.1"))
    head.stop("worker")
    assert (head.job(job).state, head.job(job).reason, is_running(task)) == ("lost", "node_stopped", False)


def test_a_container_that_restarts_is_a_node_that_lost_its_tasks(head, tmp_path):
    supervisor = start_worker(head)
    plain, retried = head.submit("sleep", 600), head.submit("--retries", 1, *gated(tmp_path))
    read_when_written(tmp_path / "pid.1")
    for process in (supervisor, *supervisor.children(recursive=True)):
        if process.is_running() and process.name() != "sleep":
            process.kill()
    head.daemons["worker"].wait()
    assert head.cplane("health", "--json").stdout.count("it is not running") == 1
    start_worker(head)
    read_when_written(tmp_path / "pid.2")
    (tmp_path / "go").touch()
    assert [job.state for job in head.client.wait_many([plain, retried])] == ["lost", "completed"]


def test_a_supervised_agent_that_cannot_run_says_so_and_exits(head):
    done = head.cplane("agent", "--supervise", "--run-as", "no-such-user")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_every_daemon_is_replaced_in_turn_under_a_running_job(rabbit_cluster, tmp_path):
    cluster, spare = rabbit_cluster, {"CPLANE_HOME": str(rabbit_cluster.home / "spare")}
    runner = cluster.popen("run", "-N", 2, *gated(tmp_path))
    read_when_written(tmp_path / "pid.1")
    for new, old, home in (("spare", "manager", spare), ("manager", "spare", {})):
        cluster.start(new, "serve", env=home)
        wait_until(lambda home=home: '"manager": "ok"' in cluster.cplane("health", "--json", env=home).stdout, new, 30)
        cluster.stop(old)
    for node in ("node1", "node2"):
        cluster.stop(node)
        cluster.start_agent(node)
    (tmp_path / "go").touch()
    assert (runner.stdout.read(), runner.wait(), cluster.client.status().epoch) == ("done\n" * 2, 0, 3)
