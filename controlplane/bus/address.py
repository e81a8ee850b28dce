"""Broker URLs, parsed once: kombu and pika read the same URL differently."""

import re
import ssl
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from controlplane.errors import UsageError

_DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}
_FORM = "amqp://USER:PASSWORD@HOST:PORT[,HOST:PORT]/VHOST"
_BETWEEN_URLS = re.compile(r"[;,]\s*(?=amqps?://)", re.IGNORECASE)
_AROUND_HOSTS = re.compile(r"([^/]*//(?:[^/?#]*@)?)([^/?#]*)(.*)", re.DOTALL)


class BrokerAddress(NamedTuple):
    host: str
    port: int
    account: str
    password: str
    vhost: str
    tls: bool
    ca_file: str | None

    def __repr__(self) -> str:
        """Without the password, so that it can go in any message."""
        return f"{self.host}:{self.port}"

    def tls_context(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise UsageError(f"cannot load the broker's cacertfile {self.ca_file}: {error}") from None

    def unreachable(self, cause: object) -> str:
        return f"cannot reach the broker at {self}: {cause}"

    def refused_login(self) -> str:
        return f"the broker at {self} refused the user name or password of {self.account!r}; check the broker URL"

    def refused_vhost(self) -> str:
        return f"the broker at {self} has no virtual host {self.vhost!r} that {self.account!r} may use"


def parse_addresses(text: str) -> list[BrokerAddress]:
    """The nodes of one broker: several hosts in a URL, several URLs, or both."""
    addresses: list[BrokerAddress] = []
    for url in _BETWEEN_URLS.split(text.strip().rstrip(";,")):
        match = _AROUND_HOSTS.fullmatch(url.strip())
        before, hosts, after = match.groups() if match else ("", "", "")
        addresses += (_parse_one(f"{before}{host.strip()}{after}") for host in re.split("[;,]", hosts))
    if len({(address.account, address.vhost) for address in addresses}) > 1:
        raise UsageError("each of the broker's URLs must name the same account and the same virtual host")
    return list(dict.fromkeys(addresses))


def parse_address(url: str) -> BrokerAddress:
    """The first, if there are several."""
    return parse_addresses(url)[0]


def _parse_one(url: str) -> BrokerAddress:
    # The URL is never echoed: it holds a password.
    try:
        parts = urlsplit(url)
        default_port = _DEFAULT_PORTS[parts.scheme]
        port = parts.port or default_port
        (parts.hostname or "").encode("idna")  # The resolver would raise this error later, as no OSError.
        if parts.netloc.endswith(":"):  # As when unix:PATH is one of a list.
            raise ValueError
    except (ValueError, KeyError):
        parts = None
    if parts is None or not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
        raise UsageError(f"the broker must be {_FORM}, amqps://... or unix:PATH; percent-encode / ? # in a password")
    options = parse_qs(parts.query, keep_blank_values=True)
    if options.keys() - {"cacertfile"}:
        raise UsageError("the only option that a broker URL takes is ?cacertfile=PATH")
    return BrokerAddress(
        host=parts.hostname,
        port=port,
        account=unquote(parts.username or "guest"),
        password=unquote("guest" if parts.password is None else parts.password),
        vhost=unquote(parts.path[1:]) or "/",
        tls=parts.scheme == "amqps",
        ca_file=options.get("cacertfile", [""])[-1] or None,
    )
