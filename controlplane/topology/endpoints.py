"""The fixed addresses of a channel."""

import re
from typing import NamedTuple

from controlplane.errors import UsageError

ANY_HOST = "*"
THIS_HOST = "localhost"
_SAME_HOSTS = {"0.0.0.0": ANY_HOST, "[::]": ANY_HOST, "127.0.0.1": THIS_HOST, "[::1]": THIS_HOST, "lo": THIS_HOST}
_ENDPOINT = re.compile(r"(tcp|verbs)://(\S+):([0-9]{1,5})|(ipc|inproc)://(.+)")


class Place(NamedTuple):
    """An endpoint, spelled so that those that meet are equal."""

    scheme: str
    host: str
    name: str


def split_address(address: str, method: str, where: str) -> tuple[list[str], list[str]]:
    """The endpoints to bind, and those to connect to."""
    bind: list[str] = []
    connect: list[str] = []
    for item in filter(None, map(str.strip, address.split(","))):
        binds = item[0] == "@" or (method == "bind" and item[0] not in "+>")
        scheme, separator, rest = (item[1:] if item[0] in "@+>" else item).partition("://")
        endpoint = scheme.lower() + separator + rest
        match = _ENDPOINT.fullmatch(endpoint)
        if not match or (match[3] and not 0 < int(match[3]) < 65536):
            raise UsageError(
                f"{where}: {item!r:.80} is not an address; write tcp://HOST:PORT, ipc://PATH or inproc://NAME, "
                "or leave it out to have one chosen"
            )
        if not binds and match[2] == ANY_HOST:
            raise UsageError(f"{where}: it cannot connect to {endpoint}; name a host, or leave the address out")
        (bind if binds else connect).append(endpoint)
    return bind, connect


def place_of(endpoint: str, device: str) -> Place:
    scheme, _, rest = endpoint.partition("://")
    if scheme in ("ipc", "inproc"):
        return Place(scheme, device if scheme == "inproc" else THIS_HOST, rest)
    host, _, port = rest.lower().rpartition(":")
    return Place(scheme, _SAME_HOSTS.get(host, host), str(int(port)))
