"""How a command reaches the cluster."""

import argparse
from typing import Any

from controlplane import settings
from controlplane.cli.terminal import say
from controlplane.client.client import Client
from controlplane.client.connecting import as_onlooker
from controlplane.errors import Refused


def client_for(options: argparse.Namespace) -> Client:
    return Client(options.broker, notify=say)


def onlooker_for(broker: str | None, patience: float | None = None) -> Client:
    return Client(as_onlooker(settings.load(broker)).broker, patience=patience)


def ask_for_each(options: argparse.Namespace, requests: list[dict[str, Any]], harmless: str = "") -> int:
    """One refusal does not keep the others from being tried. A `harmless` one says that things are as wanted."""
    code = 0
    with client_for(options) as client:
        for call in client.session.complete(requests):
            try:
                call.result()
            except Refused as refusal:
                say(str(refusal))
                code = code or int(refusal.code != harmless)
    return code
