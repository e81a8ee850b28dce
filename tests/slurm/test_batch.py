"""`cplane batch`, and steps, on real processes."""

import glob
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap

import pytest

from controlplane_agents.runtime.sockets import rank_address
from controlplane_agents.steps import caller
from controlplane_schemas.names import relay_address
from slurm.running import Batch
from support.broker import require, wait_until
from support.cluster import CPLANE, is_running, read_when_written

UNTIL_SIGNALLED = "while :; do sleep 0.05; done"


@pytest.mark.parametrize("form", ["crlf", "bom"])
def test_a_script_runs_however_it_was_saved(site, tmp_path, form):
    text = "#!/bin/bash\n#SBATCH -n 2\n#SBATCH -o out\nsrun echo \\\n  é$1\ncat <<END\nx\nEND\nexit 3\n"
    (tmp_path / "job.sh").write_bytes((text.replace("\n", "\r\n") if form == "crlf" else f"\ufeff{text}").encode())
    assert site.cplane("batch", "--wait", "job.sh", "!", cwd=tmp_path).returncode == 3
    assert (tmp_path / "out").read_bytes() == "é!\né!\nx\n".encode()


def test_the_script_is_stored_and_runs_once_and_leaves_no_folder(site, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/sh\n#SBATCH -N 2 --ntasks=8\necho "$CPLANE_NODE $1 $0"\n')
    job = site.client.batch(script, "word", hold=True, ntasks=4, chdir=tmp_path)
    script.unlink()
    site.client.release(job)
    ended = site.client.wait(job, 30)
    node, word, copy = (tmp_path / f"slurm-{job}.out").read_text().split()
    assert (ended.state, ended.ntasks, node, word) == ("completed", 4, ended.nodes[0], "word")
    assert not glob.glob(copy.removesuffix("script"))


@pytest.mark.parametrize("shell", ["/bin/bash -l", "/bin/bash --login", "/usr/bin/env -S bash -l -e", "/bin/sh -el"])
def test_a_login_shell_keeps_the_jobs_commands_and_what_its_profile_defines(site, tmp_path, shell):
    (tmp_path / ".profile").write_text('PATH=/nowhere; greet() { echo "hello $1"; }\n')
    (tmp_path / "job.sh").write_text(f'#!{shell}\ngreet "$1"\nsrun /bin/echo step\nexit 3\n')
    done = site.cplane("batch", "-W", "-o", "out", "-e", "err", f"--env=HOME={tmp_path}", "job.sh", "a b", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "out").read_text().splitlines()[-2:]) == (3, ["hello a b", "step"])


def test_steps_get_the_limits_that_the_script_sets(site, tmp_path):
    body = """
    ulimit -S -s hard; ulimit -S -n 321
    show='echo $(ulimit -s) $(ulimit -n)'
    sh -c "$show"; srun sh -c "$show"
    """
    own, *steps = Batch(site, tmp_path, body, "-N", 2).finished_output().splitlines()
    assert (own.split()[1], steps) == ("321", [own] * 2)


def test_a_tasks_number_is_not_taken_for_a_file(site, tmp_path):
    printed = Batch(site, tmp_path, "srun -o 0 true; srun -i 1 true; echo $?", "-n", 2).finished_output()
    assert (printed.count("cannot choose a task"), printed.split()[-1], (tmp_path / "0").exists()) == (2, "2", False)


def test_the_jobs_commands_ignore_the_scripts_own_python(site, tmp_path):
    printed = Batch(site, tmp_path, "PYTHONHOME=/nowhere sbatch -o /dev/null --wrap true").finished_output()
    assert printed.startswith("Submitted batch job")


def test_a_step_takes_the_most_of_a_range_of_nodes(site, tmp_path):
    job = Batch(site, tmp_path, "srun -N 1-9 -n 4 printenv SLURM_STEP_NUM_NODES", "-N", 2, "-n", 4)
    assert job.finished_output() == "2\n" * 4


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can listen as another user")
@pytest.mark.parametrize("address", [caller.address, relay_address, rank_address])
def test_nothing_is_sent_to_another_user_at_a_keepers_address(address):
    token = os.urandom(8).hex()
    send = f"from controlplane.bus.socket_line import SocketLine; SocketLine({address(token)!r})"
    send = "import controlplane; controlplane.bootstrap()" if address is rank_address else send
    command = [CPLANE, "run", "true"] if address is caller.address else [sys.executable, "-c", send]
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(address(token))
        listen = f"import os, socket; held = socket.socket(fileno={stranger.fileno()}); os.setuid(65534); held.listen()"
        subprocess.run([sys.executable, "-c", listen], pass_fds=[stranger.fileno()], check=True)
        done = subprocess.run(command, env={**os.environ, "CPLANE_TASK": f"{token}.1"}, capture_output=True, timeout=60)
        with stranger.accept()[0] as connection:
            assert (done.returncode != 0, b"keeper" in done.stderr, connection.recv(1)) == (True, True, b"")


def test_submit_points_to_batch(site, tmp_path):
    (tmp_path / "job.sh").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\n#SBATCH -n 2\r\n")
    done = site.cplane("submit", "./job.sh", cwd=tmp_path)
    assert (done.returncode, "use `cplane batch ./job.sh`" in done.stderr) == (2, True)


def test_only_a_batch_job_has_slurms_variables_and_a_job_that_it_submits_has_its_own(site, tmp_path):
    body = """
    cplane submit --wait -o plain.txt sh -c 'env | grep -c "SLURM\\|-tools-\\|cplane-rsh"' > /dev/null 2>&1
    sbatch --wait -o inner.txt --wrap 'echo ${SLURM_ARRAY_TASK_ID-none} ${SLURM_NTASKS-none}'"""
    assert Batch(site, tmp_path, body, "-n", 2, "--array", 4).wait().state == "completed"
    assert [(tmp_path / name).read_text() for name in ("plain.txt", "inner.txt")] == ["0\n", "none none\n"]


def test_a_step_that_cannot_be_started_says_why(site, tmp_path):
    commands = (
        "srun -n 5 true",
        "cplane run -N 3 true",
        "srun --gpus 1 true",
        "srun -w elsewhere true",
        "srun --multi-prog file",
        "cplane run --array 1-3 true",
        "srun -i missing true",
    )
    job = Batch(site, tmp_path, "\n".join(f"{each}; echo $?" for each in commands), "-N", 2, "-n", 4)
    lines = job.finished_output().splitlines()
    assert lines[1::2] == ["1", "1", "1", "1", "2", "2", "125"]
    expected = (
        f"srun: the step needs 5 CPUs for 5 tasks, but job {job.id} has 4 CPUs on 2 nodes",
        f"cplane: the step needs 3 nodes, but job {job.id} has 2",
        "needs 4 CPUs and 1 GPU for 4 tasks",
        "asks for node elsewhere",
        "there is no flag --multi-prog",
        "takes no --array; use `cplane submit`",
        "cannot read its input from",
    )
    assert [words for words, line in zip(expected, lines[::2], strict=True) if words not in line] == []


def test_a_task_cannot_start_a_step_in_another_job(site, tmp_path):
    victim = Batch(site, tmp_path, f"echo $CPLANE_TASK > marker; {UNTIL_SIGNALLED}", "-w", "node1")
    marker = read_when_written(tmp_path / "marker")
    spawn = "import controlplane; controlplane.bootstrap().spawn(['touch', 'ran'])"
    body = f"""
    srun --jobid {victim.id} touch ran; echo "code $?"
    export CPLANE_TASK={marker} CPLANE_JOB_ID={victim.id} SLURM_JOB_ID={victim.id}
    srun touch ran; echo "code $?"
    python -c "{spawn}" 2>&1 | tail -1
    setsid -f sh -c 'until grep -q "^PPid:.$0$" /proc/$$/status; do sleep 0.01; done; srun touch ran; touch over' $PPID
    until [ -e over ]; do sleep 0.02; done"""
    output = Batch(site, tmp_path, body, "-w", "node1").finished_output()
    assert re.findall("code .", output) == ["code 2", "code 1"]
    assert (output.count("a step starts only in its own job"), output.count("its job is unknown")) == (2, 1)
    outsider = site.cplane("run", "touch", "ran", env={"CPLANE_TASK": marker}, cwd=tmp_path)
    assert (outsider.returncode, "not a task of the job" in outsider.stderr) == (1, True)
    assert (victim.step_states, (tmp_path / "ran").exists()) == ([], False)


def test_show_and_logs_list_steps_and_cancel_ends_them_all(site, tmp_path):
    body = f"""
    srun -n 1 echo first
    srun -n 1 false
    for _ in 1 2; do srun -Q sh -c 'echo pid $$; {UNTIL_SIGNALLED}' & done; wait"""
    job = Batch(site, tmp_path, body, "-N", 2)
    job.wait_for("pid ", 2)
    wait_until(lambda: job.step_states == ["completed", "failed", "running", "pending"], "the last step to wait")
    assert re.search(r"\n3 +running +- +2 +\S+ +node\[.*\] +sh -c", site.ok("show", job.id))
    assert site.ok("logs", f"{job.id}.1") == "first\n"
    assert f"step {job.id}.2 (false): failed, exit code 1" in site.cplane("logs", job.id).stderr
    assert "has no step 9" in site.cplane("logs", f"{job.id}.9").stderr
    site.client.cancel(job.id)
    assert (job.wait().state, job.step_states[2:]) == ("cancelled", ["cancelled"] * 2)
    assert not any(is_running(int(pid)) for pid in re.findall(r"pid (\d+)", job.output))


def test_the_time_limit_warns_whom_it_was_asked_to_and_then_ends_every_step(site, tmp_path):
    body = f"""
    trap 'echo script warned' USR1
    srun sh -c 'trap "echo step warned" USR1; {UNTIL_SIGNALLED}' 2> /dev/null &
    while :; do wait; sleep 0.05; done"""
    steps, script = (Batch(site, tmp_path, body, "-N", 2, "-t", "5s", f"--signal={who}USR1@2") for who in ("", "B:"))
    own = Batch(site, tmp_path, "srun -t 0.1s sleep 60; echo after $?")
    assert own.finished_output().endswith("timed out: it reached its time limit of 0.1 s\nafter 124\n")
    for job, warned in ((steps, ["step"] * 2), (script, ["script"])):
        assert (job.wait().exit_code, job.step_states) == (124, ["timeout"])
        assert re.findall(r"(\w+) warned", job.output) == warned


def test_a_signal_reaches_a_step_once_and_ending_its_command_ends_it(site, tmp_path):
    counter = "import signal, time\nsignal.signal(10, lambda *_: print('one', flush=True))\n"
    counter += "signal.signal(12, lambda *_: print('two', flush=True))\nprint('ready', flush=True)\ntime.sleep(99)"
    (tmp_path / "count.py").write_text(counter)
    body = """
    trap : USR1
    srun python count.py & first=$!
    until [ -e go ]; do sleep 0.02; done
    kill -USR2 $first; until grep -q two slurm-*; do sleep 0.02; done
    kill $first; wait $first; echo "code $?"
    srun yes | head -1; echo "code ${PIPESTATUS[0]}"
    srun sh -c 'touch began; sleep 99' & until [ -e began ]; do sleep 0.02; done
    kill -KILL $!; srun -Q echo last"""
    job = Batch(site, tmp_path, body)
    job.wait_for("ready")
    site.client.signal(job.id, "USR1")
    job.wait_for("one")
    (tmp_path / "go").touch()
    found = re.findall(r"^(one|two|code \d+|last)$", job.finished_output(), re.MULTILINE)
    assert (found, job.step_states) == (
        ["one", "two", "code 143", "code 141", "last"],
        ["cancelled"] * 3 + ["completed"],
    )


def test_every_rank_gets_a_large_input_and_a_slow_reader_loses_no_output(site, tmp_path):
    body = """
    head -c 12000000 /dev/zero | srun wc -c
    srun sh -c 'yes abcd | head -c 5000000; touch done$SLURM_PROCID' | {
        head -c 100000 > /dev/null; srun --overlap -i none true; ls done* 2> /dev/null; wc -c; }"""
    *inputs, rest = map(int, Batch(site, tmp_path, body, "-N", 2, "-n", 4).finished_output().split())
    assert (inputs, rest) == ([12_000_000] * 4, 4 * 5_000_000 - 100_000)


def test_signals_for_a_step_reach_the_step_inside_it(site, tmp_path):
    (tmp_path / "inner").write_text(f"trap 'touch warned' USR1; touch began; {UNTIL_SIGNALLED}")
    body = """
    srun sh -c 'trap : USR1 TERM; srun sh inner; echo "inner $?"' &
    until [ -e began ]; do sleep 0.02; done
    kill -USR1 $!; until [ -e warned ]; do sleep 0.02; done
    kill $!; wait"""
    assert "inner 143\n" in Batch(site, tmp_path, body).finished_output()


def test_steps_together_are_held_to_the_jobs_memory(site, tmp_path):
    hog = """python -c 'import time; held = b"x" * (160 << 20); time.sleep(99)'"""
    ended = Batch(site, tmp_path, f"srun -n 1 {hog} & srun -n 1 {hog} & wait", "-n", 2, "--mem", "256M").wait()
    assert (ended.reason, "together" in ended.message) == ("memory_limit", True)


def test_run_inside_any_job_starts_a_step_as_wide_as_the_job(site):
    rank = "echo $CPLANE_JOB_ID.$CPLANE_STEP_ID; exit $CPLANE_RANK"
    inner = f"""[ $CPLANE_RANK != 0 ] || {CPLANE} run -l --keep-going sh -c '{rank}'"""
    done = site.cplane("run", "-N", 2, "sh", "-c", inner)
    job = site.client.jobs(all=True)[-1].id
    assert (done.returncode, sorted(done.stdout.splitlines())) == (1, [f"0: {job}.1", f"1: {job}.1"])


def test_mpi_programs_start_in_every_way_that_a_script_may_use(site, tmp_path, request, mpi_program):
    program, family = mpi_program("allreduce"), request.node.callspec.params["mpi_program"]
    require(shutil.which(f"mpiexec.{family}"), family)
    body = f"""
    export OMPI_MCA_pml=ob1 OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo HYDRA_IFACE=lo
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    {program} > alone && srun -n 1 {program} > one && mpiexec {program} > ours && mpiexec.{family} {program} > own"""
    job = Batch(site, tmp_path, body, "-N", 2, "-n", 4)
    job.finished_output()
    sums = {
        name: re.findall(r"of (\d) .* sum (\d)", (tmp_path / name).read_text())
        for name in ("alone", "one", "ours", "own")
    }
    assert sums == {"alone": [("1", "0")], "one": [("1", "0")], "ours": [("4", "6")] * 4, "own": [("4", "6")] * 4}
    assert set(re.findall(r"node\d", (tmp_path / "ours").read_text())) == {"node1", "node2"}
    daemons = [step.nodes for step in site.client.show(job.id).steps if step.name == "cplane-rsh"]
    assert sorted(daemons) == [["node1"], ["node2"]]


def test_mpiexec_leaves_flags_that_it_lacks_to_the_librarys_own(site, tmp_path):
    (tmp_path / "mpiexec").write_text('#!/bin/sh\necho "own $*"\n')
    (tmp_path / "mpiexec").chmod(0o755)
    body = """
    tools=${PATH%%:*}
    PATH=$tools:$PWD mpiexec --rankfile ranks ./a
    PATH=$tools mpiexec --rankfile ranks ./a; echo $?
    mpiexec -genv A b -n 1 sh -c 'echo first $A' : -n 1 echo second | sort"""
    assert Batch(site, tmp_path, body, "-n", 2).finished_output().splitlines() == [
        "own --rankfile ranks ./a",
        "mpiexec: --rankfile needs the MPI library's own mpiexec, and PATH has none",
        "127",
        "first b",
        "second",
    ]


def test_a_rank_that_leaves_its_peers_waiting_ends_its_step_and_not_the_job(site, tmp_path):
    (tmp_path / "crash.py").write_text(
        "import controlplane, os\nme = controlplane.bootstrap()\nme.receive() if me.rank else os._exit(5)"
    )
    assert Batch(site, tmp_path, "srun python crash.py; echo $?", "-N", 2).finished_output().endswith("\n5\n")


def test_dask_jobqueue_scales_up_computes_and_leaves_no_job(site, tmp_path):
    program = f"""
    from dask.distributed import Client
    from dask_jobqueue import SLURMCluster
    from dask_jobqueue.slurm import SLURMJob

    SLURMJob.submit_command, SLURMJob.cancel_command = "{CPLANE} batch", "{CPLANE} cancel"
    options = {{"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}
    worker = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with SLURMCluster(cores=1, memory="1GB", queue="normal", account="a", log_directory="logs", nanny=False,
                      scheduler_options=options, worker_extra_args=worker) as cluster, Client(cluster) as client:
        cluster.scale(2)
        client.wait_for_workers(2, timeout=60)
        print(client.submit(sum, client.map(abs, range(-100, 0))).result(), len(client.nthreads()))
    """
    arguments = {"cwd": tmp_path, "env": site.env, "capture_output": True, "text": True, "timeout": 100}
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], **arguments)
    assert done.stdout == "5050 2\n", done.stderr
    workers = site.client.jobs(all=True, name="dask-worker")
    site.client.wait_many([job.id for job in workers], 30)
    assert (len(workers), site.client.jobs()) == (2, [])
    assert {path.name for path in (tmp_path / "logs").glob("*.err")} == {f"dask-worker-{job.id}.err" for job in workers}
