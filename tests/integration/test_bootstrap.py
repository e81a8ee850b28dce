"""Python ranks, and the environment that torchrun's programs expect, on both buses."""

import json
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.broker import wait_until

PRELUDE = "import json, os, sys, time, controlplane\nme = controlplane.bootstrap()\n"
ROUTINGS = pytest.mark.parametrize("routing", ["direct", "debruijn"])


def python(script):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]


def results(cluster, script, **options):
    """What each rank printed as JSON, in order."""
    done = cluster.client.run(python(script), time=60, **options)
    assert done.exit_code == 0, (done.job.message, done.stderr)
    return [json.loads(line) for line in sorted(done.stdout.splitlines())]


def test_a_rank_knows_itself_and_every_peer(cluster):
    script = """
        own = [me.rank, me.size, me.job_id, me.step_id, me.app_number, me.local_rank, me.node_rank, me.local_ranks]
        print(json.dumps([*own, me.node, me.key, me.parent, [[p.node, p.host, p.locality] for p in me.peers]]))
    """
    found = results(cluster, script, ntasks=1, also=[(2, python(script))], nodes=2, distribution="cyclic")
    job = cluster.client.jobs(all=True)[-1]
    (first, second), host = job.nodes, socket.gethostname()
    assert [each[:9] for each in found] == [
        [0, 3, job.id, 0, 0, 0, 0, [0, 2], first],
        [1, 3, job.id, 0, 1, 0, 0, [1], second],
        [2, 3, job.id, 0, 1, 1, 1, [0, 2], first],
    ]
    assert found[1][10:] == [None, [[first, host, "machine"], [second, host, "node"], [first, host, "machine"]]]
    assert len({each[9] for each in found} | {results(cluster, "print(json.dumps(me.key))")[0]}) == 2


@ROUTINGS
def test_values_cross_a_fence_unchanged_and_not_before(cluster, routing):
    script = """
        VALUES = [b"\\x00\\xff" * 100_000, "snow \\u2603", "two\\nlines \\udcff", {"a": [1, None]}, b"", ""]
        for number, value in enumerate(VALUES):
            me.put(f"key {number}", value)
        me.put("own", me.rank * 10)
        early = me.get("own", me.rank, default="not yet")
        me.fence()
        assert all(me.get(f"key {n}", rank) == value for n, value in enumerate(VALUES) for rank in range(me.size))
        rounds = [me.allgather([me.rank, turn]) for turn in range(50)]
        assert rounds == [[[rank, turn] for rank in range(me.size)] for turn in range(50)]
        print(json.dumps([early, me.get("own"), me.get("own", 3)]))
    """
    assert results(cluster, script, ntasks=4, nodes=2, routing=routing) == [["not yet", 0, 30]] * 4


def test_a_lookup_waits_for_its_name_or_times_out(cluster):
    script = """
        if me.rank == 1:
            try:
                me.lookup("never", timeout=0.2)
            except TimeoutError:
                me.publish("address", "first")
            try:
                me.publish("address", "again")
            except controlplane.BootstrapError as error:
                assert "published already" in str(error)
            me.lookup("seen")
            me.publish("address", "second", replace=True)
            print(json.dumps([me.lookup("address"), me.unpublish("address"), me.unpublish("address")]))
        else:
            print(json.dumps([me.lookup("address")]))
            me.publish("seen", True)
    """
    assert results(cluster, script, nodes=2) == [["first"], ["second", True, False]]


@ROUTINGS
def test_messages_arrive_once_and_in_order_and_can_be_picked_by_source_and_tag(cluster, routing):
    script = """
        for peer in me.peers:
            for number in range(100):
                me.send(peer, number, tag=number % 2)
        for rank in range(me.size):
            assert [me.receive(rank, tag=1).value for _ in range(50)] == list(range(1, 100, 2))
        rest = [me.receive() for _ in range(50 * me.size)]
        assert all([m.value for m in rest if m.source == peer] == list(range(0, 100, 2)) for peer in me.peers)
        me.fence()
        if me.rank == 0:
            for number in range(5):
                me.send(3, bytes([number]) * 8_000_000)
        if me.rank == 3:
            assert [me.receive(0).value for _ in range(5)] == [bytes([n]) * 8_000_000 for n in range(5)]
        try:
            me.receive(timeout=0)
        except TimeoutError:
            print(me.rank)
    """
    assert results(cluster, script, ntasks=4, nodes=2, routing=routing) == [0, 1, 2, 3]


def test_waiting_for_a_rank_that_has_ended_is_an_error_after_its_last_message(cluster):
    script = """
        if me.rank == 1:
            me.send(0, "goodbye")
        else:
            print(me.receive(1).value, flush=True)
            me.receive(1)
    """
    done = cluster.client.run(python(script), nodes=2, time=60)
    assert (done.exit_code, done.stdout) == (1, b"goodbye\n")
    assert f"rank 1 of step 0 on {done.job.nodes[1]} ended without sending".encode() in done.stderr


def test_a_spawned_step_is_part_of_the_job_and_every_rank_can_map_it(cluster):
    child = python("""
        identity = [me.step_id, me.rank, me.size, me.node_rank]
        me.send(me.parent, [*identity, me.lookup("from the parent"), sum(me.allgather(1))])
        me.receive(me.step(0)[0])
        print(json.dumps(["child", me.rank]))
    """)
    script = f"""
        if me.rank == 1:
            me.publish("from the parent", "hello")
            children = me.spawn({child!r}, ntasks=3)
            print(json.dumps(["heard", [me.receive(peer).value for peer in children]]))
        else:
            for peer in me.step(1):
                me.send(peer, "go")
            print(json.dumps(["mapped", [peer.locality for peer in me.step(1)]]))
    """
    assert results(cluster, script, nodes=2) == [
        *(["child", rank] for rank in range(3)),
        ["heard", [[1, 0, 3, 1, "hello", 3], [1, 1, 3, 2, "hello", 3], [1, 2, 3, 1, "hello", 3]]],
        ["mapped", ["machine", "machine", "node"]],
    ]


def test_a_spawned_step_that_outlives_its_parent_keeps_the_names_and_the_time_limit(cluster):
    child = python("""
        try:
            me.receive(me.parent)
        except controlplane.BootstrapError:
            print(me.lookup("legacy"), flush=True)
        time.sleep(999)
    """)
    done = cluster.client.run(python(f"me.publish('legacy', 'kept'); me.spawn({child!r})"), time=3)
    assert (done.job.state, done.stdout) == ("timeout", b"kept\n")


def test_a_spawned_step_that_fails_ends_the_job_and_is_named(cluster):
    job = cluster.client.run(python("me.spawn(['no-such-program']); time.sleep(999)")).job
    assert job.exit_code == 127
    assert job.message.startswith("rank 0 of step 1 on node")


@pytest.mark.parametrize("leaver", [0, 3])
@pytest.mark.parametrize(
    ("action", "code", "words"),
    [
        ("sys.exit(0)", 1, "ended before a fence, where other ranks are waiting for it"),
        ("os._exit(0)", 1, "exited without calling MPI_Finalize or finalize"),
        ("os.abort()", 134, "was killed by SIGABRT"),
        ("me.abort(256, 'no more')", 1, "aborted the job with code 256: no more"),
    ],
)
def test_a_rank_that_misses_a_fence_fails_the_job_and_is_named_with_its_node(cluster, leaver, action, code, words):
    script = f"me.fence()\nif me.rank == {leaver}: {action}\nme.fence()"
    job = cluster.client.run(python(script), ntasks=4, nodes=2, time=60, chdir="/proc").job
    assert (job.exit_code, job.message) == (code, f"rank {leaver} on {job.nodes[leaver // 2]} {words}")


def test_a_long_wait_in_a_fence_says_which_node_is_awaited(cluster, tmp_path):
    script = f"while me.rank and not os.path.exists('{tmp_path}/go'): time.sleep(.02)\nme.fence()\ntime.sleep(999)"
    job = cluster.client.submit(python(script), nodes=2)
    wait_until(lambda: cluster.job(job).reason == "fence", "the wait to be explained", 30)
    assert cluster.job(job).message.endswith(f"for those on {cluster.job(job).nodes[1]}")
    (tmp_path / "go").touch()
    wait_until(lambda: cluster.job(job).reason == "running", "the explanation to go")
    cluster.client.cancel(job)


def test_a_wrong_call_raises_and_the_job_goes_on(cluster):
    script = """
        def error_of(call):
            try:
                call()
            except (controlplane.BootstrapError, IndexError, KeyError, TypeError) as error:
                return str(error)

        calls = {
            "past the limit of 1,024": lambda: me.put("k" * 2000, 1),
            "the limit is 8,388,608": lambda: me.send(0, bytes(9_000_000)),
            "no rank 5": lambda: me.send(5, 1),
            "the tag is not valid": lambda: me.send(0, 1, tag=-1),
            "not JSON serializable": lambda: me.publish("a", object()),
            "no rank put 'absent'": lambda: me.get("absent"),
            "1 to 4,096 tasks": lambda: me.spawn(["true"], ntasks=5000),
            "NUL": lambda: me.spawn(["a\\0"]),
            "has finalized": lambda: (me.finalize(), me.fence()),
        }
        errors = {words: error_of(call) or "" for words, call in calls.items()}
        print(json.dumps({words: error for words, error in errors.items() if words not in error}))
    """
    assert results(cluster, script) == [{}]


@pytest.mark.parametrize("in_job", [True, False])
@pytest.mark.parametrize("size", [10, 4_000_000])
def test_a_signal_handler_may_call_the_bootstrap_in_the_middle_of_any_call(cluster, size, in_job):
    script = f"""
        import signal
        calls = 0

        def save(*_):
            global calls
            calls += 1
            controlplane.bootstrap().publish("checkpoint", calls, replace=True)
            if calls == 100:
                print(me.lookup("checkpoint"))
                sys.exit(0)
            signal.setitimer(signal.ITIMER_REAL, 0.001)

        signal.signal(signal.SIGALRM, save)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while True:
            me.send(0, bytes({size}))
            assert me.receive().value == bytes({size})
    """
    if in_job:
        assert results(cluster, script) == [100]
    else:
        assert subprocess.run(python(script), env={}, capture_output=True, timeout=60).stdout == b"100\n"


@pytest.mark.parametrize("sent_meanwhile", [True, False])
def test_a_receive_that_a_handler_breaks_off_takes_no_message(cluster, sent_meanwhile):
    script = f"""
        import signal

        def give_up(*_):
            if {sent_meanwhile}:
                me.send(0, 1), me.send(0, 2)
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            me.receive()
        except KeyboardInterrupt:
            if not {sent_meanwhile}:
                me.send(0, 1), me.send(0, 2)
        print([me.receive(timeout=5).value for _ in range(2)])
    """
    assert results(cluster, script) == [[1, 2]]


def test_a_forked_child_takes_only_the_messages_that_it_receives(cluster):
    script = """
        if me.rank == 1:
            me.send(0, 1), me.send(0, 2), me.send(0, 7, tag=7)
            me.fence()
            me.send(0, 3)
        else:
            first = me.receive(1).value
            if not os.fork():
                os._exit(controlplane.bootstrap().receive(tag=7).value)
            childs = os.waitstatus_to_exitcode(os.wait()[1])
            me.fence()
            print([first, childs, me.receive(1).value, me.receive(1).value])
    """
    assert results(cluster, script, nodes=2) == [[1, 7, 2, 3]]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "os.fork"])
def test_a_worker_need_not_finalize(cluster, tmp_path, method):
    script = f"""
        import multiprocessing, os

        def rank(_):
            import controlplane
            return controlplane.bootstrap().rank

        if __name__ == "__main__" and "{method}" == "os.fork":
            print(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else os._exit(rank(0)))
        elif __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                print(*pool.map(rank, [0]))
    """
    (tmp_path / "pool.py").write_text(textwrap.dedent(script))
    assert sorted(cluster.ok("run", "-N", 2, sys.executable, tmp_path / "pool.py").split()) == ["0", "1"]


def test_a_rank_that_bootstraps_again_keeps_its_messages_and_its_place_in_allgathers(cluster):
    script = """
        me.send(1 - me.rank, "a"), me.send(1 - me.rank, "b")
        found = [me.allgather(1), me.receive().value]
        if me.rank == 0:
            me.finalize()
            me = controlplane.bootstrap()
        print(json.dumps([*found, me.allgather(2), me.receive(timeout=5).value]))
    """
    assert results(cluster, script, nodes=2) == [[[1, 1], "a", [2, 2], "b"]] * 2


def test_a_spawn_takes_paths(cluster):
    script = "from pathlib import Path\nme.spawn([Path('pwd')], chdir=Path('/proc'))"
    assert cluster.client.run(python(script), time=60).stdout == b"/proc\n"


def test_the_example_runs(cluster):
    lines = cluster.ok("run", "-N", 2, sys.executable, Path(__file__).parents[2] / "examples" / "ranks.py").splitlines()
    assert [line[:-1] for line in sorted(lines)] == [
        f"rank {rank} of 2: sum 1; rank {1 - rank} sends greetings from node" for rank in (0, 1)
    ]


def test_outside_a_job_it_is_rank_0_of_1():
    script = """
        me.put("a", 1); me.fence(); me.publish("b", 2); me.send(0, 3)
        try:
            me.lookup("c", timeout=0.01)
        except TimeoutError:
            print(me.rank, me.size, me.local_ranks, me.get("a"), me.lookup("b"), me.receive().value, me.allgather(4))
        me.abort(9, "enough")
    """
    done = subprocess.run(python(script), env={}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (9, "0 1 [0] 1 2 3 [4]\n")
    assert "enough" in done.stderr


def test_ranks_get_torchruns_variables_and_can_meet_at_the_master_port(cluster):
    script = """
        import socket
        master = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if me.rank == 0:
            server = socket.socket()
            server.bind(master)
            server.listen()
        me.fence()
        socket.create_connection(master).close()
        me.fence()
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK NODE_RANK OMP_NUM_THREADS".split()
        print(json.dumps(" ".join(os.environ[name] for name in names)))
    """
    expected = ["0 4 0 2 0 0 2", "1 4 1 2 0 0 2", "2 4 0 2 1 1 2", "3 4 1 2 1 1 2"]
    assert results(cluster, script, ntasks=4, nodes=2, cpus_per_task=2, env={"RANK": "stale"}) == expected


def test_omp_num_threads_follows_the_cpus_unless_the_user_set_it(cluster):
    flags = ((), ("-c", 3), ("-c", 3, "--env", "OMP_NUM_THREADS=7"), ("--exclusive",))
    found = [cluster.ok("run", *each, "sh", "-c", "echo ${OMP_NUM_THREADS-unset}").strip() for each in flags]
    assert found == ["1", "3", "7", "unset"]


def test_a_job_submitted_from_a_rank_does_not_take_its_identity(cluster):
    inherited = dict(line.split("=", 1) for line in cluster.ok("run", "-n", 2, "env").splitlines() if "PMI" in line[:3])
    assert "PMIX_NAMESPACE" in inherited
    assert "PMIX_NAMESPACE" not in cluster.ok("run", "env", env=inherited)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_killed_rank_is_blamed_though_its_peers_abort_is_heard_first(cluster, nodes):
    script = """if 1:
        import controlplane, os, signal
        me = controlplane.bootstrap()
        signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGKILL) if me.rank else os._exit(1))
        me.fence()
        signal.pause() if me.rank else me.abort(14)"""
    job = cluster.client.run([sys.executable, "-c", script], ntasks=2, nodes=nodes).job
    assert (job.reason, job.exit_code, job.message[:6]) == ("signal", 137, "rank 1")
