"""Reads a job from a command line, and prints the help for that."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from controlplane.client.spec import JobOptions, job_options
from controlplane_schemas.flags import JOB_FLAGS as JOB_FLAGS
from controlplane_schemas.flags import LABEL as LABEL
from controlplane_schemas.flags import Flag as Flag
from controlplane_schemas.flags import FlagReader, Given


class JobParser(FlagReader):
    operands = "[--] PROGRAM [ARG ...] [: -n K PROGRAM ...]"

    def __init__(
        self, command: str, description: str, own_flags: Iterable[Flag] = (), abbreviations: bool = False
    ) -> None:
        super().__init__(f"cplane {command}", (*JOB_FLAGS, *own_flags, Flag("--broker URL", "")), abbreviations)
        self._command = command
        self._description = description

    def parse(self, words: Sequence[str]) -> tuple[Given, list[str], JobOptions]:
        """All flags by key, the first program, and the job's options."""
        given, rest = self.read(words)
        command, others = self.split_programs(rest)
        return given, command, {**job_options(given), "also": others}

    def show_help(self) -> NoReturn:
        from controlplane.cli.parsing import Parser

        parser = Parser(self._command, self._description, f"{self.command} [options] {self.operands}")
        for flag in self.flags:
            kind: Given = {"metavar": flag.placeholder} if flag.placeholder else {"action": "store_true"}
            parser.add_argument(*flag.names, help=flag.help.replace("%", "%%"), **kind)
        parser.print_help()
        parser.exit()
