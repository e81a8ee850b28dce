"""Memory shares, GPUs, classes, reservations, draining, history and the daemons' health."""

from collections import Counter

import pytest

from controlplane.manager.components import LOST_SECONDS
from controlplane.store.rows import KEYS
from support.manager import SHORT, announced, assert_idle, node_states, outcome, with_queued_work
from support.simulated import SimulatedCluster, job_spec


@pytest.mark.parametrize(
    ("quantum", "asked", "limit"), [(1024, 512, 1075), (1024, 1536, 2150), (1024, 1024, 1075), (256, 1, 268)]
)
def test_memory_is_rounded_up_to_shares_and_gets_a_margin(quantum, asked, limit):
    cluster = SimulatedCluster(share_quantum_mib=quantum)
    node = cluster.add_node("n1", 2, memory_mib=8192)
    job = cluster.submit(memory_per_task=asked, memory_limit={"mib": 99999, "per": "task"})
    assert cluster.job(job)["memory_limit_mib"] == limit
    assert [launch["spec"]["memory_limit"] for launch in node.launches.values()] == [{"mib": limit, "per": "task"}]


@pytest.mark.parametrize(("default", "limit"), [(0, None), (100, 268)])
def test_with_no_request_there_is_a_limit_only_if_the_admin_set_one(default, limit):
    cluster = SimulatedCluster(default_mib_per_cpu=default)
    cluster.add_node("n1", 2, memory_mib=8192)
    assert cluster.job(cluster.submit(cpus_per_task=2))["memory_limit_mib"] == limit


def test_a_job_waits_for_memory_and_is_told_how_much_and_until_when(cluster):
    cluster.add_node("n1", 8, memory_mib=4096)
    cluster.submit(memory_per_node=3072, time_limit=600.0)
    detail = cluster.ask("job.show", job=cluster.submit(memory_per_node=2048))
    assert (detail["job"]["reason"], detail["expected_start"]) == ("resources", cluster.now + 600)
    assert "2" in detail["job"]["message"] and "iB" in detail["job"]["message"]


@pytest.mark.parametrize(
    "needs", [{"memory_per_task": 5000}, {"gpus": 3}, {"constraint": ["ssd"]}, {"cpus_per_task": 9}, {"nodes": 2}]
)
def test_a_job_that_could_never_fit_is_refused(cluster, needs):
    cluster.add_node("n1", 8, memory_mib=4096, gpus=2, labels=["hdd"])
    assert cluster.command("job.submit", spec=job_spec(2, **needs))["code"] == "too_wide"


def test_no_gpu_or_cpu_is_given_twice_even_by_a_new_leader(cluster):
    node = cluster.add_node("n1", 4, gpus=3)
    for gpus in (1, 2, 1, 2, 1):
        cluster.submit(gpus=gpus)
    while node.running:
        for kind, count in (("gpu_ids", 3), ("cpu_ids", 4)):
            given = [number for launch in node.running for number in node.launches[launch][kind]]
            assert len(given) == len(set(given)) and set(given) <= set(range(count))
        cluster.restart()
        node.finish()
        cluster.run()
    assert_idle(cluster)


def test_bad_jobs_in_a_batch_hold_up_no_other(cluster, n1):
    running = cluster.submit()
    bad = [{"memory_per_task": 1 << 30}, {"array": "x"}, {"job_class": "none"}, {"lines": ["a"], "array": "5"}]
    n1.finish()
    replies = [cluster.core.command("bob", cluster.event("job.submit", spec=job_spec(**each))) for each in (*bad, {})]
    cluster.run()
    assert [reply.get("code") for reply in replies] == ["too_wide", "invalid", "unknown_class", "invalid", None]
    assert (outcome(cluster, running)[0], outcome(cluster, replies[-1]["job"])[0]) == ("completed", "running")


@pytest.mark.parametrize("elapsed", [1.0, SHORT])
def test_users_with_unequal_queues_get_equal_shares(cluster, elapsed):
    node = cluster.add_node("n1", 8)
    jobs = [cluster.submit(array="1-100000", user="alice"), cluster.submit(array="1-2000", user="bob")]
    for _ in range(100):
        for launch in node.running:
            node.finish(launch, elapsed=elapsed)
            cluster.run()
    starts = Counter(job for job, _ in node.starts)
    assert starts[jobs[0]] == pytest.approx(starts[jobs[1]], rel=0.05)


def test_only_preemptible_work_is_preempted_youngest_first_and_it_runs_again(cluster):
    node = cluster.add_node("n1", 3)
    kept = cluster.submit(user="carol")
    older = cluster.submit(job_class="background")
    cluster.pass_time(2)
    younger = cluster.submit(job_class="background")
    urgent = cluster.submit(user="bob")
    cluster.pass_time(1)
    (stopped,) = node.directives
    assert node.launches[stopped]["job"] == younger
    node.finish(stopped, exit_code=143)
    cluster.run()
    assert [outcome(cluster, job)[0] for job in (kept, older, younger, urgent)] == ["running"] * 2 + [
        "pending",
        "running",
    ]
    cluster.finish_all()
    assert (outcome(cluster, younger)[0], cluster.job(younger)["attempt"]) == ("completed", 2)


def test_a_class_may_be_closed_to_users(cluster, n1):
    assert cluster.command("job.submit", spec=job_spec(job_class="urgent"))["code"] == "forbidden"
    assert outcome(cluster, cluster.submit(user="root", job_class="urgent"))[0] == "running"


def test_a_drained_node_finishes_its_work_and_gets_no_more_until_resumed(cluster, n1):
    job = with_queued_work(cluster, n1)
    assert cluster.command("node.drain", node="n1")["code"] == "forbidden"
    cluster.command("node.drain", "root", node="n1", reason="new disk")
    cluster.restart()
    n1.restart_agent()
    cluster.finish_all(SHORT)
    (view,) = cluster.ask("node.list")["nodes"]
    assert (view["state"], view["drain_reason"]) == ("draining", "by root: new disk")
    assert (cluster.job(job)["elements"]["completed"], outcome(cluster, job)[1]) == (3, "nodes_down")
    cluster.command("node.resume", "root", node="n1")
    cluster.finish_all(SHORT)
    assert (node_states(cluster), outcome(cluster, job)[0]) == (["up"], "completed")


def test_a_reserved_node_serves_only_its_reservation_and_its_agent_knows(cluster, n1, n2):
    cluster.command("reservation.create", "root", name="lab", users=["bob"], nodelist=["n2"], duration=10.0)
    cluster.restart()
    n2.reboot()
    n2.reservation = None
    cluster.run()
    assert (n1.reservation, n2.reservation) == (None, {"name": "lab", "users": ["bob"]})
    assert cluster.command("job.submit", spec=job_spec(reservation="lab"))["code"] == "forbidden"
    outside = cluster.submit(array="1-4")
    inside, waiting = (cluster.submit(2, "bob", reservation="lab") for _ in range(2))
    assert (cluster.job(outside)["nodes"], cluster.job(inside)["nodes"]) == (["n1"], ["n2"])
    cluster.pass_time(10)
    assert (n2.reservation, cluster.ask("reservation.list")["reservations"]) == (None, [])
    assert (outcome(cluster, inside)[0], outcome(cluster, waiting)[1]) == ("running", "reservation_ended")


@pytest.mark.parametrize(
    ("user", "fields", "code"),
    [
        ("alice", {}, "forbidden"),
        ("root", {"name": "lab"}, "name_taken"),
        ("root", {"nodes": 2}, "too_wide"),
        ("root", {"nodelist": ["n1"]}, "reserved"),
        ("root", {"nodelist": ["n9"]}, "unknown_node"),
    ],
)
def test_a_reservation_that_cannot_be_made_is_refused(cluster, n1, n2, user, fields, code):
    cluster.command("reservation.create", "root", name="lab", users=[], nodelist=["n1"])
    assert cluster.command("reservation.create", user, **{"name": "other", "users": [], **fields})["code"] == code


def test_history_is_filtered_by_user_state_name_and_time(cluster, n1):
    for user, name in (("alice", "fit-1"), ("bob", "fit-2"), ("bob", "it's[1]")):
        cluster.submit(user=user, name=name)
        cluster.finish_all()
        cluster.pass_time(2)
    cluster.submit(name="fit-3")
    for wanted, ids in [
        ({"owner": "bob"}, [2, 3]),
        ({"name": "fit-*"}, [1, 2, 4]),
        ({"name": "it's[1]"}, [3]),
        ({"states": ["running", "failed"]}, [4]),
        ({"since": 1003}, [3, 4]),
        ({"since": 1001.0, "until": 1003.0, "owner": "bob"}, [2]),
    ]:
        assert [job["id"] for job in cluster.ask("job.list", ended=True, **wanted)["jobs"]] == ids


def test_old_history_goes_without_a_trace_and_live_jobs_keep_their_environment():
    cluster = SimulatedCluster(keep_history=100.0)
    node = cluster.add_node("n1", 2)
    cluster.submit(array="1-30", env={"A": "shared"})
    cluster.submit(env={"A": "alone"})
    cluster.finish_all()
    live = cluster.submit(env={"A": "shared"}, held=True)
    cluster.now += 86400
    cluster.pass_time(301)
    rows = {table: count for table in KEYS if (count := len(cluster.store._rows(table))) and table != "counters"}
    assert rows == {"jobs": 1, "specs": 1, "environments": 1, "nodes": 1}
    cluster.restart()
    cluster.command("job.release", job=live)
    assert [launch["spec"]["env"] for launch in node.launches.values()] == [{"A": "shared"}]


def test_status_and_the_event_log_follow_each_daemon(cluster):
    def beat(role, leaving=False, process="c1"):
        fields = {"process": process, "kind": "controller", "host": "h", "log_level": "info"}
        return cluster.command("component.heartbeat", "head", role=role, leaving=leaving, **fields)

    def health():
        return [each["health"] for each in cluster.ask("cluster.status")["status"]["components"]]

    assert health() == ["ok", "not running"]
    beat("standby")
    beat("leader")
    cluster.command("log.level", "root", component="controller", level="debug")
    assert (beat("leader")["level"], health()) == ("debug", ["ok", "ok"])
    cluster.pass_time(6)
    assert health() == ["ok", "silent for 6 s"]
    beat("leader", leaving=True)
    beat("leader", process="c2")
    cluster.pass_time(int(LOST_SECONDS) + 1)
    assert [kind.removeprefix("controller.") for kind in announced(cluster, "controller.")] == [
        *("boot", "role", "shutdown", "boot", "lost")
    ]


def test_what_runs_when_its_reservation_ends_can_still_complete(cluster, n1):
    cluster.command("reservation.create", "root", name="lab", users=["alice"])
    job = cluster.submit(array="1-2", retries=1, reservation="lab")
    cluster.command("reservation.delete", "root", name="lab")
    cluster.finish_all()
    assert outcome(cluster, job)[0] == "completed"


@pytest.mark.parametrize("how", ["preempted", "recalled"])
def test_nothing_goes_back_to_waiting_for_a_reservation_that_has_ended(cluster, n1, how):
    cluster.command("reservation.create", "root", name="lab", users=["alice"])
    options = {"job_class": "background"} if how == "preempted" else {"array": "1-3"}
    job = cluster.submit(cpus_per_task=2, reservation="lab", **options)
    if how == "recalled":
        n1.finish(elapsed=SHORT)
    cluster.run()
    cluster.command("reservation.delete", "root", name="lab")
    cluster.submit(user="bob")
    cluster.tick(0.25)
    cluster.finish_all()
    assert outcome(cluster, job)[:2] == ("cancelled", "preempted" if how == "preempted" else "reservation_ended")
    assert_idle(cluster)


def test_a_job_that_names_a_removed_node_says_so(cluster, n1, n2):
    cluster.pass_time(6, cut_off=[n1])
    job = cluster.submit(nodelist=["n1"], cut_off=[n1])
    cluster.command("node.remove", "root", cut_off=[n1], node="n1")
    assert "node n1, which has been removed" in cluster.job(job)["message"]


def test_a_user_with_too_many_jobs_is_refused_and_others_are_not():
    cluster = SimulatedCluster(max_jobs_a_user=2)
    first, _ = cluster.submit(array="1-9"), cluster.submit()
    cluster.restart()
    assert cluster.command("job.submit", spec=job_spec())["code"] == "too_many"
    cluster.submit(user="bob")
    cluster.command("job.cancel", job=first)
    assert cluster.submit() == 4
