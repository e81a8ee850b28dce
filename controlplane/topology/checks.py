"""What can be found wrong with a definition before it is expanded."""

import re
from typing import Any

from marshmallow import ValidationError

from controlplane.errors import UsageError
from controlplane_schemas import limits
from controlplane_schemas.events.definition import Channel, Definition, Family, Program
from controlplane_schemas.validation import schema_for

_NATURAL = (r"[0-9]{1,9}", "a whole number")
_TIMEOUT = (r"-1|[0-9]{1,9}", "a whole number, or -1")
_PORT = (r"[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]", "a port number")
OPTIONS = {
    "transport": ("zeromq|shmem", "zeromq or shmem"),
    "sndBufSize": _NATURAL,
    "rcvBufSize": _NATURAL,
    "sndKernelSize": _NATURAL,
    "rcvKernelSize": _NATURAL,
    "sndTimeoutMs": _TIMEOUT,
    "rcvTimeoutMs": _TIMEOUT,
    "linger": _TIMEOUT,
    "rateLogging": _NATURAL,
    "portRangeMin": _PORT,
    "portRangeMax": _PORT,
    "autoBind": ("true|false", "true or false"),
}
_UNSENDABLE = re.compile(r"[\0\ud800-\udfff]")


def at(origin: str, subject: str) -> str:
    return f"{origin}: {subject}" if origin else subject


def well_formed(definition: Definition) -> Definition:
    """`definition` without unknown fields, if its schema accepts it."""
    try:
        loaded: Definition = schema_for(Definition).load(definition)
    except ValidationError as error:
        raise UsageError(_first_fault(definition, error.messages)) from None
    return loaded


def _first_fault(value: Any, messages: Any) -> str:
    origin, field = "", "the topology"
    while isinstance(messages, dict):
        key, messages = next(iter(messages.items()))
        if isinstance(value, dict):
            origin, field, value = value.get("origin", origin), key, value.get(key)
        elif isinstance(value, list) and isinstance(key, int):
            value = value[key]
    return at(str(origin)[:512], f"{field} {value!r:.60}: {' '.join(messages).rstrip('.')}")


def check_program(program: Program) -> None:
    fault = _program_fault(program) or _channels_fault(program)
    if fault:
        raise UsageError(f"{at(program['origin'], program['name'])}: {fault}")


def _program_fault(program: Program) -> str | None:
    argv, env, properties = program["argv"], program["env"], program["properties"]
    if not argv or not argv[0].strip():
        return "its command is empty"
    if sum(map(len, argv)) + len(argv) > limits.MAX_COMMAND_BYTES:
        return f"its command is longer than the limit of {limits.MAX_COMMAND_BYTES:,} bytes"
    for name in env:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            return f"{name!r:.60} cannot name an environment variable; use letters, digits and _"
    for name in properties:
        if not (isinstance(name, str) and 0 < len(name) <= limits.MAX_KEY_LENGTH):
            return f"a property's name must be 1 to {limits.MAX_KEY_LENGTH:,} characters"
    texts = {
        "name": [program["name"]],
        "command": argv,
        "environment": env.values(),
        "property": [*properties, *properties.values()],
        "address": [channel["address"] for channel in program["channels"]],
    }
    for what, values in texts.items():
        if _UNSENDABLE.search("".join(values)):
            return f"its {what} holds a NUL character, or one that is not valid Unicode"
    return None


def _channels_fault(program: Program) -> str | None:
    if program["channels"] and program["kind"] == "process":
        return "a plain process has no channels; remove them, or make its kind python or fairmq"
    first: dict[str, Channel] = {}
    for channel in program["channels"]:
        fault = _options_fault(channel["options"]) or _wiring_fault(channel, first.get(channel["name"]))
        if channel["options"].get("transport") == "shmem" and program["kind"] != "fairmq":
            fault = "only FairMQ programs have the shmem transport"
        if fault:
            return f"channel {channel['name']}: {fault}"
        first.setdefault(channel["name"], channel)
    return None


def _options_fault(options: dict[str, str]) -> str | None:
    for name, value in options.items():
        if name not in OPTIONS:
            return f"unknown option {name!r:.60}"
        pattern, rule = OPTIONS[name]
        if not re.fullmatch(pattern, value):
            return f"{name} must be {rule}, not {value!r:.60}"
    if int(options.get("portRangeMin", 0)) > int(options.get("portRangeMax", 65535)):
        return "portRangeMin is above portRangeMax"
    return None


def _wiring_fault(channel: Channel, earlier: Channel | None) -> str | None:
    if channel["wiring"] == "each" and (earlier or channel["count"] != 1 or channel["address"]):
        return 'wiring "each" makes its own sub-channels, so it takes no count, address or list'
    if channel["wiring"] == "instance" and channel["method"] == "connect" and channel["address"]:
        return 'wiring "instance" looks its peer up, so it takes no address'
    if earlier and (earlier["link"], earlier["wiring"]) != (channel["link"], channel["wiring"]):
        return "its sub-channels must have the same link and wiring"
    return None


def instances_of(family: Family) -> int:
    return 1 if family["count"] is None else family["count"]


def check_family(family: Family, programs: int) -> None:
    fault = _family_fault(family, programs)
    if fault:
        raise UsageError(f"{at(family['origin'], family['path'])}: {fault}")


def _family_fault(family: Family, programs: int) -> str | None:
    if (family["program"] is None) != bool(family["parts"]):
        return "a collection needs at least one device, and has no program of its own"
    if max([family["program"] or 0, *(part["program"] for part in family["parts"])]) >= programs:
        return "it names a program that is not declared"
    if any(part["count"] == 0 for part in family["parts"]):
        return "a device in a collection needs a count of at least 1"
    if _UNSENDABLE.search(family["path"] + (family["node"] or "")):
        return "its path or node holds a NUL character, or one that is not valid Unicode"
    count = instances_of(family)
    if (family["minimum"] or 0) > count:
        return f"its minimum of {family['minimum']:,} is more than its {count:,} instances"
    try:
        re.compile(family["node"] or "")
    except (re.error, OverflowError, RecursionError) as error:
        return f"node {family['node']!r:.60} is not a regular expression: {error}"
    return None
