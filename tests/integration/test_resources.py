"""Memory, GPUs, pinning, accounts, the lifeline and retention, on real processes."""

import json
import os
import sys

import pytest

from support.broker import wait_until
from support.cluster import Cluster, is_running, read_when_written

CPUS = sorted(os.sched_getaffinity(0))
SHOW_GPUS = ("sh", "-c", 'echo "$CPLANE_RANK:${CUDA_VISIBLE_DEVICES-unset}"')


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """One embedded node, with the default shares of 256 MiB."""
    with Cluster(tmp_path_factory.mktemp("home")) as running:
        flags = ("--cpus", 4, "--memory", "8G", "--gpus", 3)
        running.ok("local", "start", *flags, env={"CUDA_VISIBLE_DEVICES": "4,6,GPU-ab"})
        yield running


def python(code):
    return ("--", sys.executable, "-c", f"import os, sys, time\nrank = int(os.environ['CPLANE_RANK'])\n{code}")


def ended(cluster, *words):
    job = cluster.submit(*words)
    cluster.client.wait_many([job], timeout=30)
    return cluster.json("show", job)


def test_a_task_over_its_limit_is_killed_and_its_neighbour_is_not(cluster, tmp_path):
    waits = f"print('up', flush=True)\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.02)"
    neighbour = cluster.submit("--mem", "1G", *python(f"data = b'x' * (100 << 20)\n{waits}"))
    cluster.wait_for_output(neighbour, "up")
    hog = ended(cluster, "--mem", "1G", *python("data = b'x' * (1536 << 20)\nos._exit(0)"))
    assert [hog[name] for name in ("state", "reason", "exit_code")] == ["failed", "memory_limit", 137]
    assert hog["peak_mib"] > hog["memory_limit_mib"] == 1075
    assert all(words in hog["message"] for words in ("rank 0 on", "used 1", "limit is 1075 MiB"))
    (tmp_path / "go").touch()
    cluster.ok("wait", neighbour)


def test_pages_that_forked_children_share_and_mapped_files_do_not_count(cluster, tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(300 << 20)
    code = f"""
import mmap
file = open('{tmp_path}/big', 'rb')
mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
sum(mapped[::4096])
data = b'x' * (150 << 20)
for _ in range(4):
    if not os.fork():
        time.sleep(0.5)
        os._exit(0)
for _ in range(4):
    os.wait()
"""
    assert ended(cluster, "--mem-per-task", "256M", *python(code))["state"] == "completed"


def test_a_whole_tree_counts_even_a_detached_one_and_keep_going_spares_the_other_rank(cluster, tmp_path):
    code = f"""
if rank == 0:
    while not os.path.islink('{tmp_path}/pid'): time.sleep(0.02)
    while os.path.exists('/proc/' + os.readlink('{tmp_path}/pid')): time.sleep(0.02)
    sys.exit(print('spared'))
if not os.fork():
    os.setsid()
    if os.fork(): os._exit(0)
    os.symlink(str(os.getpid()), '{tmp_path}/pid')
data = b'x' * (150 << 20)
time.sleep(600)
"""
    job = ended(cluster, "-n", 2, "--keep-going", "--mem-per-task", "256M", *python(code))
    assert (job["reason"], job["message"][:6], cluster.logs(job["id"])) == ("memory_limit", "rank 1", "spared\n")


def test_a_limit_for_the_node_is_on_the_sum_of_its_tasks(cluster):
    job = ended(cluster, "-n", 2, "--mem", "256M", *python("data = b'x' * (150 << 20)\ntime.sleep(600)"))
    assert job["reason"] == "memory_limit"


def test_ranks_see_their_jobs_gpus_or_their_own_or_none(cluster):
    seen = lambda *flags: sorted(cluster.ok("run", *flags, *SHOW_GPUS, env={"CUDA_VISIBLE_DEVICES": "0"}).split())  # noqa: E731
    assert seen("-n", 2, "-G", 3) == ["0:4,6,GPU-ab", "1:4,6,GPU-ab"]
    assert seen("-n", 3, "--gpus-per-task", 1) == ["0:4", "1:6", "2:GPU-ab"]
    assert seen() == ["0:"]


def test_accounts_have_the_cpu_time_and_peak_of_the_task_and_not_the_keepers(cluster):
    job = ended(cluster, *python("data = b'x' * (100 << 20)\nwhile time.process_time() < 0.3: pass"))
    assert job["cpu_seconds"] >= 0.3
    assert 100 < job["peak_mib"] < 140
    assert not ended(cluster, "true")["peak_mib"]


def test_a_stopped_job_has_its_last_words_and_the_time_of_children_never_waited_for(cluster):
    busy = "while time.process_time() < 0.3: pass\n  print('tired', file=sys.stderr, flush=True)"
    job = cluster.submit(*python(f"if not os.fork():\n  {busy}\ntime.sleep(600)"))
    cluster.wait_for_output(job, "tired")
    cluster.cancel_all()
    shown = cluster.json("show", job)
    assert (shown["stderr_tail"], shown["cpu_seconds"] >= 0.3) == ("tired", True)


@pytest.mark.parametrize("target", [None, "errors.%t", "/dev/stdout"])
def test_the_tail_is_that_of_the_rank_that_failed(cluster, tmp_path, target):
    script = "if [ $CPLANE_RANK = 1 ]; then seq 30 >&2; exit 3; fi; trap 'echo other >&2; exit' TERM; sleep 600 & wait"
    job = ended(cluster, "-n", 2, "-D", tmp_path, *(("-e", target) if target else ()), "sh", "-c", script)
    assert job["stderr_tail"].split() == [str(line) for line in range(21, 31)]


def test_a_line_reaches_its_element_and_no_job_submitted_from_there(cluster, tmp_path):
    (tmp_path / "lines").write_text("a b\n$c\n")
    show = ("sh", "-c", 'echo "${CPLANE_LINE-unset}"')
    assert cluster.logs(ended(cluster, "--each-line", tmp_path / "lines", *show)["id"]) == "a b\n$c\n"
    assert cluster.ok("run", *show, env={"CPLANE_LINE": "stale"}) == "unset\n"


def test_a_time_limit_ends_a_task_that_ignores_sigterm(cluster):
    assert cluster.cplane("run", "-t", "1s", "sh", "-c", "trap '' TERM; sleep 600").returncode == 124


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_tasks_are_pinned_only_to_cpus_that_are_real(fresh, cluster):
    def seen(where, *flags):
        lines = where.ok("run", *flags, *python("print(sorted(os.sched_getaffinity(0)))")).splitlines()
        return sorted(map(json.loads, lines))

    fresh.ok("local", "start", "--cpus", 2)
    assert seen(fresh, "-n", 2) == [CPUS[:1], CPUS[1:2]]
    assert seen(fresh, "-c", 2) == seen(fresh, "--exclusive") == [CPUS[:2]]
    fresh.ok("local", "start", "--cpus", len(CPUS) + 1)
    assert seen(fresh) == [CPUS]


@pytest.mark.parametrize("flags", [("--label", "a b"), ("--label", "a="), ("--memory", "0"), ("--keep-output", "x")])
def test_bad_declarations_are_usage_errors(tmp_path, flags):
    done = Cluster(tmp_path).cplane("agent", *flags)
    assert (done.returncode, flags[0] in done.stderr) == (2, True)


def test_labels_choose_the_node_and_old_output_goes_though_no_keeper_runs(head):
    head.start_agent("plain")
    head.start_agent("fast", *head.as_self, "--label", "disk=ssd")
    head.wait_for_nodes("plain", "fast")
    assert head.ok("run", "-C", "disk=ssd", "printenv", "CPLANE_NODE") == "fast\n"
    spools = lambda: list(head.home.glob("nodes/fast/keepers/*/spool"))  # noqa: E731
    head.stop("fast")
    assert spools()
    head.start_agent("fast", *head.as_self, "--keep-output", "1s")
    wait_until(lambda: not spools(), "the output to be removed")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_keeper_that_has_given_up_root_enforces_limits(head):
    head.start_agent("node1", "--run-as", "nobody")
    head.wait_for_nodes("node1")
    job = ended(
        head, "-D", "/", "--mem", "256M", "sh", "-c", "echo filling >&2; head -c 400M /dev/zero | sort; sleep 600"
    )
    assert (job["reason"], job["stderr_tail"]) == ("memory_limit", "filling")


def test_the_lifeline_ends_only_what_may_be_retried_though_the_agent_is_dead(broker_url, tmp_path):
    with Cluster(tmp_path / "home", broker_url) as cluster:
        cluster.start_manager("--lost-after", "10s")
        cluster.start_agent("node1")
        cluster.wait_for_nodes("node1")
        script = 'trap "" TERM; echo $$ > $0$CPLANE_ATTEMPT; exec sleep 600'
        job = cluster.submit("-D", tmp_path, "--retries", 1, "sh", "-c", script, "retried")
        cluster.submit("-D", tmp_path, "sh", "-c", script, "once")
        retried, once = (int(read_when_written(tmp_path / name)) for name in ("retried1", "once1"))
        assert cluster.cplane("run", "-t", "8s", "sleep", 600).returncode == 124  # Longer than the lifeline.
        assert is_running(retried)
        cluster.kill("node1")
        wait_until(lambda: not is_running(retried), "the lifeline to end the task", 30)
        assert is_running(once)
        cluster.start_agent("node1")
        read_when_written(tmp_path / "retried2")
        assert cluster.job(job).attempt == 2
