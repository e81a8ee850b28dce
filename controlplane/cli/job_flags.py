"""The flags that describe a job, and where on a command line they end and the program begins."""

import argparse
import re
from typing import cast

from controlplane.cli.parsing import Parser, checked, count
from controlplane.client.spec import JobOptions
from controlplane.units import parse_nodelist, parse_time
from controlplane_schemas import limits

_task_count = count(limits.MAX_TASKS)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not NAME=VALUE")
    return name, value


def job_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description, f"cplane {command} [options] [--] PROGRAM [ARG ...] [: -n K PROGRAM ...]")
    add = parser.add_argument
    add("-n", "--ntasks", type=_task_count, metavar="N", help="how many tasks (default: one on each node)")
    add("-N", "--nodes", type=count(limits.MAX_NODES), metavar="N", help="spread them over exactly this many nodes")
    add("--ntasks-per-node", type=_task_count, metavar="N", help="at most this many on each node")
    add("-c", "--cpus-per-task", type=count(limits.MAX_CPUS), metavar="N", help="CPUs for each task (default: 1)")
    add("-t", "--time", type=checked(parse_time), help="time limit: 90s, 5m, 2h, MINUTES, HH:MM:SS or DAYS-HH")
    add("-J", "--job-name", dest="name", help="default: the program's name")
    add("-w", "--nodelist", type=checked(parse_nodelist), metavar="LIST", help="run on these nodes: a,b or n[1-4]")
    add("--exclusive", action="store_true", help="share no node with another job")
    add("-O", "--overcommit", action="store_true", help="run even with more tasks than the cluster has CPUs")
    add("-m", "--distribution", choices=("block", "cyclic"), help="how ranks are dealt to nodes (default: block)")
    add("--routing", choices=("direct", "debruijn"), help="how its nodes reach each other (default: by their number)")
    add("-D", "--chdir", metavar="DIR", help="working folder (default: this one)")
    add("--env", type=_variable, action="append", metavar="K=V", help="add to the environment; may be repeated")
    add("-o", "--output", metavar="FILE", help="write output to FILE; expands %%j %%A %%a %%t %%x %%N")
    add("-e", "--error", metavar="FILE", help="the same for stderr (default: with -o)")
    add("-a", "--array", metavar="LIST", help="one independent element for each index: 1-1000, 1-9:2, 1-1000%%50")
    add("--keep-going", action="store_true", help="a rank that fails does not end the others")
    return parser


def _flags_end(parser: Parser, words: list[str]) -> int:
    """argparse would look for flags among the program's own arguments too."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
        word = words[at]
        if word.startswith("--"):
            at += 1 + parser.takes_value(word)
        else:
            first_with_value = next((i for i in range(1, len(word)) if parser.takes_value(f"-{word[i]}")), None)
            at += 1 + (first_with_value == len(word) - 1)
    return at


def _split_programs(parser: Parser, words: list[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """`:` separates programs only where -n follows it, and never after `--`."""
    programs: list[tuple[int, list[str]]] = [(0, [])]
    literal, at = False, 0
    while at < len(words):
        word, following = words[at], words[at + 1] if at + 1 < len(words) else ""
        at += 1
        if word == ":" and not literal and (flag := re.fullmatch(r"-n([0-9]+)?|--ntasks(?:=(.*))?", following)):
            joined = flag[1] or flag[2]
            try:
                programs.append((_task_count(joined or "".join(words[at + 1 : at + 2])), []))
            except argparse.ArgumentTypeError as error:
                parser.error(f"after `: -n`, {error}")
            at += 1 if joined else 2
        elif word != "--" or literal or programs[-1][1]:
            programs[-1][1].append(word)
        literal = literal or word == "--"
    if not all(argv for _, argv in programs):
        parser.error("name a program to run")
    return programs[0][1], programs[1:]


def parse_job(parser: Parser, words: list[str]) -> tuple[argparse.Namespace, list[str], JobOptions]:
    end = _flags_end(parser, words)
    flags = parser.parse_args(words[:end])
    command, others = _split_programs(parser, words[end:])
    given = {name: value for name, value in vars(flags).items() if name in JobOptions.__optional_keys__}
    return flags, command, cast(JobOptions, {**given, "env": dict(flags.env or ()), "also": others})
