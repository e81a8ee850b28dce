"""The Client, on both buses."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import controlplane


def test_run_returns_the_job_and_its_output(cluster):
    done = cluster.client.run(["sh", "-c", "tr a-z A-Z; echo oops >&2; exit 3"], input=b"quiet" * 500_000, name="shout")
    assert (done.exit_code, done.stdout, done.stderr) == (3, b"QUIET" * 500_000, b"oops\n")
    assert (done.job.name, done.job.state, done.job.reason) == ("shout", "failed", "exit_code")


def test_empty_input_is_an_end_of_file(cluster):
    assert cluster.client.run(["wc", "-c"], input=b"").stdout == b"0\n"


def test_submitted_jobs_can_be_waited_for_shown_and_read(cluster):
    client = cluster.client
    job = client.submit(["printenv", "CPLANE_ARRAY_INDEX", "A"], array=range(0, 6, 2), env={"A": "b"}, time="1m")
    assert client.wait(job).elements == {"completed": 3}
    assert [(each.element, each.stream, each.data) for each in client.logs(job)] == [
        (index, "stdout", f"{index}\nb\n".encode()) for index in (0, 2, 4)
    ]
    detail = client.show(f"{job}_4")
    assert (detail.job.label, detail.spec["time_limit"], detail.tasks[0].exit_code) == (f"{job}_4", 60, 0)
    assert "env" not in detail.spec
    assert [event.type for event in client.events(job)][-1] == "job.ended"


def test_many_jobs_get_their_own_ids_in_order(cluster):
    ids = cluster.client.submit_many([["echo", str(number)] for number in range(1200)])
    assert ids == sorted(set(ids))
    assert {job.state for job in cluster.client.wait_many(ids)} == {"completed"}
    assert len(cluster.client.wait_many(ids, timeout=1)) == 1200
    assert cluster.logs(ids[777]) == "777\n"
    assert set(ids) <= {job.id for job in cluster.client.jobs(all=True)}


def test_a_refusal_among_many_names_the_jobs_that_were_accepted(cluster):
    with pytest.raises(controlplane.Refused, match="NUL") as raised:
        cluster.client.submit_many([["true"], ["echo", "\0"], ["true"]])
    assert len(cluster.client.wait_many(raised.value.submitted)) == 2


def test_many_large_jobs_are_cut_into_commands_that_fit(cluster):
    env = {f"V{number}": "v" * 50_000 for number in range(10)}
    commands = [["sh", "-c", 'echo "$0 ${#V9} ${#1}"', str(number), "w" * 100_000] for number in range(60)]
    ids = cluster.client.submit_many(commands, env=env)
    assert {job.state for job in cluster.client.wait_many(ids)} == {"completed"}
    assert [cluster.logs(job) for job in ids[::20]] == [f"{number} 50000 100000\n" for number in (0, 20, 40)]
    with pytest.raises(controlplane.UsageError, match="the limit is"):
        cluster.client.submit_many([["true"], ["true", "w" * 3_000_000]], env=env)
    assert cluster.client.submit_many([]) == []


def test_jobs_that_follow_each_other_keep_their_own_environments(cluster):
    values = "aababbca"
    ids = [cluster.client.submit(["printenv", "WHOSE"], env={"WHOSE": value}) for value in values]
    cluster.client.wait_many(ids)
    assert [cluster.logs(job) for job in ids] == [f"{value}\n" for value in values]


def test_output_of_several_segments_is_read_whole_and_in_order(cluster):
    expected = "".join(f"{number}\n" for number in range(1, 5_000_001)).encode()
    job = cluster.client.submit(["seq", "5000000"])
    assert b"".join(each.data for each in cluster.client.logs(job, follow=True)) == expected
    assert b"".join(each.data for each in cluster.client.logs(job)) == expected


def test_wait_can_time_out_and_the_job_goes_on(cluster):
    job = cluster.client.submit(["sleep", "999"])
    with pytest.raises(TimeoutError):
        cluster.client.wait(job, timeout=0)
    cluster.client.cancel(job, "KILL")
    assert cluster.client.wait(job).exit_code == 137


def test_threads_can_share_a_client(cluster):
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda number: cluster.client.run(["echo", str(number)]).stdout, range(20))
    assert list(map(int, outputs)) == list(range(20))


@pytest.mark.parametrize(
    ("command", "options", "error", "words"),
    [
        ("echo hello", {}, controlplane.UsageError, "list of words"),
        (["echo", 1], {}, controlplane.UsageError, "must be text"),
        (["echo", "x" * 4_000_000], {}, controlplane.UsageError, "the limit is 3,145,728"),
        (["true"], {"time": float("nan")}, controlplane.UsageError, "cannot be sent"),
        (["true"], {"ntasks": 0}, controlplane.Refused, "must be between 1 and"),
        (["true"], {"env": {"A": 1}}, controlplane.UsageError, "env"),
        (["true"], {"tasks": 2}, TypeError, "unexpected job option 'tasks'"),
    ],
    ids=["string", "number", "huge", "nan", "no tasks", "env", "misspelt"],
)
def test_a_bad_request_raises_an_error_that_names_the_cause(cluster, command, options, error, words):
    with pytest.raises(error, match=words):
        cluster.client.submit(command, **options)
