"""Channels as files spell them: tables of fields, a few words, or FairMQ's --channel-config."""

from collections.abc import Mapping
from typing import Any, get_args

from controlplane.errors import UsageError
from controlplane.topology.checks import OPTIONS
from controlplane.topology.source import choice, known_keys, text_of, truth, whole
from controlplane_schemas import limits
from controlplane_schemas.events.definition import Channel, Method, Wiring
from controlplane_schemas.events.members import SocketType

SOCKET_FIELDS = ("type", "method", "address", *OPTIONS)
FIELDS = (*SOCKET_FIELDS, "count", "numSockets", "link", "wiring")


def from_fields(name: str, fields: Mapping[str, Any], where: str) -> Channel:
    """`fields` has only keys of FIELDS."""
    where = f"{where}: channel {name[:64]}"
    for key, example in (("type", "push"), ("method", "bind")):
        if key not in fields:
            raise UsageError(f"{where}: it needs a {key}, such as {example}")
    if "count" in fields and "numSockets" in fields:
        raise UsageError(f"{where}: give count or numSockets, not both")
    given = fields.get("address", "")
    address = ",".join(text_of(each, where).strip() for each in (given if isinstance(given, list) else [given]))
    texts = {key: text_of(fields[key], f"{where}: {key}") for key in OPTIONS if key in fields}
    options = {key: text.strip().lower().removesuffix(".0") for key, text in texts.items()}
    if "autoBind" in options:
        options["autoBind"] = str(truth(options["autoBind"], f"{where}: autoBind")).lower()
    if options.get("transport") == "default":
        del options["transport"]
    return {
        "name": name,
        "type": choice(fields["type"], get_args(SocketType), "socket type", where),
        "method": choice(fields["method"], get_args(Method), "method", where),
        "address": "" if address == "unspecified" else address,
        "count": socket_count(fields, where) or whole(fields.get("count", 1), f"{where}: count", 1, limits.MAX_SOCKETS),
        "link": text_of(fields.get("link", name), where).strip(),
        "wiring": choice(fields.get("wiring", "all"), get_args(Wiring), "wiring", where),
        "options": options,
    }


def socket_count(fields: Mapping[str, Any], where: str) -> int:
    """0 if it is not given, as in FairMQ."""
    return whole(fields.get("numSockets", 0), f"{where}: numSockets", 0, limits.MAX_SOCKETS)


def from_words(name: str, text: str, where: str) -> Channel:
    """From `push bind`, in either order, and perhaps an address."""
    fields: dict[str, str] = {}
    for word in text.split():
        if "://" in word:
            key = "address"
        else:
            word = choice(word.strip(","), get_args(SocketType) + get_args(Method), "socket type or method", where)
            key = "method" if word in get_args(Method) else "type"
        if key in fields:
            raise UsageError(f"{where}: channel {name[:64]}: its {key} is given twice")
        fields[key] = word
    return from_fields(name, fields, where)


def from_config(text: str, where: str, name: str | None = None) -> list[Channel]:
    """From `name=data,type=push,...` or `data:type=push,...`. Each address is one sub-channel."""
    pairs: dict[str, str] = {}
    addresses: list[str] = []
    head, colon, rest = text.partition(":")
    for item in filter(str.strip, (f"name={head},{rest}" if colon and "=" not in head else text).split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise UsageError(f"{where}: {item!r:.60} in a channel's configuration is not KEY=VALUE")
        if key.lower() == "address":
            addresses.append(value)
        elif pairs.setdefault(key, value) != value:
            raise UsageError(f"{where}: {key!r:.60} is given twice in a channel's configuration")
    fields = known_keys(pairs, ("name", *FIELDS), where)
    own = fields.pop("name", name)
    if own is None:
        raise UsageError(f"{where}: the channel {text!r:.60} needs a name=NAME")
    if name not in (None, own):
        raise UsageError(f"{where}: channel {name} calls itself {own!r:.64}; leave name= out")
    count = fields.pop("numSockets", fields.pop("count", None)) if len(addresses) > 1 else None
    if count is not None and whole(count, f"{where}: numSockets") != len(addresses):
        raise UsageError(f"{where}: channel {own[:64]} has {len(addresses)} addresses for {count} sub-channels")
    return [from_fields(own, {**fields, "address": address}, where) for address in addresses or [""]]
