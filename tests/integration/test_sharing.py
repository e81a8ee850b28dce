"""Sharing a cluster, on real processes and through the CLI."""

import pytest


def test_a_pipeline_of_held_retried_and_dependent_jobs(cluster):
    first = cluster.submit("--hold", "--retries", 2, "sh", "-c", "echo try $CPLANE_ATTEMPT; [ $CPLANE_ATTEMPT = 2 ]")
    on_success = cluster.submit("-d", f"afterok:{first}", "true")
    on_failure = cluster.submit("-d", f"afternotok:{first}", "true")
    assert f"waits for afterok:{first}" in cluster.ok("show", on_success)
    cluster.ok("release", first)
    cluster.ok("wait", first, on_success)
    assert cluster.ok("logs", first) == "try 1\ntry 2\n"
    done = cluster.cplane("wait", on_failure)
    assert (done.returncode, "can no longer be met" in done.stderr) == (1, True)


def test_an_attached_run_follows_every_attempt(cluster):
    done = cluster.cplane("run", "--retries", 1, "sh", "-c", "echo $CPLANE_ATTEMPT; exit 4", input="unread")
    assert (done.returncode, done.stdout) == (4, "1\n2\n")


def test_rerun_failed_runs_only_the_lines_that_failed(cluster, tmp_path):
    (tmp_path / "list").write_text("ok\n$(bad) line\nok\n")
    script = 'echo "$CPLANE_LINE"; [ "$CPLANE_LINE" = ok ] || [ -e fixed ] || { echo sorry >&2; exit 1; }'
    job = cluster.submit("--each-line", "list", "sh", "-c", script, cwd=tmp_path)
    assert cluster.cplane("wait", job).returncode == 1
    shown = cluster.ok("show", job)
    assert all(words in shown for words in (f"{job}_2: rank 0 on node", "  sorry", "CPU time", "peak memory"))
    (tmp_path / "fixed").touch()
    again = int(cluster.ok("rerun", job, "--failed"))
    cluster.ok("wait", again)
    assert cluster.logs(again) == "$(bad) line\n"
    listed = cluster.json(
        "jobs", "--state", "FAILED,lost", "--since", "1h", "--name", "s?", "--user", cluster.job(job).owner
    )
    assert job in [each["id"] for each in listed] and again not in [each["id"] for each in listed]


def test_a_service_comes_back_until_it_is_cancelled(cluster):
    job = cluster.submit(
        "--service", "sh", "-c", "echo life $CPLANE_ATTEMPT; [ $CPLANE_ATTEMPT = 1 ] || exec sleep 600"
    )
    cluster.wait_for_output(job, "life 2")
    cluster.ok("cancel", job)
    assert cluster.client.wait(job).state == "cancelled"


def test_drained_and_reserved_nodes_are_left_alone(cluster):
    where = ("sh", "-c", "echo $CPLANE_NODE")
    cluster.ok("drain", "node1", "--reason", "new disk")
    assert "new disk" in cluster.ok("nodes")
    assert cluster.ok("run", *where) == "node2\n"
    cluster.ok("resume", "node[1-2]")
    assert [each["nodes"] for each in cluster.json("reservation", "create", "mine", "-w", "node1")] == [["node1"]]
    assert (cluster.ok("run", *where), cluster.ok("run", "--reservation", "mine", *where)) == ("node2\n", "node1\n")
    cluster.ok("reservation", "delete", "mine")
    assert cluster.json("reservation", "list") == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("submit", "-d", "afterok:99999", "true"), "depends on job 99999, and there is none"),
        (("submit", "--mem", "900T", "true"), "iB"),
        (("cancel", 99999), "there is no job 99999"),
        (("hold", 99999), "there is no job 99999"),
    ],
)
def test_what_could_only_wait_for_ever_or_do_nothing_is_refused(cluster, words, message):
    done = cluster.cplane(*words)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr
