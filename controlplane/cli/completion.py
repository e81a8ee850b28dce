"""`completion`, and the answers that a shell then asks for. They come from each command's own parser."""

import argparse
import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

import argcomplete
from argcomplete.completers import FilesCompleter
from argcomplete.lexers import split_line

from controlplane.cli.asking import onlooker_for
from controlplane.cli.main import COMMANDS, run_command
from controlplane.cli.parsing import HelpShown, Parser
from controlplane.client.client import Client
from controlplane.errors import ControlPlaneError

_PATIENCE_SECONDS = 2.0
_MOST_JOBS = 200


def _job_ids(client: Client) -> Iterable[str]:
    return (str(job.id) for job in itertools.islice(client.iter_jobs(own=True), _MOST_JOBS))


def _node_names(client: Client) -> Iterable[str]:
    return (node.name for node in client.nodes())


def _topology_names(client: Client) -> Iterable[str]:
    return (info.name for info in client.topologies)


def completion(words: list[str]) -> int:
    description = 'Print the script that completes commands in a shell. To try it: eval "$(cplane completion bash)".'
    parser = Parser("completion", description)
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["cplane"], shell=parser.parse_args(words).shell))
    return 0


def parser_of(command: str, *action: str) -> Parser:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            run_command(command, [*action, "--help"])
    except HelpShown as shown:
        return shown.parser
    raise AssertionError(f"{command} has no help")


def _asking(names: Callable[[Client], Iterable[str]]) -> Callable[..., list[str]]:
    def completer(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        with contextlib.suppress(ControlPlaneError), onlooker_for(parsed_args.broker, _PATIENCE_SECONDS) as client:
            return [name for name in names(client) if name.isprintable()]  # Other users choose some of them.
        return []

    return completer


def _add_command(commands: Any, path: list[str], summary: str, typed: list[str]) -> None:
    """Only what has been typed is filled in, since each command has its imports."""
    if path[-1] not in typed:
        commands.add_parser(path[-1], help=summary)
        return
    own, rest = parser_of(*path), typed[typed.index(path[-1]) + 1 :]
    parser = commands.add_parser(path[-1], help=summary, parents=[own], add_help=False)
    if own.actions:
        actions = parser.add_subparsers(parser_class=argparse.ArgumentParser)
        for name, (_, meaning) in own.actions.items():
            _add_command(actions, [*path, name], meaning, rest)
    if any(operand in (own.usage or "") for operand in ("PROGRAM", "SCRIPT")):
        parser.add_argument("program", nargs=argparse.REMAINDER).completer = FilesCompleter()
    for argument in own._actions:
        argument.default = argparse.SUPPRESS if argument.dest == "broker" else argument.default
        if argument.metavar == "ID":
            argument.completer = _asking(_job_ids)  # type: ignore[attr-defined]
        elif argument.metavar == "NODE" or argument.dest == "nodelist":
            argument.completer = _asking(_node_names)  # type: ignore[attr-defined]
        elif path[0] == "topo" and argument.metavar == "NAME":
            argument.completer = _asking(_topology_names)  # type: ignore[attr-defined]


def answer_the_shell() -> None:
    typed = split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3]
    parser = argparse.ArgumentParser("cplane")
    parser.add_argument("--broker")
    commands = parser.add_subparsers()
    for name, (_, summary) in COMMANDS.items():
        _add_command(commands, [name], summary, typed)
    argcomplete.autocomplete(parser, always_complete_options=False)
