"""What commands show on a terminal, and what they keep from a pipe."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from support import topologies
from support.broker import require
from support.cluster import CPLANE, running_cluster
from support.terminal import Terminal


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("home")) as running:
        yield running


def on_terminal(cluster, *words, **options):
    return Terminal([CPLANE, *words], cluster.env, **options)


def gated(gate):
    """All elements but the first two wait for the file."""
    script = f"echo line $CPLANE_ARRAY_INDEX; [ $CPLANE_ARRAY_INDEX -lt 3 ] || until [ -e {gate} ]; do sleep 0.05; done"
    return "--array", "1-5", "sh", "-c", script


def test_a_table_fits_and_is_coloured_only_on_a_terminal(cluster):
    name = "漢字" * 8 + "\x1b[2J"
    cluster.submit("-H", "-J", name, "true")
    with on_terminal(cluster, "jobs", columns=70) as terminal:
        code, lines = terminal.finish()
        assert (code, len(lines)) == (0, 2)
        assert b"\x1b[33mpending" in terminal.raw and b"\x1b[2J" not in terminal.raw
    for setting in ("NO_COLOR=1", "TERM=dumb"):
        with Terminal(["env", setting, CPLANE, "jobs"], cluster.env, columns=70) as terminal:
            assert terminal.finish() == (0, lines)
            assert b"\x1b" not in terminal.raw
    piped = cluster.ok("jobs")
    assert "\x1b" not in piped and piped.endswith("see `cplane release`\n")


def test_an_explanation_is_wrapped_and_not_cut(cluster):
    job = cluster.submit("-H", "true")
    with on_terminal(cluster, "show", job, columns=40) as terminal:
        assert "see `cplane release`" in " ".join(" ".join(terminal.finish()[1]).split())
        assert terminal.colour_of("pending") == "brown"


@pytest.mark.parametrize("command", [("run",), ("submit", "--wait")])
def test_an_array_shows_its_progress_and_leaves_no_trace_of_it(cluster, tmp_path, command):
    with on_terminal(cluster, *command, *gated(tmp_path / "gate")) as terminal:
        terminal.wait_for("2 of 5; 3 running")
        (tmp_path / "gate").touch()
        code, lines = terminal.finish()
    expected = (
        [f"line {index}" for index in range(1, 6)] if command == ("run",) else [str(cluster.client.jobs(True)[-1].id)]
    )
    assert (code, sorted(lines)) == (0, expected)


def test_wait_says_what_a_job_waits_for(cluster):
    job = cluster.submit("-H", "false")
    with on_terminal(cluster, "wait", job) as terminal:
        terminal.wait_for("has held it")
        cluster.client.release(job)
        code, (line,) = terminal.finish()
    assert code == 1 and line.startswith(f"cplane: job {job} failed") and "release" not in line


def test_a_transition_shows_the_devices_that_it_waits_for(cluster, tmp_path):
    slow = topologies.device("slow", wait_in="init_task", gate=tmp_path / "gate")
    topology = topologies.up(cluster, tmp_path, topologies.device("quick", "count = 2"), slow)
    with on_terminal(cluster, "topo", "configure", topology.name) as terminal:
        terminal.wait_for("2 of 3 READY; 1 INITIALIZING TASK")
        (tmp_path / "gate").touch()
        assert terminal.finish() == (0, [f"{topology.name}: READY (3 READY)"])


def test_watch_follows_the_newest_jobs_within_the_screen(cluster):
    cluster.client.submit_many([["true"]] * 30, hold=True)
    with on_terminal(cluster, "jobs", "--watch", lines=10) as terminal:
        terminal.wait_for("... and more")
        cluster.submit("-J", "newcomer", "sleep", 100)
        terminal.wait_for("1 running")
        terminal.wait_for("newcomer")
        terminal.type("\x03")
        code, lines = terminal.finish()
    assert code == 128 + signal.SIGINT
    assert lines[1].startswith("ID") and "newcomer" in lines[2]


def test_watch_gives_a_pipe_each_change_and_leaves_a_stopped_cluster_alone(fresh):
    fresh.ok("local", "start")
    watcher = fresh.popen("jobs", "--watch", "--json")
    assert json.loads(watcher.stdout.readline()) == []
    job = fresh.submit("-H", "true")
    assert [each["id"] for each in json.loads(watcher.stdout.readline())] == [job]
    fresh.ok("local", "stop")
    assert re.search("cannot reach the gateway|was stopped", watcher.stderr.readline())
    assert not (fresh.home / "embedded" / "gateway.sock").exists()


SHELLS = {
    "bash": ("--norc", 'eval "$(cplane completion bash)"'),
    "zsh": ("--no-rcs", 'bindkey -e; autoload compinit; compinit -u; eval "$(cplane completion zsh)"'),
    "fish": ("--no-config", "set fish_autosuggestion_enabled 0; cplane completion fish | source"),
}


def completing(shell, cluster, folder):
    require(shutil.which(shell), f"{shell}: `apt install {shell}`")
    env = {**cluster.env, "HOME": str(folder), "PATH": f"{Path(CPLANE).parent}:{cluster.env['PATH']}"}
    (folder / ".local/share/fish/generated_completions").mkdir(parents=True)  # Or it makes them, in the background.
    flag, setup = SHELLS[shell]
    terminal = Terminal([shell, flag], env, columns=200, cwd=folder)
    terminal.type(f'{setup}; echo re"ad"y\n')
    terminal.wait_for("ready")
    return terminal


@pytest.mark.parametrize("shell", SHELLS)
def test_a_shell_completes_commands_flags_and_names_as_text(cluster, tmp_path, shell):
    name = "$(>pwned)`>pwned`;'x"
    topology = topologies.up(cluster, tmp_path, topologies.device("a"), name=name)
    with completing(shell, cluster, tmp_path) as terminal:
        for typed, completed in [
            ("cplane subm\t--job-n\t", "cplane submit --job-name"),
            ("cplane drain node2 no\t", "cplane drain node2 node"),
            ("cplane cancel \t", f"cplane cancel {topology.state().info.job}"),
        ]:
            terminal.type(f"\x15{typed}")
            terminal.wait_for(completed)
        terminal.type("\x15cplane topo stat\t\t\n")
        terminal.wait_for(f"{name}: IDLE")
    assert not (tmp_path / "pwned").exists()


def test_completion_starts_no_cluster(fresh, tmp_path):
    line, answer = "cplane cancel ", tmp_path / "answer"
    env = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    fresh.ok(env={**env, "_ARGCOMPLETE_STDOUT_FILENAME": str(answer)})
    assert (answer.read_text(), list(fresh.home.iterdir())) == ("", [])
