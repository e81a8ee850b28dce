"""The flags that describe a job, and where on a command line they end and the program begins.

argparse only prints the help here. It would look for flags among the program's own arguments, and it takes a tenth of a
short job's time to load.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, cast

from controlplane.client.demands import parse_gres
from controlplane.client.spec import JobOptions
from controlplane.errors import UsageError
from controlplane.units import (
    one_of,
    parse_assignment,
    parse_nodelist,
    parse_routing,
    parse_size,
    parse_time,
    whole_number,
)
from controlplane_schemas import limits

_task_count = whole_number(limits.MAX_TASKS)
_gpu_count = whole_number(limits.MAX_GPUS, 0)


class Flag:
    def __init__(self, spelling: str, help: str, convert: Callable[[str], Any] = str, key: str | None = None) -> None:
        """`spelling` is as in the help: the names, then the value's placeholder if it takes one."""
        self.names = [word for word in spelling.split() if word.startswith("-")]
        self.placeholder = spelling.split()[-1] if spelling.split()[-1] not in self.names else None
        self.help = help
        self.convert = convert
        self.key = key or self.names[-1].lstrip("-").replace("-", "_")


LABEL = Flag("-l --label", "begin each line with its rank, and in an array its index")
JOB_FLAGS = (
    Flag("-n --ntasks N", "how many tasks (default: one on each node)", _task_count),
    Flag("-N --nodes N", "spread them over exactly this many nodes", whole_number(limits.MAX_NODES)),
    Flag("--ntasks-per-node N", "at most this many on each node", _task_count),
    Flag("-c --cpus-per-task N", "CPUs for each task (default: 1)", whole_number(limits.MAX_CPUS)),
    Flag("--mem SIZE", "memory on each node: 512M, 1.5G; a job that passes it is killed", parse_size),
    Flag("--mem-per-task SIZE", "the same for each task", parse_size),
    Flag("--mem-per-cpu SIZE", "the same for each of a task's CPUs", parse_size),
    Flag("-G --gpus N", "GPUs for the whole job", _gpu_count),
    Flag("--gpus-per-node N", "GPUs on each node", _gpu_count),
    Flag("--gpus-per-task N", "GPUs for each task, which sees only its own", _gpu_count),
    Flag("--gres gpu:N", "the same as --gpus-per-node", parse_gres, key="gpus_per_node"),
    Flag("-C --constraint LABELS", "only nodes with these labels: ssd, gpu=a100, a&b, a|b"),
    Flag("-t --time TIME", "time limit: 90s, 5m, 2h, MINUTES, HH:MM:SS or DAYS-HH", parse_time),
    Flag("-J --job-name NAME", "default: the program's name", key="name"),
    Flag("-w --nodelist LIST", "run on these nodes: a,b or n[1-4]", parse_nodelist),
    Flag("--exclusive", "share no node with another job"),
    Flag("-O --overcommit", "run even with more tasks than the cluster has CPUs"),
    Flag("-m --distribution HOW", "deal ranks to nodes by block (the default) or cyclic", one_of("block", "cyclic")),
    Flag("--routing HOW", "between its nodes: direct or debruijn (default: by size)", parse_routing),
    Flag("-D --chdir DIR", "working folder (default: this one)"),
    Flag("--env K=V", "add to the environment; may be repeated", parse_assignment),
    Flag("-o --output FILE", "write output to FILE; expands %j %A %a %t %x %N"),
    Flag("-e --error FILE", "the same for stderr (default: with -o)"),
    Flag("-a --array LIST", "one independent element for each index: 1-1000, 1-9:2, 1-1000%50"),
    Flag("--each-line FILE", "an array with one element for each line, which it gets in CPLANE_LINE"),
    Flag("-d --dependency WHEN:ID", "start only afterok, afternotok or afterany those jobs"),
    Flag("--retries N", "run again up to N times if it fails or is lost", whole_number(limits.MAX_RETRIES, 0)),
    Flag("--service", "restart it whenever it ends, until it is cancelled"),
    Flag("-H --hold", "do not start until `cplane release`"),
    Flag("--class NAME", "its scheduling class (default: normal)", key="job_class"),
    Flag("--reservation NAME", "run on the nodes of this reservation"),
    Flag("--keep-going", "a rank that fails does not end the others"),
)


class JobParser:
    def __init__(self, command: str, description: str, own_flags: Iterable[Flag] = ()) -> None:
        self._command = command
        self._description = description
        self._flags = (*JOB_FLAGS, *own_flags)
        self._by_name = {name: flag for flag in (*self._flags, Flag("--broker URL", "")) for name in flag.names}

    def parse(self, words: Sequence[str]) -> tuple[dict[str, Any], list[str], JobOptions]:
        """All flags by key, the first program, and the job's options."""
        given: dict[str, Any] = {}
        rest = list(reversed(words))
        while rest and rest[-1].startswith("-") and rest[-1] not in ("-", "--"):
            self._take_flag(rest, given)
        command, others = self._split_programs(rest[::-1])
        options = {key: value for key, value in given.items() if key in JobOptions.__optional_keys__}
        return given, command, cast(JobOptions, {**options, "also": others})

    def _take_flag(self, rest: list[str], given: dict[str, Any]) -> None:
        word = rest.pop()
        name, has_value, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        if name in ("-h", "--help"):
            self._print_help()
        flag = self._by_name.get(name) or self._fail(f"there is no flag {name[:40]}")
        if flag.placeholder is None:
            given[flag.key] = True
            if has_value and name.startswith("--"):
                self._fail(f"{name} takes no value")
            if has_value:
                rest.append(f"-{value}")
            return
        if not has_value and (not rest or rest[-1] in self._by_name):
            self._fail(f"{name} needs a value")
        converted = self._converted(name, flag.convert, value if has_value else rest.pop())
        given[flag.key] = {**given.get(flag.key, {}), **converted} if isinstance(converted, dict) else converted

    def _converted(self, name: str, convert: Callable[[str], Any], text: str) -> Any:
        try:
            return convert(text)
        except UsageError as error:
            self._fail(f"{name}: {error}")

    def _split_programs(self, words: list[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
        """`:` separates programs only where -n follows it, and never after `--`."""
        programs: list[tuple[int, list[str]]] = [(0, [])]
        literal, at = False, 0
        while at < len(words):
            word, following = words[at], words[at + 1] if at + 1 < len(words) else ""
            at += 1
            if word == ":" and not literal and (flag := re.fullmatch(r"-n([0-9]+)?|--ntasks(?:=(.*))?", following)):
                joined = flag[1] or flag[2]
                programs.append((self._converted(": -n", _task_count, joined or "".join(words[at + 1 : at + 2])), []))
                at += 1 if joined else 2
            elif word != "--" or literal or programs[-1][1]:
                programs[-1][1].append(word)
            literal = literal or word == "--"
        if not all(argv for _, argv in programs):
            self._fail("name a program to run")
        return programs[0][1], programs[1:]

    def _fail(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `cplane {self._command} --help`")

    def _print_help(self) -> NoReturn:
        from controlplane.cli.parsing import Parser

        usage = f"cplane {self._command} [options] [--] PROGRAM [ARG ...] [: -n K PROGRAM ...]"
        parser = Parser(self._command, self._description, usage)
        for flag in self._flags:
            kind: dict[str, Any] = {"metavar": flag.placeholder} if flag.placeholder else {"action": "store_true"}
            parser.add_argument(*flag.names, help=flag.help.replace("%", "%%"), **kind)
        parser.print_help()
        parser.exit()
