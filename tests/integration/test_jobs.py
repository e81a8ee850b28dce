"""The job commands, on both buses."""

import json
import os
import stat
import sys

import pytest

from support.broker import wait_until
from support.cluster import is_running

SLEEPER = ("sh", "-c", "echo ready; exec sleep 999")


def test_a_task_knows_who_it_is(cluster):
    names = ["JOB_ID", "STEP_ID", "RANK", "SIZE", "LOCAL_RANK", "NODE", "ATTEMPT", "ARRAY_INDEX", "BROKER"]
    job = cluster.submit(
        "-n", 3, "-N", 2, "sh", "-c", "echo " + " ".join(f"${{CPLANE_{name}-unset}}" for name in names)
    )
    first, second = cluster.client.wait(job).nodes
    assert sorted(cluster.ok("logs", job).splitlines()) == [
        f"{job} 0 0 3 0 {first} 1 unset unset",
        f"{job} 0 1 3 1 {first} 1 unset unset",
        f"{job} 0 2 3 0 {second} 1 unset unset",
    ]


def test_a_task_gets_the_submitters_folder_environment_and_umask(cluster, tmp_path):
    (tmp_path / "inner").mkdir()
    show = ("sh", "-c", 'pwd; echo "$A $B"; umask')
    out = cluster.ok("run", "--env", "B=2=3", *show, cwd=tmp_path, env={"A": "1"}, umask=0o027)
    assert out == f"{tmp_path}\n1 2=3\n0027\n"
    assert cluster.ok("run", "-D", "inner", "pwd", cwd=tmp_path) == f"{tmp_path}/inner\n"


def test_a_task_starts_with_no_signal_ignored_or_blocked(cluster):
    masks = cluster.ok("run", "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status").split()[1::2]
    assert [int(mask, 16) & ~(3 << 31) for mask in masks] == [0, 0]  # Signals 32 and 33 are glibc's own.


def test_streams_stay_apart_and_lines_can_be_labelled(cluster):
    done = cluster.cplane("run", "-l", "-n", 2, "sh", "-c", "echo a; echo b; echo oops >&2")
    assert sorted(done.stdout.splitlines()) == ["0: a", "0: b", "1: a", "1: b"]
    assert sorted(done.stderr.splitlines()) == ["0: oops", "1: oops"]


def test_several_programs_share_one_launch(cluster):
    rank = ("sh", "-c", 'echo "$0 $CPLANE_RANK/$CPLANE_SIZE"')
    lines = cluster.ok("run", *rank, "first", ":", "-n", 2, *rank, "second").splitlines()
    assert sorted(lines) == ["first 0/3", "second 1/3", "second 2/3"]


def test_the_first_failing_rank_ends_the_others_and_gives_its_code(cluster):
    done = cluster.cplane("run", "-n", 4, "-N", 2, "sh", "-c", "[ $CPLANE_RANK = 3 ] && exit 42; exec sleep 999")
    assert done.returncode == 42
    assert "rank 3 on node" in done.stderr


def test_keep_going_lets_the_others_finish(cluster, tmp_path):
    script = f"[ $CPLANE_RANK = 0 ] && exit 3; until [ -e {tmp_path}/go ]; do sleep .02; done; echo finished"
    job = cluster.submit("--keep-going", "-N", 2, "sh", "-c", script)
    wait_until(lambda: [task.exit_code for task in cluster.client.show(job).tasks] == [3, None], "rank 0 to fail")
    (tmp_path / "go").touch()
    assert cluster.cplane("wait", job).returncode == 3
    assert cluster.logs(job) == "finished\n"


def test_a_time_limit_ends_the_job_with_124(cluster):
    done = cluster.cplane("submit", "--wait", "-t", "0.2s", "-N", 2, "sleep", 999)
    job = cluster.job(int(done.stdout))
    assert (done.returncode, job.state, job.reason) == (124, "timeout", "time_limit")
    assert "time limit of 0.2 s" in done.stderr


def test_a_signal_reaches_every_rank_once(cluster):
    script = "trap 'echo got' USR1; trap 'exit 0' USR2; echo ready; while :; do sleep .02 & wait $!; done 2>/dev/null"
    job = cluster.submit("-N", 2, "sh", "-c", script)
    cluster.wait_for_output(job, "ready\nready\n")
    cluster.ok("signal", "USR1", job)
    wait_until(lambda: cluster.logs(job).count("got") == 2, "both traps")
    cluster.ok("signal", "sigusr2", job)
    assert cluster.client.wait(job).state == "completed"
    assert cluster.logs(job).count("got") == 2


def test_a_stopped_job_can_be_cancelled(cluster):
    job = cluster.submit("sh", "-c", "trap 'echo bye; exit' TERM; echo $$; kill -STOP $$; sleep 999")
    cluster.wait_for_output(job, "\n")
    cluster.client.cancel(job)
    assert cluster.client.wait(job).exit_code == 143
    pid, last = cluster.logs(job).split()[:2]
    assert not is_running(int(pid))
    assert last in ("bye", "Terminated")


def test_a_waiting_job_says_why_and_runs_when_there_is_room(cluster):
    holder = cluster.submit("-n", 8, *SLEEPER)
    waiter = cluster.popen("run", "-J", "patient", "echo", "my turn")
    assert "is waiting: it needs 1 CPU; free now: 0 CPUs" in waiter.stderr.readline()
    listed = {job["name"]: job for job in cluster.json("jobs")}
    assert (listed["patient"]["state"], listed["patient"]["reason"]) == ("pending", "resources")
    assert [node["cpus_used"] for node in cluster.json("nodes")] == [4, 4]
    cluster.ok("cancel", holder)
    assert waiter.communicate(timeout=20)[0] == "my turn\n"


def test_array_elements_are_independent_and_each_has_an_id(cluster):
    job = cluster.submit("--array", "1-40", "sh", "-c", 'echo "$CPLANE_ARRAY_INDEX"; [ $CPLANE_ARRAY_INDEX != 7 ]')
    done = cluster.cplane("wait", job)
    assert done.returncode == 1
    assert f"{job}_7" in done.stderr
    assert cluster.json("show", job)["elements"] == {"completed": 39, "failed": 1}
    assert cluster.json("show", f"{job}_7")["state"] == "failed"
    assert cluster.ok("logs", job).split() == [str(index) for index in range(1, 41)]
    assert cluster.ok("logs", "-l", f"{job}_9") == "9: 9\n"
    assert cluster.ok("wait", f"{job}_8") == ""


def test_an_attached_array_streams_every_element_once(cluster):
    lines = cluster.ok("run", "--array", "0-299", "printenv", "CPLANE_ARRAY_INDEX").split()
    assert sorted(map(int, lines)) == list(range(300))


def test_an_array_keeps_to_its_cap_and_one_element_can_be_cancelled(cluster):
    job = cluster.submit("--array", "1-5%2", *SLEEPER)
    cluster.wait_for_output(f"{job}_2", "ready")
    assert cluster.job(job).elements == {"pending": 3, "running": 2}
    cluster.ok("cancel", f"{job}_1", f"{job}_3")
    cluster.wait_for_output(f"{job}_4", "ready")
    assert cluster.job(job).elements == {"pending": 1, "running": 2, "cancelled": 2}
    cluster.ok("cancel", job)
    assert cluster.client.wait(job).elements == {"cancelled": 5}


def test_output_files_expand_their_patterns(cluster, tmp_path):
    both = ("sh", "-c", "echo out $CPLANE_RANK; echo err >&2")
    job = cluster.submit("--wait", "-J", "a/b", "-n", 2, "-w", "node2", "-o", "%x-%j-%N.%2t", *both, cwd=tmp_path)
    array = cluster.submit("-W", "--array", "3", "-o", "%A+%a.out", "-e", "%j.err", *both, cwd=tmp_path, umask=0o77)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        f"a_b-{job}-node2.00": "out 0\nerr\n",
        f"a_b-{job}-node2.01": "out 1\nerr\n",
        f"{array}+3.out": "out 0\n",
        f"{array}_3.err": "err\n",
    }
    assert stat.S_IMODE((tmp_path / f"{array}+3.out").stat().st_mode) == 0o600
    assert [cluster.cplane("logs", each).stderr.split(" writes to ")[1] for each in (job, array, f"{array}_3")] == [
        f"a_b-{job}-%N.%2t\n",
        f"{array}+%a.out and %j.err\n",
        f"{array}+3.out and {array}_3.err\n",
    ]


def test_the_names_of_standard_streams_mean_the_jobs_own(cluster):
    both = ("sh", "-c", "echo out; seq 100000 >&2")
    apart = cluster.cplane("run", "-o", "/dev/stdout", "-e", "/dev/stderr", *both)
    assert (apart.stdout, len(apart.stderr.split())) == ("out\n", 100000)
    assert len(cluster.ok("run", "-e", "/dev/stdout", *both).split()) == 100001
    assert "descriptors do not reach the node" in cluster.cplane("run", "-o", "/dev/fd/5", "true").stderr


def test_logs_keeps_elements_in_order_without_final_newlines(cluster):
    job = cluster.submit("-W", "--array", "1-3", "sh", "-c", 'printf "a$CPLANE_ARRAY_INDEX\\nb$CPLANE_ARRAY_INDEX"')
    assert cluster.ok("logs", job) == "a1\nb1a2\nb2a3\nb3"


def test_logs_without_follow_stops_at_what_had_been_written(cluster, tmp_path):
    script = f"head -c 3000000 /dev/zero; until [ -e {tmp_path}/go ]; do sleep .02; done; echo later; exec sleep 999"
    job = cluster.submit("sh", "-c", script)
    wait_until(lambda: len(cluster.logs(job)) == 3_000_000, "the first output")
    reading = cluster.client.logs(job)
    first = next(reading)
    (tmp_path / "go").touch()
    cluster.wait_for_output(job, "later")
    assert len(first.data) + sum(len(output.data) for output in reading) == 3_000_000
    cluster.client.cancel(job)


def test_a_file_that_tasks_share_loses_no_line(cluster, tmp_path):
    out = tmp_path / "out"
    out.write_text("stale\n")
    cluster.ok("run", "-n", 8, "-o", out, "printenv", "CPLANE_RANK")
    assert sorted(out.read_text().split()) == list("01234567")
    cluster.ok("run", "--array", "1-30", "-o", tmp_path / "all", "printenv", "CPLANE_ARRAY_INDEX")
    assert sorted(map(int, (tmp_path / "all").read_text().split())) == list(range(1, 31))


def test_logs_follows_a_job_from_before_its_start_to_its_end(cluster, tmp_path):
    holder = cluster.submit("-n", 8, *SLEEPER)
    job = cluster.submit("sh", "-c", f"echo one; until [ -e {tmp_path}/go ]; do sleep .02; done; echo two")
    follower = cluster.popen("logs", "-f", job)
    assert "is waiting" in follower.stderr.readline()
    cluster.client.cancel(holder)
    assert follower.stdout.readline() == "one\n"
    (tmp_path / "go").touch()
    assert (follower.stdout.read(), follower.wait()) == ("two\n", 0)


def test_wait_all_waits_for_every_unfinished_job(cluster):
    jobs = [cluster.submit("sleep", 0.3) for _ in range(2)]
    cluster.ok("wait", "--all")
    assert [cluster.job(job).state for job in jobs] == ["completed"] * 2


def test_listings_have_the_promised_json_and_keep_text_as_text(cluster):
    name = "\x1b[2J#.*\n"
    job = cluster.submit("--wait", "-J", name, "true")
    (found,) = (each for each in cluster.json("jobs", "--all") if each["id"] == job)
    promised = [
        "id",
        "name",
        "owner",
        "state",
        "exit_code",
        "reason",
        "message",
        "nodes",
        "attempt",
        "memory_limit_mib",
    ]
    assert set(promised) <= set(found)
    assert (found["name"], found["state"], found["exit_code"]) == (name, "completed", 0)
    assert cluster.json("jobs") == []
    for listing in (cluster.ok("jobs", "--all"), cluster.ok("show", job)):
        assert "\\x1b[2J#.*\\n" in listing
    assert [(node["name"], node["state"]) for node in cluster.json("nodes")] == [("node1", "up"), ("node2", "up")]
    assert cluster.json("status")["cpus"] == 8
    assert "2 up" in cluster.ok("status")


def test_events_tell_a_jobs_story_and_none_of_its_secrets(cluster):
    watcher = cluster.popen("events", "-f", "--last", 1, "--json")
    watcher.stdout.readline()
    job = cluster.submit("--wait", "echo", "secret-argument", env={"SECRET": "secret-value"})
    story = cluster.json("events", "--job", job)
    assert [event["type"] for event in story] == ["job.submitted", "job.started", "job.ended"]
    assert [json.loads(watcher.stdout.readline()) for _ in story] == story
    watcher.terminate()
    everything = cluster.ok("events")
    assert "secret" not in everything
    assert "manager.boot" in everything
    assert everything.count("node.boot") == 2


@pytest.mark.parametrize(
    ("content", "mode", "code", "words"),
    [
        (None, 0, 127, "no such file"),
        (b"#!/bin/sh\n", 0o644, 126, "not executable"),
        (b"#!/bin/sh\r\necho\r\n", 0o755, 126, "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, 126, "byte order mark"),
        (b"#!/no/such/shell\n", 0o755, 126, "interpreter /no/such/shell does not exist"),
        (b"echo\n", 0o755, 126, "no #! line"),
    ],
)
def test_a_program_that_cannot_start_says_why(cluster, tmp_path, content, mode, code, words):
    if content:
        (tmp_path / "program").write_bytes(content)
        (tmp_path / "program").chmod(mode)
    job = cluster.client.run(["./program"], chdir=tmp_path, ntasks=2).job
    assert job.exit_code == code
    assert "cannot run ./program" in job.message
    assert words in job.message


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (("run", "no-such-program"), 127, "cannot run no-such-program: not found on PATH"),
        (("run", "-D", "/no/such", "true"), 125, "cannot enter the folder /no/such"),
        (("run", "-N", 2, "-o", "/no/such/out", "true"), 125, "the folder /no/such does not exist"),
        (("run", "-N", 3, "true"), 1, "needs 3 CPUs on 3 nodes, but the cluster has 8 CPUs on 2 nodes"),
        (("run", "-w", "node9", "true"), 1, "no node named node9"),
        (("submit", "--array", "5-1", "true"), 1, "range '5-1' is empty"),
        *[((command, 99999), 1, "there is no job 99999") for command in ("show", "wait", "logs", "cancel")],
        (("signal", "USR1", 99999), 1, "there is no job 99999"),
        (("nodes", "remove", "node1"), 1, "stop its agent first"),
    ],
)
def test_a_mistake_gets_one_clear_line(cluster, words, code, message):
    done = cluster.cplane(*words)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_a_job_wider_than_the_cluster_is_refused_unless_it_may_overcommit(cluster):
    done = cluster.cplane("run", "-n", 9, "echo")
    if cluster.broker:
        assert done.returncode == 1
        assert "needs 9 CPUs, but the cluster has 8 CPUs" in done.stderr
        done = cluster.cplane("run", "-O", "-n", 9, "echo")
    assert (done.returncode, done.stdout) == (0, "\n" * 9)


def test_a_command_inside_a_job_reaches_that_jobs_cluster_and_never_starts_an_embedded_one(cluster, tmp_path):
    inside = ("run", "-J", "outer", "--env", f"CPLANE_HOME={tmp_path}", sys.executable, "-m", "controlplane")
    assert "outer" in cluster.ok(*inside, "jobs")
    refused = cluster.cplane(*inside, "drain", "node1")
    assert (refused.returncode, "inside a job" in refused.stderr) == (1, True)
    assert not os.listdir(tmp_path)
