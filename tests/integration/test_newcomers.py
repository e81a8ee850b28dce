"""The slips that a newcomer makes, and the way from a sweep's failures to its results."""

import json
import re

import pytest

from controlplane import UsageError
from support.broker import wait_until
from support.cluster import running_cluster
from support.topologies import device, up, write


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("home")) as running:
        yield running


def test_a_sweep_names_its_failures_and_can_be_run_again_with_more_time(cluster, tmp_path):
    (tmp_path / "runs").write_text("true\nexit 3\n\ntrue\ntest -e flag || sleep 999\n")
    sweep = ("--wait", "-t", "3s", "--each-line", "runs", "sh", "-c", 'eval "$CPLANE_LINE"')
    done = cluster.cplane("submit", *sweep, cwd=tmp_path)
    job = int(done.stdout)
    assert re.search(rf"its elements: .*1 failed.*; see `cplane show {job}`", done.stderr)
    assert re.search(r"\n2 +failed +3 +exit 3 .*code 3\n4 +timeout +124 +test -e flag", cluster.ok("show", job))
    assert re.search(r"\nline +exit 3\n", cluster.ok("show", f"{job}_2"))
    listed = json.loads(cluster.ok("show", job, "--failed", "--json"))
    assert [(each["index"], each["reason"]) for each in listed] == [(2, "exit_code"), (4, "time_limit")]
    (tmp_path / "flag").touch()
    again = cluster.cplane("rerun", job, "--failed", "-t", "1m", "--wait")
    detail = cluster.client.show(int(again.stdout))
    assert (again.returncode, detail.spec["time_limit"]) == (3, 60)
    assert detail.job.elements == {"completed": 1, "failed": 1}


def test_show_cuts_a_long_list_of_failures_short(cluster):
    job = cluster.client.wait(cluster.client.submit(["false"], array=[*range(0, 50, 2)])).id
    assert cluster.ok("show", job).count("exited with code 1") == 1 + 20
    assert sorted(each.element for each in cluster.client.failures(job)) == [*range(0, 50, 2)]


def test_the_output_of_a_node_that_has_left_is_not_waited_for_and_comes_back_with_it(fresh):
    job = fresh.submit("--wait", "--array", "1-3", "echo", "kept")
    fresh.ok("local", "start", "--nodes", 2)
    done = fresh.cplane("logs", job)
    assert (done.returncode, done.stderr.count("\n"), done.stderr.count("no longer in the cluster")) == (1, 1, 1)
    fresh.ok("local", "start", "--nodes", 1)
    assert fresh.ok("logs", job) == "kept\n" * 3


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (("run", "-np", 2, "true"), "write -n for -np"),
        (("run", "-n", 2, "./mpiexec.mpich"), "needs no launcher"),
        (("run", "-N", 3, "true"), "`cplane local start --nodes 3`"),
        (("run", "./fit 1 1"), "outside the quotes"),
        (("submit", "-W", "-o", "nowhere/%j", "true"), "the folder nowhere does not exist here"),
        (("simulate", "a.json"), "did you mean workload simulate?"),
        (("local", "status"), "did you mean `cplane status`?"),
    ],
)
def test_a_slip_gets_its_remedy(cluster, tmp_path, words, hint):
    done = cluster.cplane(*words, cwd=tmp_path)
    assert done.returncode
    assert hint in done.stderr


def test_a_wrong_type_in_python_is_named_before_anything_is_sent(cluster):
    client = cluster.client
    for options, hint in [
        ({"array": 9}, r"range\(9\)"),
        ({"each_line": [(1, 2)]}, "text"),
        ({"env": {"A": 1}}, "A in"),
    ]:
        with pytest.raises(UsageError, match=hint):
            client.submit(["true"], **options)
    with pytest.raises(UsageError, match="bytes"):
        client.run(["cat"], input="text")
    with pytest.raises(TypeError, match="did you mean cpus_per_task"):
        client.submit(["true"], cpus=2)
    job = client.run(["false"]).job
    assert job in client.jobs(states="failed")


def test_a_topology_shows_in_the_lists_and_in_the_wait_that_it_causes(cluster, tmp_path):
    cpus = cluster.client.nodes()[0].cpus
    topology = up(cluster, tmp_path, device("a", "count = 2", f"cpus = {cpus}", divisor=2), name="thermo")
    assert re.search(r"thermo +IDLE ", cluster.ok("topo", "list"))
    assert "see `cplane topo state`" in cluster.ok("jobs")
    waiting = cluster.client.submit(["true"])
    assert "the topology thermo holds CPUs" in cluster.client.show(waiting).job.message
    assert "did you mean thermo?" in cluster.cplane("topo", "configure", "thermo.toml").stderr
    assert "did you mean divisor?" in cluster.cplane("topo", "set", "thermo", "divsor=3").stderr
    assert cluster.cplane("topo", "set", "thermo", "divisor=3").stderr == ""
    topology.down()
    assert cluster.client.wait(waiting).state == "completed"


@pytest.mark.parametrize(
    ("program", "verb", "hint"),
    [
        ("pass", "up", "before it called serve()"),
        ("class D(Device):\n def run(self): self.channels['out'].send('text')\nD().serve()", "start", "must be bytes"),
    ],
)
def test_a_first_device_is_told_what_it_lacks(cluster, tmp_path, program, verb, hint):
    script = tmp_path / "first.py"
    file = write(
        tmp_path, device("a", f'command = ["{script}"]', sends="pub bind x"), device("b", receives="sub connect x")
    )
    assert f"not found on this machine: {script}" in cluster.cplane("topo", "check", file).stderr
    script.write_text(f"from controlplane import Device\n{program}\n")
    said = cluster.cplane("topo", "up", file).stderr
    if verb == "start":
        cluster.ok("topo", "configure", file.stem)
        cluster.cplane("topo", "start", file.stem)
        said = wait_until(lambda: cluster.client.topologies[file.stem].state().devices[0].reason, "its failure")
    assert hint in said
    assert f"`cplane topo restart {file.stem}`" in cluster.cplane("topo", "start", file.stem).stderr
    assert "is down" in cluster.cplane("topo", "down", file.stem).stderr


def test_a_what_if_has_the_real_waits_beside_it(cluster, tmp_path):
    cluster.client.run(["true"])
    (tmp_path / "history.json").write_text(cluster.ok("workload", "export"))
    jobs = json.loads((tmp_path / "history.json").read_text())["jobs"]
    mean = sum(each["recorded_start"] - each["subtime"] for each in jobs) / len(jobs)
    assert f"the mean wait was {mean:.2f} s" in cluster.ok("workload", "simulate", tmp_path / "history.json")
