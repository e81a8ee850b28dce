"""Dependencies, holds, retries, services and reruns."""

import pytest

from support.manager import FAILURE, SHORT, assert_idle, outcome, with_queued_work
from support.simulated import job_spec


def after(when, job, index=None):
    return {"dependencies": [{"when": when, "job": job, "index": index}]}


def fail(cluster, node, launch=None):
    node.finish(launch, exit_code=3, cause=FAILURE, stderr_tail="it broke\n")
    cluster.run()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("when", "fails", "runs"),
    [
        ("afterok", False, True),
        ("afterok", True, False),
        ("afternotok", False, False),
        ("afternotok", True, True),
        ("afterany", False, True),
        ("afterany", True, True),
    ],
)
def test_a_dependent_job_runs_or_is_cancelled_with_the_reason(cluster, n1, when, fails, runs, late):
    first = cluster.submit()
    if not late:
        second = cluster.submit(**after(when, first))
        cluster.restart()
        assert (outcome(cluster, second)[1], len(n1.running)) == ("dependency", 1)
        cluster.run()
    fail(cluster, n1) if fails else n1.finish()
    cluster.run()
    if late:
        second = cluster.submit(**after(when, first))
    cluster.finish_all()
    assert outcome(cluster, second)[:2] == (("completed", "completed") if runs else ("cancelled", "dependency_failed"))
    assert runs or f"{when}:{first}" in cluster.job(second)["message"]
    assert_idle(cluster)


@pytest.mark.parametrize(("job", "index"), [(2, None), (99, None), (1, 7)])
def test_a_dependency_on_a_job_that_never_existed_is_refused(cluster, n1, job, index):
    cluster.submit(array="1-3")
    assert cluster.command("job.submit", spec=job_spec(**after("afterany", job, index)))["code"] == "unknown_job"


def test_a_job_can_wait_for_one_element(cluster, n1):
    array = cluster.submit(array="1-9%1")
    second, ninth = (cluster.submit(**after("afterok", array, index)) for index in (2, 9))
    for _ in range(2):
        assert outcome(cluster, second)[1] == "dependency"
        n1.finish()
        cluster.run()
    assert outcome(cluster, second)[0] == "running"
    cluster.command("job.cancel", job=array)
    cluster.finish_all()
    assert outcome(cluster, ninth)[1] == "dependency_failed"


def test_a_failure_cancels_a_chain_of_any_length(cluster, n1):
    last = cluster.submit()
    for _ in range(1500):
        last = cluster.core.command("alice", cluster.event("job.submit", spec=job_spec(**after("afterok", last))))[
            "job"
        ]
    cluster.run()
    fail(cluster, n1)
    assert outcome(cluster, last)[1] == "dependency_failed"
    assert_idle(cluster)
    assert not cluster.core.state.dependents


def test_a_dependency_sees_only_the_last_attempt(cluster, n1):
    first = cluster.submit(retries=1)
    second = cluster.submit(**after("afterok", first))
    fail(cluster, n1)
    cluster.finish_all()
    assert outcome(cluster, second)[0] == "completed"


def test_a_held_job_blocks_nobody_and_starts_when_released(cluster, n1):
    held, other = cluster.submit(2, held=True), cluster.submit(2)
    cluster.restart()
    cluster.finish_all()
    assert (outcome(cluster, held)[1], outcome(cluster, other)[0]) == ("held", "completed")
    cluster.command("job.release", job=held)
    assert outcome(cluster, held)[0] == "running"
    assert cluster.command("job.hold", job=held)["code"] == "running"


def test_only_an_admin_lifts_an_admins_hold(cluster):
    job = cluster.submit()
    assert cluster.command("job.hold", "bob", job=job)["code"] == "forbidden"
    cluster.command("job.hold", "root", job=job)
    cluster.command("job.hold", "alice", job=job)
    assert cluster.command("job.release", "alice", job=job)["code"] == "forbidden"
    assert "code" not in cluster.command("job.release", "root", job=job)


def test_holding_an_array_takes_back_what_was_queued(cluster, n1):
    job = with_queued_work(cluster, n1)
    cluster.command("job.hold", job=job)
    cluster.finish_all(SHORT)
    assert cluster.job(job)["elements"] == {"completed": 3, "pending": 17}
    assert outcome(cluster, job)[1] == "held"
    cluster.command("job.release", job=job)
    cluster.finish_all(SHORT)
    assert cluster.job(job)["elements"] == {"completed": 20}


def test_a_job_is_tried_as_often_as_it_allows_and_says_why_the_last_try_failed(cluster, n1):
    job = cluster.submit(retries=2)
    for attempt in (1, 2, 3):
        cluster.restart()
        cluster.run()
        assert (cluster.job(job)["attempt"], outcome(cluster, job)[0]) == (attempt, "running")
        assert n1.launches[n1.running[0]].get("attempt", 1) == attempt
        fail(cluster, n1)
    detail = cluster.ask("job.show", job=job)
    assert (*outcome(cluster, job), detail["job"]["attempt"]) == ("failed", "exit_code", 3, 3)
    assert (detail["cause"]["node"], detail["cause"]["rank"], detail["stderr_tail"]) == ("n1", 0, "it broke\n")
    assert cluster.ask("job.show", "bob", job=job)["stderr_tail"] == ""
    assert_idle(cluster)


def test_each_element_has_retries_of_its_own(cluster, n1):
    job = cluster.submit(array="1-3%1", retries=1)
    for _ in range(3):
        fail(cluster, n1)
        n1.finish()
        cluster.run()
    assert (outcome(cluster, job)[0], cluster.job(job)["elements"]) == ("completed", {"completed": 3})


@pytest.mark.parametrize("options", [{"retries": 5}, {"service": True}])
def test_what_is_cancelled_does_not_run_again(cluster, n1, options):
    job = cluster.submit(**options)
    cluster.command("job.cancel", job=job)
    fail(cluster, n1)
    cluster.pass_time(3)
    assert (outcome(cluster, job)[0], n1.starts[job, 0]) == ("cancelled", 1)


def test_a_service_restarts_ever_later_and_then_gives_up(cluster, n1):
    job, pauses = cluster.submit(service=True), []
    while outcome(cluster, job)[0] == "running":
        fail(cluster, n1)
        cluster.restart()
        ended = cluster.now
        while outcome(cluster, job)[1] == "back_off":
            cluster.pass_time(1)
        pauses.append(cluster.now - ended)
    assert pauses == [1, 2, 4, 8, 0]
    assert outcome(cluster, job) == ("failed", "service_gave_up", 3)
    assert "5 times in 30 minutes; the last time, rank 0 on n1" in cluster.job(job)["message"]


def test_a_service_that_ends_seldom_is_restarted_for_ever(cluster, n1):
    job = cluster.submit(service=True)
    for _ in range(8):
        cluster.now += 1000
        n1.finish()
        cluster.pass_time(3)
    assert (outcome(cluster, job)[0], cluster.job(job)["attempt"]) == ("running", 9)


def test_rerun_failed_takes_what_did_not_complete_with_its_lines_and_environment(cluster, n1):
    job = cluster.submit(array="1-4%1", lines=list("abcd"), env={"K": "v"})
    assert cluster.command("job.rerun", job=job, failed=True)["code"] == "not_ended"
    for fails in (False, True, False, True):
        fail(cluster, n1) if fails else n1.finish()
        cluster.run()
    assert cluster.command("job.rerun", "bob", job=job, failed=True)["code"] == "forbidden"
    again, seen = cluster.command("job.rerun", "root", job=job, failed=True)["job"], []
    while n1.running:
        (launch,) = map(n1.launches.get, n1.running)
        seen.append((launch["index"], launch["line"], launch["spec"]["env"]))
        n1.finish()
        cluster.run()
    assert seen == [(2, "b", {"K": "v"}), (4, "d", {"K": "v"})]
    assert cluster.job(again)["owner"] == "alice"
    assert cluster.command("job.rerun", job=again, failed=True)["code"] == "nothing_failed"
    whole = cluster.command("job.rerun", job=job, failed=False)["job"]
    assert sum(cluster.job(whole)["elements"].values()) == 4


def test_many_dependencies_on_one_ended_array_read_it_once(cluster, monkeypatch):
    array = cluster.submit(array="1-500")
    cluster.command("job.cancel", job=array)
    reads, read = [], cluster.store.spec
    monkeypatch.setattr(cluster.store, "spec", lambda job: reads.append(job) or read(job))
    cluster.submit(dependencies=[{"when": "afterany", "job": array, "index": index} for index in range(1, 501)])
    assert reads == [array]


def test_an_element_that_has_ended_can_be_rerun_while_its_array_goes_on(cluster, n1):
    job = cluster.submit(array="1-9%1")
    fail(cluster, n1)
    assert cluster.command("job.rerun", job=job, index=2, failed=False)["code"] == "not_ended"
    again = cluster.command("job.rerun", job=job, index=1, failed=True)["job"]
    cluster.finish_all()
    assert (cluster.job(again)["elements"], sum(cluster.job(job)["elements"].values())) == ({"completed": 1}, 9)


def test_an_element_that_is_cancelled_between_attempts_is_cancelled(cluster, n1):
    job = cluster.submit(array="1-2%1", retries=1)
    cluster.command("job.hold", job=job)
    fail(cluster, n1)
    cluster.command("job.cancel", job=job)
    assert (cluster.job(job)["elements"], outcome(cluster, job, 1)[0]) == ({"cancelled": 2}, "cancelled")
