"""Replays, additions and exports on real clusters."""

import json
import signal
import time

import pytest

from controlplane import Client, Refused, add_to_replay, export_history, load_workloads, simulate
from support.broker import wait_until
from support.workloads import delay, document, job, rows_of, saved, swf_line


def names(cluster):
    return {each.name: each for each in cluster.client.jobs()}


def test_a_replay_ends_each_job_as_its_profile_says_and_its_export_agrees(cluster, tmp_path):
    jobs = [job("ok", subtime=1e6, res=8), job("bad", "bad", 1e6), job("late", "long", 1e6, walltime=10)]
    path = saved(tmp_path, document(jobs, p=delay(10), bad=delay(5, ret=3), long=delay(9000)))
    log = saved(tmp_path, swf_line(1, 1e6) + swf_line(2, 1e6, limit=10), "log.swf")
    since = time.time()
    summary = cluster.json("workload", "replay", path, log, "--speed", 100, "--out", tmp_path / "out")
    assert (summary["jobs"], summary["nodes"]) == (5, 8)
    rows = {row["job_id"]: row for row in rows_of(tmp_path / "out/jobs.csv")}
    states = {"bad": "COMPLETED_FAILED", "late": "COMPLETED_WALLTIME_REACHED"}
    states |= dict.fromkeys(["ok", "1", "2"], "COMPLETED_SUCCESSFULLY")
    assert {name: row["final_state"] for name, row in rows.items()} == states
    assert float(rows["ok"]["starting_time"]) >= 1e6 + 10 and rows["ok"]["allocated_resources"] == "0-7"

    exported = cluster.ok("workload", "export")
    assert "sleep" not in exported and json.loads(exported)["nb_res"] == 8
    assert len(load_workloads(saved(tmp_path, exported))) >= 5
    recent = export_history(cluster.client, since)
    outcomes = simulate(load_workloads(saved(tmp_path, recent))).outcomes
    name_of = {each["id"]: each["name"].partition("!")[2] for each in recent["jobs"]}
    assert {name_of[each.job.id]: each.state for each in outcomes} == states


def test_jobs_are_added_while_it_runs(cluster, tmp_path):
    path = saved(tmp_path, document([job("hold")], p=delay(999), short=delay(0.01)))
    replaying = cluster.popen("workload", "replay", path, "--out", tmp_path / "out")
    holder = wait_until(lambda: names(cluster).get("w0!hold"), "the first job")
    more = saved(tmp_path, {"jobs": [job("more", "short")]}, "more.json")
    assert cluster.json("workload", "add", "w0", more) == {"jobs": 1, "profiles": 0}
    assert cluster.json("workload", "add", "w0", more) == {"jobs": 0, "profiles": 0}
    refused = cluster.cplane("workload", "add", "fresh", more)
    assert refused.returncode == 1 and 'more.json: jobs[0] (id "more"): there is no profile "short"' in refused.stderr
    assert add_to_replay(cluster.client, "fresh", saved(tmp_path, swf_line(7, run=0.01), "log.swf")) == (1, 1)
    cluster.client.cancel(holder.id)
    assert replaying.wait(60) == 0
    assert {
        (row["workload_name"], row["job_id"]): row["final_state"] for row in rows_of(tmp_path / "out/jobs.csv")
    } == {
        ("w0", "hold"): "COMPLETED_KILLED",
        ("w0", "more"): "COMPLETED_SUCCESSFULLY",
        ("fresh", "7"): "COMPLETED_SUCCESSFULLY",
    }


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_replay_cancels_its_jobs(cluster, tmp_path, number):
    path = saved(tmp_path, document([job(at, res=4) for at in range(5)], p=delay(999)))
    replaying = cluster.popen("workload", "replay", path, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    wait_until(lambda: len(names(cluster)) == 5, "the jobs")
    replaying.send_signal(number)
    assert replaying.wait(30) == 128 + number
    wait_until(lambda: not names(cluster), "the jobs to be gone")


@pytest.mark.parametrize("shared_cluster", ["rabbitmq"], indirect=True)
def test_only_the_owner_or_an_admin_adds_and_a_job_too_wide_is_rejected(cluster, broker, tmp_path):
    path = saved(tmp_path, document([job("wide", res=9)]))
    as_alice = {"CPLANE_BROKER": broker.account_url("alice")}
    assert json.loads(cluster.ok("workload", "replay", path, "--json", env=as_alice))["rejected"] == 1
    replaying = cluster.popen("workload", "replay", path, "--linger", "1h", env=as_alice)
    more = saved(tmp_path, {"profiles": {"q": delay(1)}}, "more.json")
    answer = wait_until(lambda: cluster.cplane("workload", "add", "w0", more).stdout, "the replay")
    assert answer == "w0: 0 new jobs and 1 new profiles\n"
    with Client(broker.account_url("bob")) as bob, pytest.raises(Refused, match="belongs to alice"):
        add_to_replay(bob, "w0", more)
    replaying.terminate()
    replaying.wait(30)
