"""The cluster that needs no set-up."""

import resource
import signal
import socket
import stat

from support.broker import wait_until
from support.cluster import Cluster, is_running, read_when_written


def daemon_pid(cluster):
    return int((cluster.home / "embedded" / "lock").read_text())


def test_the_first_command_starts_it_and_says_so_once(fresh):
    first, second = (fresh.cplane("run", "-n", 4, "hostname") for _ in range(2))
    assert first.stdout == second.stdout == f"{socket.gethostname()}\n" * 4
    assert (len(first.stderr.splitlines()), second.stderr) == (1, "")
    assert "embedded cluster" in first.stderr
    assert stat.S_IMODE((fresh.home / "embedded").stat().st_mode) == 0o700


def test_many_first_commands_at_once_share_one_cluster(fresh):
    commands = [fresh.popen("submit", "true") for _ in range(8)]
    assert sorted(int(command.communicate()[0]) for command in commands) == list(range(1, 9))


def test_two_interrupts_while_it_starts_leave_no_job_behind(fresh):
    runner = fresh.popen("run", "sleep", 999)
    wait_until((fresh.home / "embedded" / "lock").exists, "the start to begin")
    runner.send_signal(signal.SIGINT)
    runner.send_signal(signal.SIGTERM)
    assert runner.wait(20) == 130
    assert fresh.json("jobs") == []


def test_stop_ends_everything_and_keeps_the_history(fresh):
    runner = fresh.popen("run", "sh", "-c", "echo $$; exec sleep 999")
    pid = int(runner.stdout.readline())
    fresh.ok("local", "stop")
    assert runner.wait(20) == 143
    assert not is_running(pid)
    assert not fresh.processes()
    assert [job["state"] for job in fresh.json("jobs", "--all")] == ["cancelled"]
    assert fresh.ok("logs", 1) == f"{pid}\n"


def test_a_run_goes_on_through_the_death_of_the_embedded_cluster(fresh, tmp_path):
    script = f"echo one; until [ -e {tmp_path}/go ]; do sleep .02; done; echo two; exit 5"
    runner = fresh.popen("run", "sh", "-c", script)
    assert runner.stdout.readline() == "one\n"
    (daemon,) = (each for each in fresh.processes() if each.pid == daemon_pid(fresh))
    daemon.kill()
    (tmp_path / "go").touch()
    assert (runner.stdout.read(), runner.wait()) == ("two\n", 5)


def test_stop_ends_the_tasks_of_a_cluster_that_was_killed(fresh, tmp_path):
    fresh.submit("sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 999")
    pid = int(read_when_written(tmp_path / "pid"))
    (daemon,) = (each for each in fresh.processes() if each.pid == daemon_pid(fresh))
    daemon.kill()
    wait_until(lambda: not is_running(daemon.pid), "the cluster to die")
    fresh.ok("local", "stop")
    assert not is_running(pid)


def test_it_changes_shape_only_while_it_has_no_jobs(fresh):
    fresh.ok("local", "start", "--nodes", 3, "--cpus", 2)
    assert [(node["name"], node["cpus"]) for node in fresh.json("nodes")] == [(f"node{n}", 2) for n in (1, 2, 3)]
    job = fresh.submit("sleep", 999)
    assert "has jobs" in fresh.cplane("local", "start", "--nodes", 2).stderr
    fresh.ok("cancel", job)
    fresh.cplane("wait", job)
    fresh.ok("local", "start", "--nodes", 2)
    assert [node["name"] for node in fresh.json("nodes")] == ["node1", "node2"]


def test_a_home_with_a_long_path_works(tmp_path):
    with Cluster(tmp_path / ("long " * 40)) as cluster:
        assert cluster.ok("run", "echo", "fine") == "fine\n"


def test_a_damaged_store_is_reported_and_left_alone(fresh):
    (fresh.home / "embedded").mkdir()
    (fresh.home / "embedded" / "store.db").write_text("not a database, but somebody's file" * 10)
    done = fresh.cplane("jobs")
    assert done.returncode == 1
    assert "is damaged" in done.stderr
    assert (fresh.home / "embedded" / "store.db").read_text().startswith("not a database")


def test_output_that_cannot_be_kept_fails_the_job_with_that_reason(fresh):
    fresh.ok("local", "start", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20)))
    ended = fresh.client.wait(fresh.submit("yes"))
    assert (ended.state, ended.reason, ended.exit_code) == ("failed", "spool_full", 125)
    assert len(fresh.ok("logs", ended.id)) > 7 << 20
