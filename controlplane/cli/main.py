"""Finds the command, runs it, and turns every expected failure into a line or two."""

import gc
import importlib
import os
import signal
import sys
from typing import NoReturn

from controlplane.cli.terminal import say
from controlplane.errors import ControlPlaneError, UsageError
from controlplane_agents.runtime.heap import collector_paused, tune_heap

COMMANDS = {
    "run": ("launch", "run a job, and stream its output back"),
    "submit": ("launch", "queue a job, and print its id"),
    "batch": ("batch", "queue a Slurm batch script, and print its id"),
    "wait": ("jobs", "wait for jobs to end"),
    "logs": ("logs", "print a job's output"),
    "jobs": ("jobs", "list jobs"),
    "show": ("show", "explain one job"),
    "cancel": ("jobs", "end jobs"),
    "signal": ("jobs", "send a signal to a job's tasks"),
    "hold": ("jobs", "keep jobs from starting"),
    "release": ("jobs", "let held jobs start"),
    "rerun": ("jobs", "submit an ended job again"),
    "topo": ("topo", "run a graph of devices through their states"),
    "workload": ("workload", "check, simulate or replay a workload, or export the history as one"),
    "nodes": ("cluster", "list the nodes, or remove one"),
    "drain": ("operating", "give nodes no new work"),
    "resume": ("operating", "give drained nodes work again"),
    "reservation": ("operating", "set nodes aside for some users"),
    "log-level": ("operating", "read or set a component's log level"),
    "backup": ("backup", "copy the running cluster's store to a file"),
    "restore": ("backup", "make such a copy this machine's store"),
    "status": ("cluster", "sum up the cluster"),
    "events": ("cluster", "print the cluster's events"),
    "dashboard": ("dashboard", "watch the cluster in a browser"),
    "serve": ("serve", "run the manager, the device controller or a gateway"),
    "agent": ("agent", "make this machine a node"),
    "health": ("health", "ask this machine's daemons how they are"),
    "admin": ("admin", "make a cluster's accounts and certificates"),
    "local": ("local", "start or stop the embedded cluster"),
    "completion": ("completion", "print a shell's script for completing these commands"),
}
"""Each with its module in this package, which is imported only when needed."""
_KNOWN_ELSEWHERE = {
    "batch": "sbatch qsub bsub",
    "jobs": "squeue sacct qstat ps ls list queue",
    "nodes": "sinfo",
    "cancel": "scancel qdel kill",
    "show": "scontrol info",
}
_ACTIONS_OF = {
    **dict.fromkeys(("simulate", "replay", "export"), "workload"),
    **dict.fromkeys(("up", "down", "configure"), "topo"),
}


def _overview() -> str:
    lines = [f"  {name:<12} {summary}" for name, (_, summary) in COMMANDS.items()]
    closing = "With no --broker or CPLANE_BROKER, a private cluster on this machine serves."
    examples = ["examples:", "  cplane run -n 4 hostname", "  cplane submit --help"]
    return "\n".join(["usage: cplane [--broker URL] COMMAND ...", "", *lines, "", closing, "", *examples])


def _unknown(name: str) -> UsageError:
    from controlplane_schemas.spelling import did_you_mean

    if name in _ACTIONS_OF:
        return UsageError(f"there is no command {name!r}; did you mean {_ACTIONS_OF[name]} {name}?")
    ours = next((command for command, others in _KNOWN_ELSEWHERE.items() if name in others.split()), name)
    return UsageError(f"there is no command {name[:40]!r}; {did_you_mean(ours, COMMANDS) or 'see `cplane --help`'}")


def run_command(name: str, words: list[str]) -> int:
    with collector_paused():
        module = importlib.import_module(f"controlplane.cli.{COMMANDS[name][0]}")
        gc.freeze()
    return int(getattr(module, name.replace("-", "_"))(words))


def _dispatch(arguments: list[str]) -> int:
    leading: list[str] = []
    while arguments and arguments[0].partition("=")[0] == "--broker":
        taken = 1 if "=" in arguments[0] else 2
        leading, arguments = leading + arguments[:taken], arguments[taken:]
    if not arguments and "_ARGCOMPLETE" in os.environ:
        from controlplane.cli.completion import answer_the_shell

        answer_the_shell()
    if not arguments:
        print(_overview(), file=sys.stderr)
        return 2
    name, *rest = arguments
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(f"cplane {version('controlplane')}")
        return 0
    if name not in COMMANDS:
        raise _unknown(name)
    try:
        return run_command(name, leading + rest)
    except SystemExit as request:  # After --help.
        return int(request.code or 0)


def main() -> NoReturn:
    for descriptor in range(3):  # Or the first socket would take the number of a closed stream.
        if not os.path.lexists(f"/proc/self/fd/{descriptor}"):
            os.open(os.devnull, os.O_RDWR)
    sys.stdout = open(1, "w", encoding=getattr(sys.stdout, "encoding", None), errors="backslashreplace")  # noqa: SIM115
    tune_heap()
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except ControlPlaneError as error:
        say(str(error))
        code = 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    except OSError as error:
        say(f"{error.filename or 'cannot go on'}: {error.strerror or error}")
        code = 1
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    os._exit(code)  # Tearing the interpreter down would take a tenth of a short command's time.
