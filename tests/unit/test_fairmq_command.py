import json
import sys

import pytest

from controlplane_agents.devices.controlled import DeviceError
from controlplane_agents.devices.fairmq.channels import mq_config
from controlplane_agents.devices.fairmq.command import Command, split_options
from support import fairmq_standin

SINK = [sys.executable, fairmq_standin.__file__, "sink"]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("FAIRMQ_SEVERITY", raising=False)
    monkeypatch.delenv("CPLANE_ENV_SCRIPT", raising=False)


def test_options_are_taken_out_in_each_spelling():
    words = ["x", "--a", "-1", "--ab", "2", "--b=c=d", "--flag", "--c", ""]
    rest, found = split_options(words, ["a", "b", "c", "flag"])
    assert (rest, found) == (["x", "--ab", "2"], {"a": "-1", "b": "c=d", "flag": "", "c": ""})


def test_a_property_replaces_the_option_and_is_read_back():
    given = {"in-channel": "a:b c", "out-filename": ""}
    options = Command([*SINK, "--in-channel", "old", "--out-filename=old"], given).options(10)
    assert options.items() >= {**given, "max-iterations": "0"}.items()
    assert "mq-config" not in options


@pytest.mark.parametrize(
    ("option", "variable", "properties", "shown", "logged"),
    [
        ("error", "", {}, "error", "info"),
        ("error", "DEBUG", {}, "debug", "debug"),
        ("debug", "debug", {"severity": "nolog"}, "nolog", "info"),
    ],
)
def test_no_severity_hides_the_states(monkeypatch, option, variable, properties, shown, logged):
    monkeypatch.setenv("FAIRMQ_SEVERITY", variable)
    command = Command([*SINK, "--severity", option], properties)
    assert command.severity == shown
    assert f"--severity={logged}" in command.argv


@pytest.mark.parametrize(
    ("argv", "properties", "reason"),
    [
        (SINK, {"log-to-file": "x"}, "log-to-file cannot be set"),
        (SINK, {"help": "1"}, "would print and exit"),
        (SINK, {"a=b": "1"}, "does not fit on a command line"),
        (SINK, {"severity": "loud"}, "severity must be one of"),
        (SINK, {"verbosity": "verylow"}, "verbosity must be one of"),
        (SINK, {"max-iterations": "many"}, r"code 1: the argument \('many'\)"),
        (["true"], {}, "does not list FairMQ's options"),
        (["/no/such/program"], {}, "cannot start /no/such/program: No such file"),
        (["sh", "-c", "echo no library >&2; exit 127"], {}, "sh exited with code 127: no library"),
    ],
)
def test_refusals(argv, properties, reason):
    with pytest.raises(DeviceError, match=reason):
        Command(argv, properties).options(10)


def test_a_program_that_does_not_answer_is_given_up():
    assert Command(["sh", "-c", "exec sleep 100"], {}).options(0.05) is None


def test_the_environment_script_is_found_on_path_and_cannot_disturb_the_command(tmp_path, monkeypatch):
    (tmp_path / "setup.sh").write_text(f"set -- a b; export FAIRMQ_SEVERITY=nolog; PATH={tmp_path}/bin:$PATH; false\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sink").write_text(f'#!/bin/sh\nexec {" ".join(SINK)} --in-channel "$FAIRMQ_SEVERITY" "$@"\n')
    (tmp_path / "bin/sink").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CPLANE_ENV_SCRIPT", "setup.sh")
    assert Command(["sink"], {}).options(10)["in-channel"] == "info"
    monkeypatch.setenv("CPLANE_ENV_SCRIPT", "absent.sh")
    with pytest.raises(DeviceError, match=r"environment script absent\.sh is missing"):
        Command(["sink"], {})


def test_every_sub_channel_gets_exact_addresses():
    def wired(index, bind, connect):
        options = {"autoBind": "true", "linger": "7"}
        return {"channel": "c", "index": index, "type": "push", "options": options, "bind": bind, "connect": connect}

    sockets = [wired(1, [], ["ipc://b", "ipc://c"]), wired(0, ["ipc://a"], ["ipc://b"]), wired(2, [], [])]
    (device,) = json.loads(mq_config("me", sockets))["fairMQOptions"]["devices"]
    written = device["channels"][0]["sockets"]
    assert [(each["method"], each["address"]) for each in written] == [
        ("bind", "ipc://a,+ipc://b"),
        ("connect", "ipc://b,ipc://c"),
        ("bind", "inproc://unwired-c-2"),
    ]
    assert {(each["autoBind"], each["linger"]) for each in written} == {("false", "7")}
