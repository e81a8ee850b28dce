"""Command lines, and the channels that a FairMQ program's own options give it."""

import shlex
from collections.abc import Mapping

from controlplane.errors import UsageError
from controlplane.topology import fairmq_json
from controlplane.topology.channels import from_config
from controlplane.topology.source import PLACEHOLDER, Source, suggestion
from controlplane_schemas.events.definition import Channel, Program

_MAX_LINE_LENGTH = 256 * 1024  # shlex takes quadratic time over one long word.
_SHELL_WORDS = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"}
_ONE_VALUE = ("--mq-config", "--config-key")
_MANY_VALUES = ("--channel-config", "--dds-i", "--dds-i-n")
_PLUGIN = ("-P", "--plugin")


class Commands:
    def __init__(self, source: Source, variables: Mapping[str, str]) -> None:
        self._source = source
        self._variables = variables
        self._configurations: dict[str, dict[str, fairmq_json.Entry]] = {}

    def split(self, line: str, where: str) -> list[str]:
        if len(line) > _MAX_LINE_LENGTH:
            raise UsageError(f"{where}: the command is longer than the limit of {_MAX_LINE_LENGTH:,} characters")
        words = shlex.shlex(line.replace("\\\n", ""), posix=True)
        words.whitespace_split, words.commenters = True, ""
        words.whitespace += "\N{NO-BREAK SPACE}"  # Pasted from a web page, it would glue two words unseen.
        try:
            argv = list(words)
        except ValueError as error:
            raise UsageError(f"{where}: cannot split the command: {str(error).lower()}") from None
        if special := [word for word in argv if word in _SHELL_WORDS or word.startswith("$")]:
            self._note(where, f"no shell runs the command, so {special[0]!r:.60} is passed as it is; use sh -c '...'")
        if match := PLACEHOLDER.search(line):
            self._note(where, f"{match[0]} in the command has no value; pass --var {match[1]}=VALUE")
        return argv

    def adopt(
        self, program: Program, where: str, from_options: bool, file: str | None = None, key: str | None = None
    ) -> None:
        """Adds the channels of `file`, and if asked those of FairMQ's options, which then leave the command."""
        taken: dict[str, list[str]] = {}
        if from_options:
            program["argv"], taken = _take_options(program["argv"], where)
        file = file or taken.get("--mq-config", [None])[-1]
        groups = [from_config(word, where) for word in taken.get("--channel-config", [])] if not file else []
        if file:
            key = key or taken.get("--config-key", [None])[-1] or _device_id(program["argv"]) or program["name"]
            groups = [self._configured(file, key, where)]
            if "--channel-config" in taken:
                self._note(where, "--channel-config has no effect beside an mq-config file")
        names = {channel["name"] for channel in program["channels"]}
        for group in groups:
            if twice := sorted(names.intersection(channel["name"] for channel in group)):
                raise UsageError(f"{where}: the channel {twice[0]} is given twice")
            names.update(channel["name"] for channel in group)
            program["channels"] += group
        _add_picks(program["channels"], taken, where)

    def _configured(self, file: str, key: str, where: str) -> list[Channel]:
        if file not in self._configurations:
            try:
                source = Source(self._source.beside(file), self._source.notes)
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None
            source.fill(self._variables)
            self._configurations[file] = fairmq_json.entries(source)
        entries = self._configurations[file]
        if key not in entries:
            raise UsageError(
                f"{where}: {file} has no device with the id or key {key!r:.60}; {suggestion(key, entries)}"
            )
        return [channel.copy() for channel in entries[key].channels]

    def _note(self, where: str, text: str) -> None:
        self._source.notes.append(f"{where}: {text}")


def _take_options(argv: list[str], where: str) -> tuple[list[str], dict[str, list[str]]]:
    runs = [argv[:1]]
    for word in argv[1:]:
        if word.startswith("-"):
            runs.append([])
        runs[-1].append(word)
    kept, taken = runs[0], dict[str, list[str]]()
    for run in runs[1:]:
        flag, _, attached = ("-P", "", run[0][2:]) if run[0].startswith("-P") else run[0].partition("=")
        values = [attached, *run[1:]] if attached else run[1:]
        if flag in _PLUGIN and {"dds", "odc"}.intersection(values):
            others = [value for value in values if value not in ("dds", "odc")]
            kept += [flag, *others] if others else []
        elif flag in _ONE_VALUE or flag in _MANY_VALUES:
            if not values:
                raise UsageError(f"{where}: {flag} needs a value")
            used = 1 if flag in _ONE_VALUE else len(values)
            taken.setdefault(flag, []).extend(values[:used])
            kept += values[used:]
        else:
            kept += run
    return kept, taken


def _device_id(argv: list[str]) -> str | None:
    for word, following in zip(argv, [*argv[1:], None], strict=False):
        if word == "--id" or word.startswith("--id="):
            return word.partition("=")[2] or following
    return None


def _add_picks(channels: list[Channel], taken: Mapping[str, list[str]], where: str) -> None:
    by_name: dict[str, Channel] = {}
    for channel in channels:
        if channel["method"] == "connect" and not channel["address"]:
            by_name.setdefault(channel["name"], channel)
    for flag in ("--dds-i", "--dds-i-n"):
        for word in taken.get(flag, []):
            name, _, pick = word.partition(":")
            if name not in by_name or not pick:
                raise UsageError(
                    f"{where}: {flag} {word[:80]} must be CHANNEL:INDEX, for a channel that connects without an address"
                )
            if flag == "--dds-i":
                by_name[name]["pick_socket"] = pick
            else:
                by_name[name]["pick_binder"] = pick
