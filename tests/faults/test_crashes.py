"""Daemons and the broker are killed, stopped and restarted under real jobs."""

import signal
import sys

import pytest

from support.broker import PrivateBroker, wait_until
from support.cluster import NODES, is_running, read_when_written, running_cluster


def gated(folder, before, after):
    return ("sh", "-c", f"{before}; until [ -e {folder}/go ]; do sleep .02; done; {after}")


def test_every_acknowledged_submit_runs_once_after_the_manager_is_killed(rabbit_cluster, tmp_path):
    cluster = rabbit_cluster
    command = gated(tmp_path, f"echo $CPLANE_JOB_ID >> {tmp_path}/ran", "true")
    ids = [cluster.client.submit(command) for _ in range(20)]
    cluster.kill("manager")
    (tmp_path / "go").touch()
    cluster.start_manager()
    assert {job.state for job in cluster.client.wait_many(ids)} == {"completed"}
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == ids == list(range(1, 21))
    assert cluster.submit("true") == 21


@pytest.mark.parametrize("victim", ["manager", "node1"])
def test_each_element_of_a_fast_array_runs_once_through_repeated_kills(rabbit_cluster, tmp_path, victim):
    cluster, ran = rabbit_cluster, tmp_path / "ran"
    ran.touch()
    job = cluster.client.submit(["printenv", "CPLANE_ARRAY_INDEX"], array=range(3000), output=ran)
    for size in (1000, 4000, 7000):
        wait_until(lambda size=size: ran.stat().st_size > size, "the array to get on", 30)
        cluster.kill(victim)
        cluster.start_manager() if victim == "manager" else cluster.start_agent(victim)
    assert cluster.client.wait(job).elements == {"completed": 3000}
    assert sorted(map(int, ran.read_text().split())) == list(range(3000))


@pytest.mark.parametrize("ends", ["while the agent is away", "after the agent is back"])
@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_task_outlives_its_agent_with_its_whole_output_and_exit_code(rabbit_cluster, tmp_path, how, ends):
    cluster = rabbit_cluster
    runner = cluster.popen("run", "-w", "node1", *gated(tmp_path, "echo $$", "seq 20000; exit 7"))
    pid, keeper = int(runner.stdout.readline()), cluster.keeper("node1")
    getattr(cluster, how)("node1")
    if ends == "while the agent is away":
        (tmp_path / "go").touch()
        wait_until(lambda: not is_running(keeper.pid), "the keeper to leave")
    cluster.start_agent("node1")
    wait_until(lambda: cluster.log("node1").count('"joined"') >= 2, "the agent to join again")
    (tmp_path / "go").touch()
    numbers = "".join(f"{number}\n" for number in range(1, 20001))
    assert (runner.stdout.read(), runner.wait()) == (numbers, 7)
    assert cluster.ok("logs", 1) == f"{pid}\n{numbers}"


def test_tasks_are_lost_and_never_rerun_when_agent_and_keeper_both_die(rabbit_cluster, tmp_path):
    cluster = rabbit_cluster
    job = cluster.submit("-N", 2, "sh", "-c", f"echo $$ >> {tmp_path}/$CPLANE_NODE; exec sleep 999")
    pids = [int(read_when_written(tmp_path / node)) for node in NODES]
    keeper = cluster.keeper("node1")
    cluster.kill("node1")
    keeper.kill()
    cluster.start_agent("node1")
    ended = cluster.client.wait(job)
    assert (ended.state, ended.exit_code) == ("lost", 125)
    assert "node1 restarted" in ended.message
    assert not any(map(is_running, pids))
    assert (tmp_path / "node1").read_text() == f"{pids[0]}\n"


def test_an_agent_that_comes_back_ends_the_tasks_that_were_given_up(rabbit_cluster, tmp_path):
    cluster = rabbit_cluster
    job = cluster.submit("-w", "node1", "sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 999")
    pid = int(read_when_written(tmp_path / "pid"))
    cluster.stop("node1")
    wait_until(lambda: cluster.job(job).reason == "node_silent", "the job to name its node")
    assert "node.shutdown" in cluster.ok("events")
    cluster.ok("nodes", "remove", "node1")
    assert cluster.job(job).state == "lost"
    assert is_running(pid)
    cluster.start_agent("node1")
    wait_until(lambda: not is_running(pid), "the task to be ended")
    assert cluster.job(job).state == "lost"


def test_a_keeper_that_its_user_stopped_does_not_keep_the_node_out(rabbit_cluster, tmp_path):
    cluster = rabbit_cluster
    job = cluster.submit("-w", "node1", *gated(tmp_path, "echo up", "true"))
    cluster.wait_for_output(job, "up")
    cluster.keeper("node1").suspend()
    cluster.kill("node1")
    cluster.start_agent("node1")
    (tmp_path / "go").touch()
    assert cluster.client.wait(job).state == "completed"
    assert "a keeper does not answer" in cluster.log("node1")


def test_a_silent_node_is_noticed_and_gets_no_work_until_it_is_heard_again(rabbit_cluster):
    cluster = rabbit_cluster
    cluster.daemons["node1"].send_signal(signal.SIGSTOP)
    wait_until(lambda: cluster.client.nodes()[0].state == "unreachable", "node1 to be missed", 20)
    job = cluster.submit("-N", 2, "true")
    assert cluster.job(job).reason == "nodes_down"
    cluster.daemons["node1"].send_signal(signal.SIGCONT)
    assert cluster.client.wait(job).state == "completed"


def test_a_running_mpi_job_needs_no_manager(rabbit_cluster, mpi_program, tmp_path):
    cluster, out = rabbit_cluster, tmp_path / "out"
    job = cluster.submit("-n", 4, "-N", 2, "-o", out, *gated(tmp_path, "echo waiting", mpi_program("allreduce")))
    wait_until(lambda: out.exists() and out.read_text().count("waiting") == 4, "the ranks to start")
    cluster.kill("manager")
    (tmp_path / "go").touch()
    wait_until(lambda: out.read_text().count("sum 6") == 4, "the allreduce", 30)
    cluster.start_manager()
    assert cluster.client.wait(job).state == "completed"


def test_a_fence_completes_although_an_agent_was_away_for_its_messages(rabbit_cluster, mpi_program, tmp_path):
    cluster = rabbit_cluster
    job = cluster.submit(
        "-N", 2, *gated(tmp_path, "echo waiting", f"echo started >> {tmp_path}/started; {mpi_program('allreduce')}")
    )
    cluster.wait_for_output(job, "waiting\nwaiting\n")
    first = cluster.job(job).nodes[0]
    cluster.kill(first)
    (tmp_path / "go").touch()
    read_when_written(tmp_path / "started")
    cluster.start_agent(first)
    assert cluster.client.wait(job).state == "completed"
    assert cluster.logs(job).count("of 2") == 2


def test_a_python_rank_ends_when_it_has_lost_its_keeper_and_its_agent(rabbit_cluster):
    cluster, script = rabbit_cluster, "import controlplane, os, time; controlplane.bootstrap(); print(os.getpid())"
    job = cluster.submit("-w", "node1", sys.executable, "-uc", f"{script}; time.sleep(999)")
    cluster.wait_for_output(job, "\n")
    pid, keeper = int(cluster.logs(job)), cluster.keeper("node1")
    cluster.kill("node1")
    keeper.kill()
    wait_until(lambda: not is_running(pid), "the rank to end by itself")
    cluster.start_agent("node1")
    assert cluster.client.wait(job).state == "lost"


def test_fences_and_messages_get_round_a_relay_whose_agent_is_away(broker_url, tmp_path):
    script = f"""if 1:
        import controlplane, os, time
        me = controlplane.bootstrap()
        print("ready", flush=True)
        while not os.path.exists("{tmp_path}/go"):
            time.sleep(0.02)
        if me.rank == 0:
            me.send(3, "past the relay")
        if me.rank == 3:
            print(me.receive(0).value, file=open("{tmp_path}/got", "w"), flush=True)
        assert me.allgather(me.rank) == [0, 1, 2, 3]"""
    with running_cluster(tmp_path / "home", broker_url, ["n1", "n2", "n3", "n4"]) as cluster:
        job = cluster.submit("-N", 4, "--routing", "debruijn", sys.executable, "-c", script)
        cluster.wait_for_output(job, "ready\n" * 4)
        relay = cluster.job(job).nodes[1]
        cluster.kill(relay)
        (tmp_path / "go").touch()
        assert read_when_written(tmp_path / "got") == "past the relay"
        wait_until(lambda: relay in cluster.job(job).message, "the job to name the missing node", 20)
        cluster.start_agent(relay)
        assert cluster.client.wait(job).state == "completed"


def test_a_spawn_that_is_asked_for_while_there_is_no_manager_happens_once(rabbit_cluster, tmp_path):
    script = (
        f"import controlplane; open('{tmp_path}/asking', 'w'); controlplane.bootstrap().spawn(['echo', 'child'], 3)"
    )
    cluster = rabbit_cluster
    job = cluster.submit(*gated(tmp_path, "echo ready", f'{sys.executable} -c "{script}"'))
    cluster.wait_for_output(job, "ready")
    cluster.kill("manager")
    (tmp_path / "go").touch()
    wait_until((tmp_path / "asking").exists, "the rank to ask")
    cluster.start_manager()
    assert cluster.client.wait(job).state == "completed"
    assert cluster.logs(job) == "ready\n" + "child\n" * 3


def test_a_second_manager_stands_by_and_takes_over(rabbit_cluster, tmp_path):
    cluster = rabbit_cluster
    job = cluster.submit(*gated(tmp_path, "true", "echo done"))
    cluster.start("spare", "serve", env={"CPLANE_HOME": str(cluster.home / "spare")})
    wait_until(lambda: "standing by" in cluster.log("spare"), "the spare to stand by")
    cluster.kill("manager")
    cluster.daemons["manager"] = cluster.daemons.pop("spare")
    (tmp_path / "go").touch()
    assert cluster.client.wait(job).state == "completed"
    assert cluster.client.status().epoch == 2


def test_jobs_and_an_attached_run_go_on_through_a_restart_and_a_crash_of_the_broker(tmp_path):
    with PrivateBroker(tmp_path / "broker") as broker, running_cluster(tmp_path / "home", broker.url) as cluster:
        runner = cluster.popen("run", "-N", 2, *gated(tmp_path, "echo one", "echo two"))
        assert [runner.stdout.readline() for _ in NODES] == ["one\n"] * 2
        pending = cluster.submit("-n", 8, "true")
        broker.stop()  # First, because RabbitMQ 3.10 does not survive a crash in the seconds after its first stream.
        assert "cannot reach the broker" in runner.stderr.readline()
        broker.start()
        assert cluster.client.status().epoch == 2
        broker.kill()
        (tmp_path / "go").touch()
        broker.start()
        assert (runner.stdout.read(), runner.wait()) == ("two\n" * 2, 0)
        assert cluster.client.wait(pending).state == "completed"
