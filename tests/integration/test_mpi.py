"""Unmodified MPI programs of each library, on both buses."""

import contextlib
import os
import sys
import tempfile

import pytest

from controlplane_agents.keeper.pmix_process import libraries_near
from support import mpi
from support.broker import wait_until

TRANSPORTS = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader,tcp"}  # Saves its wheel a second of probing.


def lines(cluster, command, env=TRANSPORTS, **options):
    done = cluster.client.run(command, env=env, time=20, **options)
    assert done.exit_code == 0, (done.job.message, done.stderr)
    return sorted(done.stdout.decode().splitlines())


@contextlib.contextmanager
def leaving_nothing():
    def entries():
        return {f"{folder}/{name}" for folder in ("/dev/shm", tempfile.gettempdir()) for name in os.listdir(folder)}

    before = entries()
    yield
    new = [path for path in entries() - before if any(word in path for word in ("mpi", "pmix", "cplane", "shm/"))]
    wait_until(lambda: not any(map(os.path.lexists, new)), f"{new} to go, if they are another test's", 60)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("library", mpi.LIBRARIES)
def test_each_library_gets_the_right_size_and_sum_with_no_flag(cluster, build, library, nodes):
    program = build(library, "allreduce")
    with leaving_nothing():
        ranks = sorted(line.split() for line in cluster.ok("run", "-n", 4, "-N", nodes, program).splitlines())
    assert [(words[1], words[3], words[-1]) for words in ranks] == [(str(rank), "4", "6") for rank in range(4)]
    assert len({words[5] for words in ranks}) == nodes


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("family", ["mpich", "openmpi"])
def test_mpi4py_does_too(cluster, family, nodes):
    script = "from mpi4py.MPI import COMM_WORLD as world; print(world.size, world.allreduce(world.rank))"
    assert lines(cluster, [mpi.wheel_tool(family, "python"), "-c", script], ntasks=4, nodes=nodes) == ["4 6"] * 4


@pytest.mark.parametrize("library", mpi.LIBRARIES)
def test_ranks_know_their_app_number_and_who_shares_their_node(cluster, build, library):
    command = [build(library, "dynamic"), "layout"]
    options = {"ntasks": 1, "also": [(3, command)], "nodes": 2}
    for distribution, lowest in (("block", "0022"), ("cyclic", "0101")):
        expected = [f"{rank} app {min(rank, 1)} with {lowest[rank]}" for rank in range(4)]
        assert lines(cluster, command, distribution=distribution, **options) == expected


@pytest.mark.parametrize("nodes", [1, 2])
def test_mpich_spawns_a_new_step_of_the_job(cluster, build, nodes):
    assert lines(cluster, [build("mpich-wheel", "dynamic"), "spawn"], ntasks=2, nodes=nodes) == [
        "child 0/3 app 0 [two words] of 5 together",
        "child 1/3 app 0 [two words] of 5 together",
        "child 2/3 app 1 [a=b] of 5 together",
        "parent 0 of 5 together",
        "parent 1 of 5 together",
    ]
    tasks = cluster.client.show(cluster.client.jobs(all=True)[-1].id).tasks
    assert [(task.step, task.exit_code) for task in tasks] == [(0, 0)] * 2 + [(1, 0)] * 3


@pytest.mark.parametrize("library", mpi.LIBRARIES)
def test_a_name_published_on_one_node_is_found_on_another(cluster, build, library):
    found = lines(cluster, [build(library, "dynamic"), "names"], nodes=2)
    assert found == ["afterwards error", "lookup tag#0$port=1", "other error", "publish ok", "unpublish ok"]


@pytest.mark.parametrize("library", ["openmpi", "openmpi-wheel"])
def test_two_halves_of_an_open_mpi_job_can_connect(cluster, build, library):
    assert lines(cluster, [build(library, "dynamic"), "connect"], ntasks=4, nodes=2) == ["connected to 2"] * 4


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(("library", "feature"), [("openmpi-wheel", "spawn"), ("openmpi-wheel", "session")])
def test_what_open_mpi_cannot_do_here_is_an_mpi_error(cluster, build, library, feature, nodes):
    assert lines(cluster, [build(library, "dynamic"), feature], ntasks=2, nodes=nodes) == ["error"] * 2


@pytest.mark.parametrize("library", ["openmpi", "openmpi-wheel"])
def test_by_default_that_error_ends_the_job(cluster, build, library):
    env = {**TRANSPORTS, "OPAL_PREFIX": str(mpi.WHEELS / "openmpi")} if "wheel" in library else {}  # For its texts.
    done = cluster.client.run([build(library, "misbehave"), "spawn"], nodes=2, env=env, time=20)
    assert done.job.reason == "aborted"
    assert b"An error occurred in MPI_Comm_spawn" in done.stderr


def test_a_pmix_client_can_wait_for_a_name_and_fetch_from_another_node(cluster, build):
    found = lines(cluster, [build("openmpi", "pmix_client")], nodes=2)
    found[-1] = found[-1].replace("PMIX_ERR_", "")  # From libpmix 5 on.
    assert found == ["channel: tcp://here:1", "rank 0 got 101", "rank 1 got 100", "unknown: TIMEOUT"]


def test_open_mpi_works_by_direct_modex_alone(cluster, build):
    env = {"OMPI_MCA_pmix_base_collect_data": "0", "OMPI_MCA_pmix_base_async_modex": "1"}
    assert (
        len(
            [
                line
                for line in lines(cluster, [build("openmpi", "allreduce")], env, ntasks=4, nodes=2)
                if "sum 6" in line
            ]
        )
        == 4
    )


def test_the_libpmix_of_open_mpis_wheel_serves_too(cluster, build):
    env = {**TRANSPORTS, "CPLANE_PMIX_LIBRARY": str(mpi.WHEELS / "openmpi/lib/openmpi/libpmix.so.2")}
    for library in ("openmpi-wheel", "openmpi"):
        assert [line[-5:] for line in lines(cluster, [build(library, "allreduce")], env, ntasks=4, nodes=2)] == [
            "sum 6"
        ] * 4


def test_a_wheels_libpmix_is_found_from_its_bin_folder():
    folder = os.path.dirname(mpi.wheel_tool("openmpi", "python"))
    (found,) = libraries_near(["/nowhere", "relative", folder, f"{folder}/"])
    assert found.endswith("/lib/openmpi/libpmix.so.2")


@pytest.mark.parametrize("library", mpi.LIBRARIES)
def test_with_no_libpmix_open_mpi_fails_with_the_remedy_and_mpich_runs(cluster, build, library):
    wrapped = ["sh", "-c", build(library, "allreduce")]
    done = cluster.client.run(wrapped, ntasks=2, env={"CPLANE_PMIX_LIBRARY": "/no/such/libpmix.so"}, time=20)
    if "mpich" in library:
        assert (done.exit_code, done.stdout.count(b"of 2")) == (0, 2)
    else:
        assert (done.exit_code, done.job.reason, done.stdout) == (125, "no_pmix", b"")
        assert "install libpmix2" in done.job.message


@pytest.mark.parametrize("library", mpi.LIBRARIES)
@pytest.mark.parametrize("how", ["abort", "crash"])
def test_a_job_that_dies_leaves_nothing_in_shared_memory_or_the_temporary_folder(cluster, build, library, how):
    program = build(library, "misbehave")
    with leaving_nothing():
        job = cluster.client.run([program, how], ntasks=4, nodes=2, env=TRANSPORTS).job
    assert (job.exit_code, job.message[:14]) == (7 if how == "abort" else 137, "rank 0 on node")


def test_a_crash_of_libpmix_fails_only_the_jobs_that_need_it(cluster, build, tmp_path):
    wait = f"echo waiting; until [ -e {tmp_path}/go ]; do sleep .02; done"
    using = cluster.submit("-n", 2, "-w", "node1", build("openmpi", "misbehave"), "linger")
    late, plain = (
        cluster.submit("-N", 2, "sh", "-c", f"{wait}; {then}")
        for then in (f"exec {build('openmpi', 'allreduce')}", "true")
    )
    for job, text in ((using, "initialized\n" * 2), (late, "waiting\n" * 2), (plain, "waiting\n" * 2)):
        cluster.wait_for_output(job, text)
    for server in cluster.pmix_servers("node1"):
        server.kill()
    assert cluster.client.wait(using).reason == "pmix_crashed"
    (tmp_path / "go").touch()
    assert [job.reason for job in cluster.client.wait_many([late, plain])] == ["pmix_crashed", "completed"]
    assert "of 1" not in cluster.logs(late)
    assert cluster.ok("run", "-n", 2, "-w", "node1", build("openmpi", "allreduce")).count("of 2") == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("b'nonsense\\n'", "a PMI line with no cmd="),
        ("b'cmd=levitate\\n'", "the unknown PMI command 'levitate'"),
        ("b'cmd=put key=a\\n'", "the PMI command put without value="),
        ("b'cmd=put value=' + b'x' * 100_000", "a PMI line of more than 65,536 bytes"),
        ("b'mcmd=spawn\\nendcmd\\n'", "a spawn request without spawnssofar="),
    ],
)
def test_a_bad_pmi_line_fails_that_job_alone(cluster, tmp_path, line, words):
    neighbour = cluster.submit("-w", "node1", "sh", "-c", f"echo > {tmp_path}/up; exec sleep 999")
    wait_until((tmp_path / "up").exists, "the neighbour to start")
    script = f"import os, time; os.write(int(os.environ['PMI_FD']), {line}); time.sleep(999)"
    job = cluster.client.run([sys.executable, "-c", script], nodelist="node1").job
    assert (job.reason, job.message) == ("bootstrap_error", f"rank 0 on node1 sent {words}")
    assert cluster.job(neighbour).state == "running"
    cluster.client.cancel(neighbour)


def test_a_steps_init_finalize_and_abort_are_public_events(cluster, mpi_program):
    good = cluster.client.run([mpi_program("allreduce")], nodes=2).job
    bad = cluster.client.run([mpi_program("misbehave"), "abort"], nodes=2).job
    stories = [[event for event in cluster.client.events(job.id) if "step" in event.type] for job in (good, bad)]
    assert [[event.type for event in story] for story in stories] == [
        ["step.init", "step.finalize"],
        ["step.init", "step.abort"],
    ]
    assert stories[1][1].details == {"job": bad.id, "step": 0, "rank": 0, "node": bad.nodes[0], "exit_code": 7}
