"""The flags that describe a job."""

from collections.abc import Iterable, Sequence
from typing import NoReturn, cast

from controlplane.client.spec import JobOptions
from controlplane_schemas import limits
from controlplane_schemas.flags import LABEL as LABEL
from controlplane_schemas.flags import TASK_FLAGS, FlagReader, Given
from controlplane_schemas.flags import Flag as Flag
from controlplane_schemas.units import whole_number

JOB_FLAGS = (
    *TASK_FLAGS,
    Flag("-C --constraint LABELS", "only nodes with these labels: ssd, gpu=a100, a&b, a|b"),
    Flag("-a --array LIST", "one independent element for each index: 1-1000, 1-9:2, 1-1000%50"),
    Flag("--each-line FILE", "an array with one element for each line, which it gets in CPLANE_LINE"),
    Flag("-d --dependency WHEN:ID", "start only afterok, afternotok or afterany those jobs"),
    Flag("--retries N", "run again up to N times if it fails or is lost", whole_number(limits.MAX_RETRIES, 0)),
    Flag("--service", "restart it whenever it ends, until it is cancelled"),
    Flag("-H --hold", "do not start until `cplane release`"),
    Flag("--class NAME", "its scheduling class (default: normal)", key="job_class"),
    Flag("--reservation NAME", "run on the nodes of this reservation"),
)


def job_options(given: Given) -> JobOptions:
    return cast(JobOptions, {key: value for key, value in given.items() if key in JobOptions.__optional_keys__})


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
