"""Our own topology format."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from controlplane.errors import UsageError
from controlplane.topology import channels
from controlplane.topology.commands import Commands
from controlplane.topology.source import (
    Source,
    choice,
    known_keys,
    refuse_placeholder,
    suggestion,
    table,
    text_of,
    truth,
    whole,
)
from controlplane_schemas import limits
from controlplane_schemas.events.definition import Channel, Definition, Family, Program
from controlplane_schemas.events.members import Kind

_PLACEMENT_KEYS = ("node", "per_node", "minimum")
_PROGRAM_KEYS = ("command", "kind", "channels", "properties", "env", "cpus", "expendable", "mq_config", "config_key")
_DEVICE_KEYS = (*_PROGRAM_KEYS, "count", *_PLACEMENT_KEYS)
_COLLECTION_KEYS = ("devices", "count", "local", *_PLACEMENT_KEYS)
_MAX_DEPTH = 16
_KEY_LINE = re.compile(r"""\s*+(?:\[\[?([^\[\]]++)\]|((?:[\w.\s-]|"[^"]*+"|'[^']*+')++)=)""")

_Keys = tuple[str, ...]


def read(source: Source, variables: Mapping[str, str]) -> Definition:
    return _Reader(source, variables).definition()


class _Reader:
    def __init__(self, source: Source, variables: Mapping[str, str]) -> None:
        self._source = source
        self._commands = Commands(source, variables)
        self._lines = _key_lines(source)

    def definition(self) -> Definition:
        document = self._table(_parse(self._source), ("name", "devices", "collections"), ())
        devices = self._section(document, "devices", _DEVICE_KEYS)
        if not devices:
            raise UsageError(f"{self._source.path}: it has no devices; add a [devices.NAME] table with a command")
        numbers = {name: number for number, name in enumerate(devices)}
        programs = [self._program(name, fields) for name, fields in devices.items()]
        collections = [
            self._collection(name, fields, devices, numbers, programs)
            for name, fields in self._section(document, "collections", _COLLECTION_KEYS).items()
        ]
        collected = {part["program"] for family in collections for part in family["parts"]}
        alone = [
            self._family(("devices", name), devices[name], number)
            for name, number in numbers.items()
            if number not in collected
        ]
        name = text_of(document.get("name", self._source.stem), self._where("name")).strip()
        if not 0 < len(name) <= limits.MAX_NAME_LENGTH:
            raise UsageError(f"{self._where('name')}: it must be 1 to {limits.MAX_NAME_LENGTH} characters")
        return {"name": name, "format": "toml", "programs": programs, "families": alone + collections}

    def _section(self, document: dict[str, Any], section: str, known: _Keys) -> dict[str, dict[str, Any]]:
        declared = table(document.get(section, {}), self._where(section))
        for name in declared:
            if not re.fullmatch(r"[^\s/\0]{1,200}", name):
                raise UsageError(f"{self._where(section, name)}: a name has 1 to 200 characters, with no space or /")
        return {name: self._table(fields, known, (section, name)) for name, fields in declared.items()}

    def _program(self, name: str, fields: dict[str, Any]) -> Program:
        def where(key: str) -> str:
            return self._where("devices", name, key)

        if "command" not in fields:
            raise UsageError(f"{self._where('devices', name)}: it needs a command")
        if isinstance(fields["command"], str):
            argv = self._commands.split(fields["command"], where("command"))
        elif isinstance(fields["command"], list):
            argv = [text_of(word, where("command")) for word in fields["command"]]
        else:
            raise UsageError(f"{where('command')}: expected a line in quotes, or a list of words")
        env = table(fields.get("env", {}), where("env"))
        program: Program = {
            "name": name,
            "origin": self._origin("devices", name),
            "kind": choice(fields.get("kind", "python"), get_args(Kind), "kind", where("kind")),
            "argv": argv,
            "env": {key: text_of(value, where("env")) for key, value in env.items()},
            "properties": dict(_flattened(fields.get("properties", {}), (), where("properties"))),
            "channels": list(self._channels(name, fields.get("channels", {}))),
            "cpus": whole(fields.get("cpus", 1), where("cpus"), 0, limits.MAX_CPUS),
            "expendable": truth(fields.get("expendable", False), where("expendable")),
        }
        file, key = (text_of(fields.get(each, ""), where(each)) for each in ("mq_config", "config_key"))
        self._commands.adopt(program, where("mq_config" if file else "command"), program["kind"] == "fairmq", file, key)
        return program

    def _channels(self, device: str, given: object) -> Iterator[Channel]:
        keys = ("devices", device, "channels")
        if isinstance(given, list):
            for text in given:
                yield from channels.from_config(text_of(text, self._where(*keys)), self._where(*keys))
            return
        for name, value in table(given, self._where(*keys)).items():
            where = f"{self._origin(*keys, name)}: {device}"
            for item in value if isinstance(value, list) and value else [value]:
                if not isinstance(item, str):
                    yield channels.from_fields(name, self._table(item, channels.FIELDS, (*keys, name)), where)
                elif "=" in item:
                    yield from channels.from_config(item, where, name)
                else:
                    yield channels.from_words(name, item, where)

    def _collection(
        self,
        name: str,
        fields: dict[str, Any],
        devices: dict[str, dict[str, Any]],
        numbers: dict[str, int],
        programs: list[Program],
    ) -> Family:
        family = self._family(("collections", name), fields, None)
        where = self._where("collections", name, "devices")
        for device in _names(fields.get("devices", []), where):
            if device not in devices:
                raise UsageError(f"{where}: there is no device {device!r:.60}; {suggestion(device, devices)}")
            for key in _PLACEMENT_KEYS:
                if key in devices[device]:
                    raise UsageError(f"{self._where('devices', device, key)}: set it on its collection, {name}")
            count = self._number(("devices", device), devices[device], "count", 1)
            family["parts"].append({"program": numbers[device], "count": count})
        where = self._where("collections", name, "local")
        family["local"] = _names(fields.get("local", []), where)
        links = sorted({each["link"] for part in family["parts"] for each in programs[part["program"]]["channels"]})
        for link in sorted(set(family["local"]).difference(links)):
            raise UsageError(f"{where}: none of its devices has the link {link!r:.60}; {suggestion(link, links)}")
        return family

    def _family(self, keys: _Keys, fields: dict[str, Any], program: int | None) -> Family:
        return {
            "path": keys[-1],
            "origin": self._origin(*keys),
            "count": self._number(keys, fields, "count", 0),
            "program": program,
            "parts": [],
            "local": [],
            "minimum": self._number(keys, fields, "minimum", 0),
            "per_node": self._number(keys, fields, "per_node", 1),
            "node": text_of(fields["node"], self._where(*keys, "node")) if "node" in fields else None,
        }

    def _number(self, keys: _Keys, fields: dict[str, Any], key: str, lowest: int) -> int | None:
        return whole(fields[key], self._where(*keys, key), lowest) if key in fields else None

    def _table(self, value: object, known: _Keys, keys: _Keys) -> dict[str, Any]:
        for key in table(value, self._where(*keys)):
            choice(key, known, "key", ": ".join(filter(None, (self._origin(*keys, key), ".".join(keys)))))
        return known_keys(value, known, self._where(*keys))

    def _origin(self, *keys: str) -> str:
        plain = tuple(key.lower() for key in keys)
        lines = (self._lines.get(plain[:length]) for length in range(len(plain), 0, -1))
        return self._source.at(next(filter(None, lines), None))

    def _where(self, *keys: str) -> str:
        return f"{self._origin(*keys)}: {'.'.join(keys)[:300]}" if keys else self._source.path


def _parse(source: Source) -> dict[str, Any]:
    try:
        document = tomllib.loads(source.text)
        repr(document)  # A hexadecimal number can be too long for Python to put in a message.
        return document
    except RecursionError:
        raise UsageError(f"{source.path}: it is nested too deeply") from None
    except ValueError as error:
        match = re.fullmatch(r"(.*) \(at line (\d+), (column \d+)\)", str(error), re.DOTALL)
        if not match:
            raise UsageError(f"{source.path}: not valid TOML: {error}") from None
        line = int(match[2])
        refuse_placeholder(source.text.split("\n")[line - 1], source.at(line))
        raise UsageError(f"{source.at(line)}: not valid TOML: {match[1]} at {match[3]}") from None


def _key_lines(source: Source) -> dict[_Keys, int]:
    """Where each key first appears, in lower case. tomllib keeps no positions, and this is only for messages."""
    lines: dict[_Keys, int] = {}
    section: _Keys = ()
    for number, line in enumerate(source.text.split("\n"), 1):
        if match := _KEY_LINE.match(line):
            keys = tuple(part.strip(" \t\"'").lower() for part in (match[1] or match[2]).split("."))
            if len(keys) > _MAX_DEPTH:  # tomllib takes quadratic time over these.
                raise UsageError(f"{source.at(number)}: a key has more than {_MAX_DEPTH} parts")
            section, keys = (keys, keys) if match[1] else (section, section + keys)
            for length in range(1, len(keys) + 1):
                lines.setdefault(keys[:length], number)
    return lines


def _flattened(value: object, keys: _Keys, where: str) -> Iterator[tuple[str, str]]:
    """TOML reads a property with dots in its name as tables."""
    if len(keys) > _MAX_DEPTH:
        raise UsageError(f"{where}: it is nested too deeply")
    for key, item in table(value, where).items():
        if isinstance(item, dict):
            yield from _flattened(item, (*keys, key), where)
        else:
            yield ".".join((*keys, key)), text_of(item, f"{where}.{key[:60]}")


def _names(value: object, where: str) -> list[str]:
    return [text_of(item, where) for item in (value if isinstance(value, list) else [value])]
