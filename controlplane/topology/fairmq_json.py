"""FairMQ's JSON configuration: the channels of some devices, and no programs."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from controlplane.errors import UsageError
from controlplane.topology.channels import SOCKET_FIELDS, from_fields, socket_count
from controlplane.topology.source import Source, known_keys, refuse_placeholder, table, text_of
from controlplane_schemas.events.definition import Channel, Definition


class Entry(NamedTuple):
    origin: str
    channels: list[Channel]


class _Object(dict[str, Any]):
    line = 1


def read(source: Source) -> Definition:
    definition: Definition = {"name": source.stem, "format": "fairmq", "programs": [], "families": []}
    for number, (name, (origin, channels)) in enumerate(entries(source).items()):
        definition["programs"].append(
            {
                "name": name,
                "origin": origin,
                "kind": "fairmq",
                "argv": [name],
                "env": {},
                "properties": {},
                "channels": channels,
                "cpus": 1,
                "expendable": False,
            }
        )
        definition["families"].append(
            {
                "path": name,
                "origin": origin,
                "count": None,
                "program": number,
                "parts": [],
                "local": [],
                "minimum": None,
                "per_node": None,
                "node": None,
            }
        )
    return definition


def entries(source: Source) -> dict[str, Entry]:
    """By each device's key, or else its id."""
    document = table(_parse(source), source.path)
    sections = [value for key, value in document.items() if key.strip().lower() == "fairmqoptions"]
    if len(sections) != 1:
        raise UsageError(f"{source.path}: a FairMQ configuration has one fairMQOptions, with a list of devices")
    found: dict[str, Entry] = {}
    for item in _items(*_fields(source, sections[0], ("devices",), source.path), "devices"):
        device, where = _fields(source, item, ("id", "key", "channels"), source.path)
        name = text_of(device.get("key", device.get("id", "")), where).strip()
        if not name:
            raise UsageError(f"{where}: a device needs an id or a key")
        if name in found:
            raise UsageError(f"{where}: the device {name!r:.60} is given twice")
        channels: dict[str, list[Channel]] = {}
        for channel in _items(device, where, "channels"):
            sockets = _sub_channels(source, channel, where)
            if channels.setdefault(sockets[0]["name"], sockets) is not sockets:
                raise UsageError(f"{where}: the channel {sockets[0]['name']!r:.64} is given twice")
        found[name] = Entry(where, [socket for sockets in channels.values() for socket in sockets])
    return found


def _sub_channels(source: Source, item: object, outer: str) -> list[Channel]:
    shared, where = _fields(source, item, ("name", "numSockets", "sockets", *SOCKET_FIELDS), outer)
    if "name" not in shared:
        raise UsageError(f"{where}: a channel needs a name")
    name, sockets = text_of(shared["name"], where).strip(), _items(shared, where, "sockets")
    if sockets and socket_count(shared, where):
        source.notes.append(f"{where}: the sockets of channel {name} have no effect, because it has numSockets")
        sockets = []
    own = [_fields(source, socket, SOCKET_FIELDS, where) for socket in sockets]
    return [from_fields(name, shared | fields, place) for fields, place in own or [({}, where)]]


def _fields(source: Source, item: object, known: tuple[str, ...], outer: str) -> tuple[dict[str, Any], str]:
    where = source.at(item.line) if isinstance(item, _Object) else outer
    # JSON has no comments, so people write them as "_comment".
    given = {key: value for key, value in table(item, where).items() if key[:1] != "_" and value is not None}
    return known_keys(given, known, where), where


def _items(fields: dict[str, Any], where: str, key: str) -> list[Any]:
    items = fields.get(key, [])
    if not isinstance(items, list):
        raise UsageError(f"{where}: {key} must be a list, in [ ]")
    return items


def _parse(source: Source) -> Any:
    def make(pairs: list[tuple[str, Any]]) -> _Object:
        made = _Object(pairs)
        made.line = next(lines)
        if len({key for key, _ in pairs if key[:1] != "_"}) < sum(key[:1] != "_" for key, _ in pairs):
            raise UsageError(f"{source.at(made.line)}: the object that starts here has a key twice")
        return made

    lines = _opening_lines(source.text)
    try:
        return json.loads(source.text, object_pairs_hook=make, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        refuse_placeholder(source.text.split("\n")[error.lineno - 1], source.at(error.lineno))
        raise UsageError(f"{source.at(error.lineno)}: not valid JSON: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise UsageError(f"{source.path}: it is nested too deeply") from None


def _opening_lines(text: str) -> Iterator[int]:
    """The line on which each object opens, in the order in which they close: `json` keeps no positions."""
    line, opened = 1, []
    for token in re.finditer(r'"(?:[^"\\]++|\\.)*+"|[{}\n]', text):
        if token[0] == "\n":
            line += 1
        elif token[0] == "{":
            opened.append(line)
        elif token[0] == "}":
            yield opened.pop()
