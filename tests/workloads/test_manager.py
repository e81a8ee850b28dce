"""The manager's part: additions on their way to a replay, and the history."""

import json
import random

import pytest

from controlplane import Workloads, simulate
from controlplane.manager import runs
from controlplane.manager.replays import RETURN_SECONDS, SILENCE_SECONDS
from controlplane.workloads.export import workload_of
from support.manager import FAILURE
from support.simulated import SimulatedCluster
from support.workloads import starts


@pytest.fixture
def cluster():
    simulated = SimulatedCluster()
    yield simulated
    simulated.store.close()


def poll(cluster, user="alice", replay="r1", workloads=("w0",), **more):
    return cluster.ask("workload.poll", user, replay=replay, workloads=list(workloads), **more)


def add(cluster, user="alice", workload="w0", **more):
    """What is answered at once: a refusal to the sender, or the addition to a replay."""
    return cluster.ask("workload.add", user, workload=workload, data=b"{}", **more)


def verdict(addition):
    return {"addition": addition["addition"], "jobs": 3, "profiles": 0, "faults": []}


@pytest.mark.parametrize("user", ["alice", "root"])
def test_the_owner_or_an_admin_adds_and_gets_the_replays_verdict(cluster, user):
    assert poll(cluster) is None
    addition = add(cluster, user, "fresh")
    assert (addition["workload"], addition["data"]) == ("fresh", b"{}")
    assert poll(cluster, verdict=verdict(addition))["verdict"] == verdict(addition)


def test_nobody_else_adds_or_takes_an_addition(cluster):
    poll(cluster)
    assert add(cluster, "bob")["code"] == "forbidden"
    addition = add(cluster)
    assert poll(cluster, "bob", verdict=verdict(addition)) is None
    assert poll(cluster)["addition"] == addition["addition"]


def test_among_several_replays_the_workload_chooses(cluster):
    for user, replay, workloads in (("alice", "r1", ["w0"]), ("alice", "r2", ["w0", "night"]), ("bob", "r3", ["w0"])):
        poll(cluster, user, replay, workloads)
    assert [add(cluster, *each)["code"] for each in (("alice", "w0"), ("alice", "new"), ("root", "w0"))] == [
        "ambiguous"
    ] * 3
    assert add(cluster, workload="new", replay="night")["to"] == "c1"
    assert add(cluster, "root", owner="bob")["to"] == "c2"


@pytest.mark.parametrize("ending", ["over", "silent"])
def test_a_replay_that_has_gone_takes_nothing(cluster, ending):
    poll(cluster, over=ending == "over")
    cluster.pass_time(int(RETURN_SECONDS) if ending == "over" else int(SILENCE_SECONDS) + 4)
    assert add(cluster) is None
    cluster.pass_time(4)
    assert cluster.answers[-1]["code"] == "unknown_replay"


def test_a_new_leader_passes_on_an_addition_once_the_replay_is_back(cluster):
    poll(cluster)
    old = add(cluster)
    cluster.pass_time(1)
    cluster.restart()
    assert add(cluster) is None
    cluster.pass_time(4)
    assert cluster.answers[-1]["code"] == "working"
    assert add(cluster) is None
    assert poll(cluster, verdict=verdict(old))["type"] == "reply.addition"


def history(cluster, **bounds):
    pages = [cluster.ask("history.read", "bob", **bounds)]
    while pages[-1]["more"]:
        position = {name: pages[-1][name] for name in ("after_job", "after_allocation")}
        pages.append(cluster.ask("history.read", "bob", **bounds, **position))
    return [run for page in pages for run in page["runs"]], pages


def finish_one_a_second(cluster, node):
    while node.running:
        cluster.pass_time(1)
        node.finish()
        cluster.run()


@pytest.mark.parametrize("page_rows", [1, 3, 500])
def test_an_export_simulates_to_the_starts_that_it_recorded(cluster, monkeypatch, page_rows):
    monkeypatch.setattr(runs, "PAGE_ROWS", page_rows)
    node = cluster.add_node("n1", 2)
    first = cluster.submit(array="1-12", cpus_per_task=2, time_limit=1.0, env={"TOKEN": "secret"})
    cluster.submit(2, "carol", dependencies=[{"when": "afterok", "job": first}])
    finish_one_a_second(cluster, node)
    found, pages = history(cluster)
    assert "secret" not in json.dumps(pages) and "argv" not in json.dumps(pages)
    exported, workloads = workload_of(found, 2, "fairshare", {}), Workloads()
    workloads.add("w0", exported["jobs"], exported["profiles"])
    assert [(each.job.id, each.job.user, each.started, each.state) for each in simulate(workloads).outcomes] == [
        (each["id"], each["user"], each["recorded_start"], "COMPLETED_SUCCESSFULLY") for each in exported["jobs"]
    ]
    assert [(each["id"], each["user"], each["subtime"]) for each in exported["jobs"][-2:]] == [
        ("1_12", "alice", 0),
        ("2", "carol", 12),
    ]


@pytest.mark.parametrize("policy", ["fcfs", "easy", "fairshare"])
def test_what_the_manager_saw_at_one_instant_is_simulated_at_one(policy):
    cluster, rng = SimulatedCluster(scheduling=policy), random.Random(1)
    node = cluster.add_node("n1", 8)
    cluster.now = 1.8e9
    for turn in range(300):
        cluster.now += rng.random()
        cluster.core.set_time(cluster.now)
        for _ in range(min(len(node.running), rng.randrange(3))):
            node.finish()
        while node.outbox:
            cluster.hear(node)
        if turn < 60:
            cluster.submit(rng.choice([1, 2, 4, 8]), time_limit=rng.uniform(1, 9))
        cluster.run()
    exported, workloads = workload_of(history(cluster)[0], 8, policy, {}), Workloads()
    cluster.store.close()
    workloads.add("w0", exported["jobs"], exported["profiles"])
    assert len(workloads) == 60
    assert starts(simulate(workloads, policy)) == {each["id"]: each["recorded_start"] for each in exported["jobs"]}


def test_each_attempt_is_a_run_and_the_rest_is_counted(cluster):
    node = cluster.add_node("n1", 1)
    cluster.submit(retries=1)
    cluster.pass_time(2)
    node.finish(cause=FAILURE)
    cluster.run()
    finish_one_a_second(cluster, node)
    cluster.pass_time(5)
    cluster.submit()
    cluster.submit()
    (first, second), (page,) = history(cluster)
    assert (first["exit_code"], second["attempt"], second["eligible"]) == (3, 2, first["ended"])
    assert page["left_out"] == {"not ended": 1, "never started": 1}
    assert history(cluster, since=cluster.now - 1)[0] == history(cluster, until=first["eligible"] - 1)[0] == []
