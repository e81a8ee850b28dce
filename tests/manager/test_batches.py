"""Many jobs in one command, and one copy of the environment that they share."""

import pytest

from controlplane_schemas import limits
from controlplane_schemas.wire import InvalidEvent
from support.simulated import job_spec


def environments(node):
    return [launch["spec"].get("env") for launch in node.launches.values()]


def test_each_job_of_a_batch_is_judged_alone_and_may_have_its_own_environment(cluster):
    node = cluster.add_node("n1", 8)
    specs = [job_spec(), job_spec(99), job_spec(env={"A": "own"}), job_spec(env={"=": ""}), job_spec()]
    reply = cluster.command("job.submit_many", specs=specs, env={"A": "shared"})
    assert (reply["jobs"], reply["refusal"]["code"]) == ([1, None, 2, None, 3], "too_wide")
    assert environments(node) == [{"A": "shared"}, {"A": "own"}, {"A": "shared"}]


def test_a_long_refusal_does_not_cost_the_ids_of_the_others(cluster):
    cluster.add_node("n1", 8)
    reply = cluster.command("job.submit_many", specs=[job_spec(), job_spec(constraint=["x" * 20_000])])
    assert (reply["jobs"], reply["refusal"]["code"]) == ([1, None], "too_wide")


def test_a_bad_shared_environment_refuses_the_whole_batch(cluster):
    assert cluster.command("job.submit_many", specs=[job_spec()], env={"A": "\0"})["code"] == "invalid"
    assert not cluster.core.state.jobs


def test_a_batch_that_is_repeated_after_a_restart_gets_the_same_jobs(cluster):
    first = cluster.command("job.submit_many", id="again", specs=[job_spec(), job_spec()])
    cluster.restart()
    assert cluster.command("job.submit_many", id="again", specs=[job_spec(), job_spec()]) == first
    assert list(cluster.core.state.jobs) == first["jobs"] == [1, 2]


def test_a_batch_has_a_limit(cluster):
    with pytest.raises(InvalidEvent, match="specs"):
        cluster.command("job.submit_many", specs=[job_spec()] * (limits.MAX_JOBS_A_COMMAND + 1))


def test_a_node_that_keeps_the_environment_gets_it_at_each_change_and_in_each_session(cluster):
    node = cluster.add_node("n1", 8, keeps_env=True)
    for value in "aabb":
        cluster.submit(env={"A": value})
    node.restart_agent()
    cluster.run()
    cluster.submit(env={"A": "b"})
    assert environments(node) == [{"A": "a"}, None, {"A": "b"}, None, {"A": "b"}]


def test_a_node_that_does_not_keep_it_gets_it_each_time(cluster):
    node = cluster.add_node("n1", 8)
    cluster.command("job.submit_many", specs=[job_spec()] * 3, env={"A": "a"})
    assert environments(node) == [{"A": "a"}] * 3
