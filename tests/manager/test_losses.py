"""Lost nodes, lifelines, late hellos, a full disk, and a store that is older than the cluster."""

import pytest

from controlplane.manager.core import ManagerCore
from support.manager import assert_idle, outcome
from support.simulated import job_spec


def remove(cluster, node):
    cluster.pass_time(6, cut_off=[node])
    assert "code" not in cluster.command("node.remove", "root", cut_off=[node], node=node.name)


@pytest.mark.parametrize("meanwhile", ["nothing", "the clock leaps", "a new leader"])
def test_a_removed_nodes_task_is_not_retried_before_its_lifeline_has_run_out(cluster, n1, n2, meanwhile):
    job = cluster.submit(retries=1)
    (lifeline,) = (launch["lifeline"] for launch in n1.launches.values())
    remove(cluster, n1)
    cluster.now += 1e6 * (meanwhile == "the clock leaps")
    if meanwhile == "a new leader":
        cluster.restart()
    cluster.pass_time(int(lifeline) - 6 + 1, cut_off=[n1])
    assert (outcome(cluster, job)[:2], n2.running) == (("pending", "lifeline"), [])
    cluster.pass_time(4, cut_off=[n1])
    assert (cluster.job(job)["attempt"], len(n2.running)) == (2, 1)


def test_a_leader_that_gives_nodes_up_sooner_honours_the_lifelines_already_given(cluster, n1, n2):
    cluster.policy = cluster.policy._replace(lost_after=100)
    cluster.restart()
    cluster.run()
    job = cluster.submit(retries=1)
    cluster.policy = cluster.policy._replace(lost_after=10)
    cluster.restart()
    cluster.pass_time(50, cut_off=[n1])
    assert outcome(cluster, job)[1] == "lifeline"
    cluster.pass_time(6, cut_off=[n1])
    assert outcome(cluster, job)[0] == "running"


def test_rerun_of_a_lost_task_is_refused_until_its_node_says_that_it_has_ended(cluster, n1, n2):
    job = cluster.submit()
    remove(cluster, n1)
    cluster.restart()

    def rerun(**force):
        return cluster.command("job.rerun", cut_off=[n1], job=job, failed=True, **force).get("code")

    assert (outcome(cluster, job)[0], rerun(), rerun(force=True)) == ("lost", "may_be_alive", None)
    cluster.pass_time(1)
    assert (len(n1.directives), rerun()) == (1, "may_be_alive")
    n1.finish(exit_code=143)
    cluster.run()
    assert (rerun(), cluster.store.strays()) == (None, [])


def test_a_preempted_task_whose_node_is_lost_is_not_run_again(cluster, n1):
    job = cluster.submit(2, job_class="background")
    cluster.submit(2, user="bob")
    cluster.pass_time(1)
    assert n1.directives
    cluster.pass_time(22, cut_off=[n1])
    assert outcome(cluster, job)[:2] == ("lost", "node_lost")


def test_a_late_hello_from_before_a_reboot_loses_nothing(cluster, n1):
    n1.hello()
    late = n1.outbox[0]
    cluster.run()
    n1.reboot()
    cluster.run()
    job = cluster.submit()
    n1.outbox.append(late)
    cluster.finish_all()
    assert outcome(cluster, job)[0] == "completed"


def test_with_its_disk_full_the_manager_refuses_new_work_and_records_the_old(cluster, n1):
    job = cluster.submit()
    cluster.core.state.disk_trouble = "its disk is down to the reserve"
    refusal = cluster.command("job.submit", spec=job_spec())
    assert (refusal["code"], "its disk is down" in refusal["message"]) == ("disk_full", True)
    cluster.finish_all()
    assert outcome(cluster, job)[0] == "completed"


def test_an_old_store_runs_nothing_again_unasked_and_leaves_unknown_tasks_alone(cluster, n1):
    ended, goes_on, started_later = (cluster.submit() for _ in range(3))
    backup = cluster.store._db.serialize()
    n1.finish()
    cluster.run()
    cluster.store._db.deserialize(backup)
    cluster.core = core = ManagerCore(cluster.store, cluster.policy, "test", 1000)
    core.set_time(cluster.now)
    core.boot("head", job_floor=1000)
    cluster.commit()
    cluster.restart()
    cluster.run()
    assert (outcome(cluster, ended)[0], outcome(cluster, goes_on)[0]) == ("lost", "running")
    assert "may have run since" in cluster.job(started_later)["message"]
    assert (len(n1.running), n1.directives, set(n1.starts.values())) == (2, {}, {1})
    cluster.command("job.cancel", job=started_later)
    cluster.finish_all()
    assert_idle(cluster)


def test_one_lost_element_holds_up_no_other(cluster, n1, n2):
    job = cluster.submit(array="1-9", retries=1)
    lost = {launch["index"] for launch in n1.launches.values()}
    remove(cluster, n1)
    while n2.running:
        n2.finish()
        cluster.run(cut_off=[n1])
    assert cluster.job(job)["elements"] == {"pending": 2, "completed": 7}
    assert {outcome(cluster, job, index)[1] for index in (*lost, None)} == {"lifeline"}


def test_a_node_whose_part_has_ended_is_not_missed(cluster, n1, n2):
    job = cluster.submit(4)
    n1.finish()
    cluster.run()
    cluster.pass_time(6, cut_off=[n1])
    assert outcome(cluster, job)[1] == "running"
