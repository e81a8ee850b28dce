"""Backups, restores, damaged stores, and stores of every released format."""

import contextlib
import os
import pty
import signal
import sqlite3
from pathlib import Path

import pytest

from controlplane.store.sqlite import FORMAT
from support.broker import wait_until

STORES = Path(__file__).parents[1] / "stores"


def states(cluster):
    return {job["name"]: job["state"] for job in cluster.json("jobs", "--all")}


def test_the_embedded_cluster_goes_back_to_a_backup_and_keeps_the_store_that_it_had(fresh, tmp_path):
    fresh.ok("run", "-J", "before", "true")
    fresh.ok("backup", tmp_path / "backup")
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600
    fresh.ok("run", "-J", "after", "true")
    assert "stop it first" in fresh.cplane("restore", tmp_path / "backup").stderr
    fresh.ok("local", "stop")
    fresh.ok("restore", tmp_path / "backup")
    assert states(fresh) == {"before": "completed"}
    first = fresh.submit("--wait", "true")
    fresh.ok("local", "stop")
    fresh.ok("restore", tmp_path / "backup")
    assert fresh.submit("--wait", "true") > first > 2
    assert len(list(fresh.home.glob("embedded/replaced-*/store.db"))) == 2


def test_a_restored_manager_catches_up_from_the_journal(rabbit_cluster, tmp_path):
    cluster = rabbit_cluster
    cluster.submit("-J", "before", "--wait", "true", env={"BIG": "x" * 100_000})
    cluster.ok("backup", tmp_path / "backup")
    cluster.submit("-J", "after", "sleep", 600)
    cluster.kill("manager")
    (cluster.home / "manager/store.db").unlink()
    assert "is missing or empty" in cluster.cplane("serve").stderr
    cluster.ok("restore", tmp_path / "backup")
    cluster.start_manager()
    assert "--take-over" in cluster.cplane("jobs", env={"CPLANE_PATIENCE": "3s"}).stderr
    cluster.stop("manager")
    cluster.start_manager("--take-over")
    assert states(cluster) == {"before": "completed", "after": "running"}
    assert cluster.submit("--wait", "true") == 3


@pytest.mark.parametrize("damage", ["emptied", "cut short", "a page overwritten"])
def test_a_damaged_store_is_refused_and_so_is_a_damaged_backup(fresh, tmp_path, damage):
    fresh.ok("run", "true")
    fresh.ok("local", "stop")
    store = fresh.home / "embedded/store.db"
    whole = store.read_bytes()
    broken = {"emptied": b"", "cut short": whole[:20_000]}.get(damage, whole[:12288] + b"\xff" * 4096 + whole[16384:])
    for path in (store, tmp_path / "bad"):
        path.write_bytes(broken)
    for words, remedy in ((["jobs"], "cplane restore"), (["restore", tmp_path / "bad"], "nothing was changed")):
        done = fresh.cplane(*words)
        assert (done.returncode, remedy in done.stderr, store.read_bytes() == broken) == (1, True, True), done.stderr
    (tmp_path / "good").write_bytes(whole)
    fresh.ok("restore", tmp_path / "good")
    assert states(fresh) == {"true": "completed"}


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_store_of_each_released_format_opens_whole(fresh, number):
    (fresh.home / "embedded").mkdir()
    with contextlib.closing(sqlite3.connect(fresh.home / "embedded/store.db")) as store:
        store.executescript((STORES / f"format-{number}.sql").read_text())
    jobs = {job["name"]: fresh.json("show", job["id"]) for job in fresh.json("jobs", "--all")}
    assert {name: (job["state"], job["reason"]) for name, job in jobs.items()} == {
        "done": ("completed", "completed"),
        "lines": ("failed", "exit_code"),
        "service": ("pending", "held"),
        "held": ("pending", "held"),
        "after": ("pending", "held"),
    }
    assert (jobs["lines"]["elements"], jobs["lines"]["stderr_tail"]) == ({"completed": 1, "failed": 1}, "no")
    assert [each["name"] for each in fresh.json("reservation", "list")] == ["course"]
    assert "job.ended" in fresh.ok("events", "--job", jobs["done"]["id"])
    fresh.ok("release", jobs["held"]["id"], jobs["after"]["id"])
    assert fresh.cplane("logs", "-f", jobs["after"]["id"]).stdout == "kept\n"


def test_rerun_asks_before_it_repeats_a_task_that_may_be_alive(rabbit_cluster):
    cluster = rabbit_cluster
    job = cluster.submit("sh", "-c", "echo up; sleep 600")
    cluster.wait_for_output(job, "up")
    (node,) = cluster.job(job).nodes
    cluster.stop(node)
    wait_until(lambda: not cluster.cplane("nodes", "remove", node).returncode, "the node to be removed")
    assert "--force" in cluster.cplane("rerun", job).stderr
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal):
        for answer, printed in ((b"\n", ""), (b"y\n", f"{job + 1}\n")):
            keys.write(answer)
            done = cluster.cplane("rerun", job, stdin=terminal)
            assert (f"may still be running on {node}" in done.stderr, done.stdout) == (True, printed)
    cluster.start_agent(node)
    wait_until(lambda: not cluster.cplane("rerun", job).returncode, "the node to end the task")


def test_a_stalled_watcher_is_sent_no_backlog_and_misses_nothing(rabbit_cluster):
    cluster = rabbit_cluster
    watcher = cluster.popen("events", "-f")
    watcher.stdout.readline()
    watcher.send_signal(signal.SIGSTOP)
    unread = os.path.join("/proc", str(watcher.pid), "net/tcp")
    jobs = cluster.client.submit_many([["true"]] * 2000, hold=True)
    sockets = {os.readlink(path) for path in Path(f"/proc/{watcher.pid}/fd").iterdir()}
    rows = [line.split() for line in Path(unread).read_text().splitlines()[1:]]
    (waiting,) = (int(row[4].partition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in sockets)
    assert waiting < 40_000  # The answer to its one request, and not 2,000 events.
    watcher.send_signal(signal.SIGCONT)
    submitted = (line for line in watcher.stdout if "job.submitted" in line)
    assert all(f"job={job} " in next(submitted) for job in jobs)
    cluster.ok("cancel", *jobs)
