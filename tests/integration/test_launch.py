"""Faults that users have met in other launchers, each with the behaviour that they wanted."""

import hashlib
import os
import pty
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import mpi
from support.broker import wait_until
from support.cluster import CPLANE, is_running, read_when_written


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("library", mpi.LIBRARIES)
def test_a_rank_that_leaves_before_init_fails_the_job_and_is_named(cluster, build, library, nodes, leaver):
    script = f'[ "$CPLANE_RANK" = {leaver} ] || exec {build(library, "allreduce")}'
    job = cluster.client.run(["sh", "-c", script], ntasks=2, nodes=nodes, time=20).job
    assert job.exit_code == 1
    assert job.message.startswith(f"rank {leaver} on {job.nodes[leaver % nodes]} ended before MPI_Init")


def test_plain_ranks_may_finish_at_different_times(cluster, tmp_path):
    job = cluster.submit("-N", 2, "sh", "-c", f"[ $CPLANE_RANK = 0 ] || until [ -e {tmp_path}/go ]; do sleep .02; done")
    wait_until(lambda: [task.exit_code for task in cluster.client.show(job).tasks] == [0, None], "rank 0 to end")
    (tmp_path / "go").touch()
    assert cluster.client.wait(job).state == "completed"


def test_ranks_that_fail_and_finalize_at_exit_end_the_job_each_time(cluster, mpi_program):
    for _ in range(3):
        assert cluster.client.run([mpi_program("misbehave"), "return-1"], ntasks=4, nodes=2).exit_code == 1


def test_cancel_ends_the_children_before_the_job_is_reported_ended(cluster, tmp_path):
    script = f"sleep 999 & echo $! > {tmp_path}/child; setsid sleep 999 & echo $! > {tmp_path}/detached; wait"
    job = cluster.submit("sh", "-c", script)
    pids = [int(read_when_written(tmp_path / name)) for name in ("child", "detached")]
    cluster.ok("cancel", job)
    assert cluster.client.wait(job).state == "cancelled"
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [("abort", 7, "aborted the job with code 7"), ("crash", 137, "SIGKILL"), ("no-finalize", 1, "MPI_Finalize")],
)
def test_no_rank_survives_the_end_of_another_in_a_collective(cluster, mpi_program, how, code, words):
    program = mpi_program("misbehave")
    job = cluster.client.run([program, how], ntasks=4, nodes=2).job
    assert (job.state, job.exit_code) == ("failed", code)
    assert job.message.startswith("rank 0 on node")
    assert words in job.message
    assert not cluster.processes(program)


def test_no_task_survives_its_keeper(cluster, tmp_path):
    script = f"echo before; env -i sleep 999 & echo $! > {tmp_path}/child; echo $$ > {tmp_path}/task; wait"
    job = cluster.submit("-w", "node1", "env", "-i", "/bin/sh", "-c", script)
    pids = [int(read_when_written(tmp_path / name)) for name in ("child", "task")]
    record = Path(cluster.keeper("node1").cwd(), "sessions")
    wait_until(lambda: record.exists() and str(pids[1]) in record.read_text(), "the keeper to note the task")
    cluster.wait_for_output(job, "before")
    cluster.keeper("node1").kill()
    ended = cluster.client.wait(job)
    assert (ended.state, ended.exit_code, ended.reason) == ("lost", 125, "keeper_died")
    assert not any(map(is_running, pids))
    assert cluster.logs(job) == "before\n"
    assert cluster.ok("run", "-w", "node1", "echo", "after") == "after\n"


@pytest.mark.parametrize("keeps_descriptors", [True, False])
def test_a_job_ends_with_its_ranks_and_takes_a_detached_child_along(cluster, keeps_descriptors):
    script = f"""if 1:
        import os, time
        child = os.fork()
        if not child:
            os.setsid()
            os.closerange(0, {0 if keeps_descriptors else 3})
            os.execve("/bin/sleep", ["sleep", "999"], {{}})
        while os.getsid(child) != child:
            time.sleep(0.01)
        print(child)"""
    assert not is_running(int(cluster.ok("run", sys.executable, "-c", script)))


def test_one_jobs_end_leaves_another_jobs_daemon_alone(cluster, tmp_path):
    daemonize = f"(setsid env -i sleep 999 & echo $! > {tmp_path}/pid); sleep 999"
    job = cluster.submit("-w", "node1", "sh", "-c", daemonize)
    pid = int(read_when_written(tmp_path / "pid"))
    cluster.ok("run", "-w", "node1", "sh", "-c", "sleep 999 &")
    assert is_running(pid)
    cluster.client.cancel(job)
    cluster.client.wait(job)
    assert not is_running(pid)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_client_ends_the_job(cluster, number):
    client = cluster.popen("run", "-N", 2, "sh", "-c", "echo $$; exec sleep 999")
    pids = [int(client.stdout.readline()) for _ in range(2)]
    client.send_signal(number)
    assert client.wait(20) == 128 + (signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
    assert not any(map(is_running, pids))


def test_ctrl_c_arrives_as_sigint_and_the_clean_up_is_shown(cluster):
    script = "import time\ntry:\n print('ready', flush=True); time.sleep(999)\nfinally:\n print('cleaned up')"
    client = cluster.popen("run", sys.executable, "-c", script)
    assert client.stdout.readline() == "ready\n"
    client.send_signal(signal.SIGINT)
    out, err = client.communicate(timeout=20)
    assert (out, client.returncode) == ("cleaned up\n", 130)
    assert "KeyboardInterrupt" in err


def test_a_second_ctrl_c_kills_a_task_that_ignores_the_first(cluster):
    client = cluster.popen("run", "sh", "-c", "trap 'echo ignored' INT; echo $$; while :; do sleep .05; done")
    pid = int(client.stdout.readline())
    client.send_signal(signal.SIGINT)
    assert client.stdout.readline() == "ignored\n"
    client.send_signal(signal.SIGINT)
    assert client.wait(20) == 130
    assert not is_running(pid)


def test_large_input_reaches_a_slow_rank_0_whole_and_once(cluster, tmp_path):
    data = random.Random(1).randbytes(5_000_000)
    (tmp_path / "input").write_bytes(data)
    script = """if 1:
        import hashlib, os, time
        digest = hashlib.sha256()
        while chunk := os.read(0, 40000):
            digest.update(chunk)
            time.sleep(0.002)
        print(os.environ["CPLANE_RANK"], digest.hexdigest(), os.read(0, 1))"""
    with open(tmp_path / "input") as source:
        lines = sorted(cluster.ok("run", "-N", 2, sys.executable, "-c", script, stdin=source).splitlines())
    assert lines == [f"0 {hashlib.sha256(data).hexdigest()} b''", f"1 {hashlib.sha256().hexdigest()} b''"]


def test_endless_input_is_read_no_faster_than_the_task_takes_it(cluster):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as source:
        assert cluster.ok("run", "head", "-n", 2, stdin=source.stdout) == "y\ny\n"
        source.kill()


def test_a_run_in_the_background_is_not_stopped_for_reading_the_terminal(cluster, tmp_path):
    (tmp_path / "two").write_text(f"{CPLANE} run true\n{CPLANE} run true\necho $? > {tmp_path}/done\n")
    shell = ["setsid", "--ctty", "--wait", "bash", "--norc", "-m", "-c", f"sh {tmp_path}/two & wait $!"]
    terminal, line = pty.openpty()
    try:
        os.write(terminal, b"typed ahead\n")
        assert subprocess.run(shell, stdin=line, stdout=line, stderr=line, env=cluster.env, timeout=60).returncode == 0
        assert (tmp_path / "done").read_text() == "0\n"
        assert os.read(line, 100) == b"typed ahead\n"
    finally:
        os.close(terminal)
        os.close(line)


@pytest.mark.parametrize("ranks", [1, 2])
def test_text_with_no_newline_shows_while_the_rank_lives(cluster, ranks):
    client = cluster.popen("run", "-n", ranks, "sh", "-c", "printf word >&2; exec sleep 999")
    assert client.stderr.read(4) == "word"
    client.terminate()
    assert client.wait(20) == 143


def test_large_output_arrives_complete(cluster, tmp_path):
    with open(tmp_path / "out", "w") as file:
        cluster.ok("run", "seq", 7_000_000, stdout=file)
    expected = subprocess.run(["seq", "7000000"], capture_output=True).stdout
    assert len(expected) > 50_000_000
    assert hashlib.sha256((tmp_path / "out").read_bytes()).digest() == hashlib.sha256(expected).digest()


def test_lines_of_different_ranks_are_never_mixed(cluster):
    lines = cluster.ok("run", "-n", 4, "-N", 2, "sh", "-c", 'seq -f "rank $CPLANE_RANK line %.0f" 100000').splitlines()
    for rank in range(4):
        own = [line for line in lines if line.startswith(f"rank {rank} ")]
        assert own == [f"rank {rank} line {number}" for number in range(1, 100001)]


def test_writers_are_slowed_to_a_stalled_reader_and_cancel_still_acts(cluster):
    def spooled():
        return sum(path.stat().st_size for path in cluster.home.rglob("spool/*/*/*"))

    def all_blocked():
        writers = cluster.processes("yes")  # And their client.
        sizes.append(spooled())
        return len(writers) == 5 and len(sizes) > 10 and sizes[-10] == sizes[-1] > sizes[0]

    sizes = [spooled()]
    client = cluster.popen("run", "-n", 4, "-J", "flood", "yes")
    wait_until(all_blocked, "the writers to block", 30)
    assert sizes[-1] - sizes[0] < 20 << 20
    (job,) = (job for job in cluster.client.jobs() if job.name == "flood")
    client.terminate()
    assert cluster.client.wait(job.id, timeout=20).state == "cancelled"
    assert client.wait(20) == 143


def test_a_reader_that_leaves_ends_the_job_quietly(cluster):
    pipeline = f"{CPLANE} run -n 2 yes | head -1; echo ${{PIPESTATUS[0]}}"
    done = subprocess.run(["bash", "-c", pipeline], env=cluster.env, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("y\n141\n", "")
    assert not cluster.processes("yes")


def test_arguments_and_variables_arrive_unchanged(cluster):
    values = [b"x=y=z", b"two\nlines", b" spaced  out ", b"", b"caf\xe9 \xff", "snow ☃".encode(), b"$HOME `id` *"]
    texts = [os.fsdecode(value) for value in values]
    script = "import os, sys; print([os.environb[b'V%d' % n] for n in range(7)], [*map(os.fsencode, sys.argv[1:])])"
    variables = {f"V{number}": text for number, text in enumerate(texts)}
    assert cluster.ok("run", sys.executable, "-c", script, *texts, env=variables) == f"{values} {values}\n"
