"""Chooses the line that leads to the cluster."""

import os
from collections.abc import Callable
from functools import cache, partial

from controlplane.bus.line import Line
from controlplane.bus.socket_line import SocketLine
from controlplane.client import embedded
from controlplane.client.session import Session
from controlplane.settings import Settings


def new_session(settings: Settings, notify: Callable[[str], None]) -> Session:
    opener = cache(partial(_opener, settings.broker, notify))  # One for the session: it knows which node failed last.
    return Session(lambda: opener()(), settings.patience, notify)


def as_onlooker(settings: Settings) -> Settings:
    """With these the embedded cluster is used but never started: after `local stop`, it must stay stopped."""
    return settings if settings.broker or "CPLANE_TASK" in os.environ else settings._replace(broker=embedded.address())


def _opener(broker: str | None, notify: Callable[[str], None]) -> Callable[[], Line]:
    if broker is None and "CPLANE_TASK" in os.environ:
        from controlplane_schemas.names import relay_address

        return partial(SocketLine, relay_address(os.environ["CPLANE_TASK"].partition(".")[0]))
    if broker is None:
        return partial(embedded.connect_or_start, notify)
    if broker.startswith("unix:"):
        return partial(SocketLine, broker.removeprefix("unix:"))
    from controlplane.bus.address import parse_addresses
    from controlplane.bus.rotation import Rotation

    rotation = Rotation(parse_addresses(broker))
    from controlplane.bus.kombu_line import KombuLine

    return partial(KombuLine.open_any, rotation)
