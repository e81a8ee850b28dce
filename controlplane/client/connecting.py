"""Chooses the line that leads to the cluster."""

import os
from collections.abc import Callable
from functools import partial

from controlplane.bus.line import Line
from controlplane.bus.socket_line import SocketLine
from controlplane.client import embedded
from controlplane.client.session import Session
from controlplane.errors import UsageError
from controlplane.settings import Settings


def new_session(settings: Settings, notify: Callable[[str], None]) -> Session:
    return Session(partial(_open_line, settings.broker, notify), settings.patience, notify)


def _open_line(broker: str | None, notify: Callable[[str], None]) -> Line:
    if broker is None and "CPLANE_TASK" in os.environ:
        raise UsageError("inside a job, name the cluster with --broker: a job never starts an embedded cluster")
    if broker is None:
        return embedded.connect_or_start(notify)
    if broker.startswith("unix:"):
        return SocketLine(broker.removeprefix("unix:"))
    from controlplane.bus.address import parse_address

    address = parse_address(broker)
    from controlplane.bus.kombu_line import KombuLine

    return KombuLine(address)
