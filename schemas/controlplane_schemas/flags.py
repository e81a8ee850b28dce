"""Reads flags as getopt does, for command lines, `#SBATCH` directives and steps alike.

argparse would look for flags among the program's own arguments, and it takes a tenth of a short job's time to load.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from controlplane_schemas import limits
from controlplane_schemas.errors import UsageError
from controlplane_schemas.units import (
    one_of,
    parse_assignment,
    parse_gres,
    parse_nodelist,
    parse_routing,
    parse_size,
    parse_time,
    parse_warning,
    whole_number,
)

task_count = whole_number(limits.MAX_TASKS)
node_count = whole_number(limits.MAX_NODES)
cpu_count = whole_number(limits.MAX_CPUS)
gpu_count = whole_number(limits.MAX_GPUS, 0)
Given = dict[str, Any]
"""Flags' values, by key."""


class Flag:
    def __init__(self, spelling: str, help: str, convert: Callable[[str], Any] = str, key: str | None = None) -> None:
        """`spelling` is as in the help: the names, then the value's placeholder, in brackets if it is optional."""
        self.names = spelling.split()
        self.placeholder = None if self.names[-1].startswith("-") else self.names.pop()
        self.help = help
        self.convert = convert
        self.key = key or self.names[-1].lstrip("-").replace("-", "_")


LABEL = Flag("-l --label", "begin each line with its rank, and in an array its index")
PTY = Flag("--pty", "give rank 0 a terminal: `cplane run --pty bash`")
OVERLAP = Flag("--overlap", "inside a job: share CPUs and GPUs with other steps, instead of waiting for them")
TASK_FLAGS = (
    Flag("-n --ntasks N", "how many tasks (default: one on each node)", task_count),
    Flag("-N --nodes N", "spread them over exactly this many nodes", node_count),
    Flag("--ntasks-per-node N", "at most this many on each node", task_count),
    Flag("-c --cpus-per-task N", "CPUs for each task (default: 1)", cpu_count),
    Flag("--mem SIZE", "memory on each node: 512M, 1.5G; a job that passes it is killed", parse_size),
    Flag("--mem-per-task SIZE", "the same for each task", parse_size),
    Flag("--mem-per-cpu SIZE", "the same for each of a task's CPUs", parse_size),
    Flag("-G --gpus N", "GPUs for the whole job", gpu_count),
    Flag("--gpus-per-node N", "GPUs on each node", gpu_count),
    Flag("--gpus-per-task N", "GPUs for each task, which sees only its own", gpu_count),
    Flag("--gres gpu:N", "the same as --gpus-per-node", parse_gres, key="gpus_per_node"),
    Flag("-t --time TIME", "time limit: 90s, 5m, 2h, MINUTES, HH:MM:SS or DAYS-HH", parse_time),
    Flag("--signal SIG@SECONDS", "send this that long before the time limit; B:SIG for a script alone", parse_warning),
    Flag("-J --job-name NAME", "default: the program's name", key="name"),
    Flag("-w --nodelist LIST", "run on these nodes: a,b or n[1-4]", parse_nodelist),
    Flag("-x --exclude LIST", "do not run on these nodes", parse_nodelist),
    Flag("--exclusive", "share no node with another job"),
    Flag("-O --overcommit", "run even with more tasks than the cluster has CPUs"),
    Flag("-m --distribution HOW", "deal ranks to nodes by block (the default) or cyclic", one_of("block", "cyclic")),
    Flag("--routing HOW", "between its nodes: direct or debruijn (default: by size)", parse_routing),
    Flag("-D --chdir DIR", "working folder (default: this one)"),
    Flag("--env K=V", "add to the environment; may be repeated", parse_assignment),
    Flag("-o --output FILE", "write output to FILE; expands %j %A %a %t %x %N"),
    Flag("-e --error FILE", "the same for stderr (default: with -o)"),
    Flag("--keep-going", "a rank that fails does not end the others"),
)
"""Those that a job and a step have in common."""
JOB_FLAGS = (
    *TASK_FLAGS,
    Flag("-C --constraint LABELS", "only nodes with these labels: ssd, gpu=a100, a&b, a|b"),
    Flag("-a --array LIST", "one independent element for each index: 1-1000, 1-9:2, 1-1000%50"),
    Flag("--each-line FILE", "an array with one element for each line, which it gets in CPLANE_LINE"),
    Flag("-d --dependency WHEN:ID", "start only afterok, afternotok or afterany those jobs"),
    Flag("--retries N", "run again up to N times if it fails or is lost", whole_number(limits.MAX_RETRIES, 0)),
    Flag("--service", "restart it whenever it ends, until it is cancelled"),
    Flag("-H --hold", "do not start until `cplane release`"),
    Flag("-p --partition NAME", "a class, or a label that its nodes must have"),
    Flag("--class NAME", "its scheduling class (default: normal)", key="job_class"),
    Flag("--reservation NAME", "run on the nodes of this reservation"),
)


class FlagReader(ABC):
    def __init__(self, command: str, flags: Iterable[Flag], abbreviations: bool = False) -> None:
        """A flag replaces any earlier one of the same name. With `abbreviations`, a long name's beginning will do."""
        self.command = command
        self._by_name = {name: flag for flag in flags for name in flag.names}
        self._abbreviations = abbreviations

    @property
    def flags(self) -> list[Flag]:
        """Those that the help lists."""
        return [flag for flag in dict.fromkeys(self._by_name.values()) if flag.help]

    def read(self, words: Sequence[str]) -> tuple[Given, list[str]]:
        """The leading flags, and the words from the first that is none."""
        given: Given = {}
        rest = list(reversed(words))
        while rest and rest[-1].startswith("-") and rest[-1] not in ("-", "--"):
            self.take_flag(rest, given)
        return given, rest[::-1]

    def take_flag(self, rest: list[str], given: Given) -> None:
        """From the end of `rest`."""
        word = rest.pop()
        if word == "-np":
            self.fail("write -n for -np")
        is_long = word.startswith("--")
        name, has_value, value = word.partition("=") if is_long else (word[:2], word[2:], word[2:])
        flag = self._by_name.get(name) or self._find(name)
        if flag.placeholder is None or (flag.placeholder[0] + flag.placeholder[-1] == "[]" and not has_value):
            given[flag.key] = True
            if has_value and is_long:
                self.fail(f"{name} takes no value")
            if has_value:
                rest.append(f"-{value}")
            return
        if not has_value and (not rest or rest[-1] in self._by_name):
            self.fail(f"{name} needs a value")
        converted = self.converted(name, flag.convert, value if has_value else rest.pop())
        given[flag.key] = {**given.get(flag.key, {}), **converted} if flag.key == "env" else converted

    def _find(self, name: str) -> Flag:
        if name in ("-h", "--help"):
            self.show_help()
        may_be_short = self._abbreviations and len(name) > 2
        found = {flag: full for full, flag in self._by_name.items() if may_be_short and full.startswith(name)}
        if len(found) > 1:
            self.fail(f"{name} could be {' or '.join(sorted(found.values())[:4])}")
        return next(iter(found), None) or self._unknown(name)

    def _unknown(self, name: str) -> NoReturn:
        from controlplane_schemas.spelling import did_you_mean

        guess = did_you_mean(name, self._by_name) if name.startswith("--") else ""
        self.fail(f"there is no flag {name[:40]}; {guess}".rstrip("; "))

    def converted(self, name: str, convert: Callable[[str], Any], text: str) -> Any:
        try:
            return convert(text)
        except UsageError as error:
            self.fail(f"{name}: {error}")

    def split_programs(self, words: list[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
        """The first program, and the others with their tasks. `:` separates only before -n, and never after `--`."""
        programs: list[tuple[int, list[str]]] = [(0, [])]
        literal, at = False, 0
        while at < len(words):
            word, following = words[at], words[at + 1] if at + 1 < len(words) else ""
            at += 1
            if word == ":" and not literal and (flag := re.fullmatch(r"-n([0-9]+)?|--ntasks(?:=(.*))?", following)):
                joined = flag[1] or flag[2]
                programs.append((self.converted(": -n", task_count, joined or "".join(words[at + 1 : at + 2])), []))
                at += 1 if joined else 2
            elif word != "--" or literal or programs[-1][1]:
                programs[-1][1].append(word)
            literal = literal or word == "--"
        if not all(argv for _, argv in programs):
            self.fail("name a program to run")
        return programs[0][1], programs[1:]

    def fail(self, message: str) -> NoReturn:
        raise UsageError(message if message.endswith("?") else f"{message}; see `{self.command} --help`")

    @abstractmethod
    def show_help(self) -> NoReturn: ...


def check_one_way_for_memory(given: Iterable[str]) -> None:
    """`given` are the keys of the flags that have a value."""
    ways = sorted({"mem", "mem_per_task", "mem_per_cpu", "mem_per_gpu"}.intersection(given))
    if len(ways) > 1:
        raise UsageError(f"ask for memory in one way, not with both --{ways[0]} and --{ways[1]}".replace("_", "-"))
