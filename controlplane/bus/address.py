"""Broker URLs, parsed once: kombu and pika read the same URL differently."""

import ssl
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from controlplane.errors import UsageError

_DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}
_FORM = "amqp://USER:PASSWORD@HOST:PORT/VHOST"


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
        return f"cannot reach the broker at {self}: {cause}; check that RabbitMQ is running and the address is right"

    def refused_login(self) -> str:
        return f"the broker at {self} refused the user name or password of {self.account!r}; check the broker URL"

    def refused_vhost(self) -> str:
        return f"the broker at {self} has no virtual host {self.vhost!r} that {self.account!r} may use"


def parse_address(url: str) -> BrokerAddress:
    # The URL is never echoed: it holds a password.
    try:
        parts = urlsplit(url)
        default_port = _DEFAULT_PORTS[parts.scheme]
        port = parts.port or default_port
        (parts.hostname or "").encode("idna")  # The resolver would raise this error later, as no OSError.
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
