"""The command line itself."""

import shlex
import subprocess
import sys

import pytest

from controlplane.cli.completion import parser_of
from controlplane.cli.examples import EXAMPLES
from controlplane.cli.main import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_starts_nothing_for_it(fresh, command):
    assert fresh.ok(command, "--help").startswith(f"usage: cplane {command}")
    assert not any(fresh.home.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_examples_that_its_parser_takes(command):
    overview = parser_of(command)
    for path in [(command,), *((command, action) for action in overview.actions)]:
        assert f"examples:\n  cplane {' '.join(path)} " in parser_of(*path).format_help(), "add one to cli/examples.py"
        for example in EXAMPLES[" ".join(path)]:
            words = [*path[1:], *shlex.split(example.partition(" > ")[0])]
            parser = parser_of(command, words.pop(0)) if overview.actions else overview
            _, rest = parser.parse_known_args(words)
            assert not rest or ("[ARG" in parser.usage and not rest[0].startswith("-"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("squeue",), "did you mean jobs?"),
        (("topo", "stat"), "did you mean state?"),
        (("jobs", "--wacth"), "did you mean --watch?"),
        (("jobs", "--state", "faild"), "did you mean failed?"),
        (("local", "strat"), "did you mean start?"),
        (("run", "--ntask=2", "true"), "did you mean --ntasks?"),
        (("sumbit",), "did you mean submit?"),
        (("show", "abc"), "'abc' is not a job id"),
        (("wait",), "either job ids or --all"),
        (("signal", "LOUD", 1), "'LOUD' is not a signal"),
        (("serve",), "needs RabbitMQ"),
        (("agent", "--name", "a b"), "a node's name must be"),
        (("--broker", "http://me:hunter2@host", "jobs"), "the broker must be amqp://"),
        (("jobs", "--broker", ""), "the broker is empty"),
    ],
)
def test_a_usage_error_exits_with_2_and_starts_nothing(fresh, words, message):
    done = fresh.cplane(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "hunter2" not in done.stderr
    assert not any(fresh.home.iterdir())


def test_a_command_through_a_socket_imports_no_heavy_library(fresh):
    fresh.ok("local", "start")
    words = [sys.executable, "-X", "importtime", "-m", "controlplane", "run", "true"]
    imports = subprocess.run(words, env=fresh.env, capture_output=True, text=True, check=True).stderr.split()
    assert "json" in imports
    assert not {
        "argparse",
        "socket",
        "asyncio",
        "kombu",
        "marshmallow",
        "pika",
        "psutil",
        "structlog",
        "subprocess",
    } & set(imports)


def test_output_that_cannot_be_written_is_an_error_and_stays_readable(fresh):
    with open("/dev/full", "w") as full:
        done = fresh.cplane("run", "echo", "precious", stdout=full)
        assert fresh.cplane("jobs", "--all", stdout=full).returncode == 1
    assert done.returncode == 1
    assert "No space left on device" in done.stderr
    assert fresh.ok("logs", 1) == "precious\n"


def test_a_sweep_that_fails_at_once_is_not_passed_over_in_silence(fresh, tmp_path):
    job = fresh.submit("--array", "1-2", "-o", tmp_path / "missing" / "%a", "true")
    fresh.client.wait(job)
    assert "see `cplane jobs --all`" in fresh.cplane("wait", "--all").stderr
    assert "2 failed; 1_" in (listing := fresh.ok("jobs", "--all")) and "missing does not exist" in listing
