"""Stands where a PMIx server should be. Finding none, Open MPI would run each rank as a job of its own, and succeed."""

import asyncio
import socket
from collections.abc import Callable

from controlplane_agents.bootstrap.environment import LOOPBACK

_URI_VARIABLES = ("PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI3", "PMIX_SERVER_URI21", "PMIX_SERVER_URI2")


class _Listener(asyncio.Protocol):
    def __init__(self, on_greeting: Callable[[bytes], None]) -> None:
        self._on_greeting = on_greeting

    def data_received(self, data: bytes) -> None:
        self._on_greeting(data)


async def listen(on_greeting: Callable[[bytes], None], listener: socket.socket | None = None) -> asyncio.Server:
    """It never answers, so a client waits until its job is ended."""
    listener = listener or socket.create_server((LOOPBACK, 0))
    return await asyncio.get_running_loop().create_server(lambda: _Listener(on_greeting), sock=listener)


def names_step(greeting: bytes, key: str) -> bool:
    """A client's greeting does, and a port scanner's does not."""
    return key.encode() + b"\0" in greeting


def variables(server: asyncio.Server, key: str) -> dict[str, str]:
    uri = f"cplane.0;tcp4://{LOOPBACK}:{server.sockets[0].getsockname()[1]}"
    return {"PMIX_NAMESPACE": key, "PMIX_SECURITY_MODE": "native", **dict.fromkeys(_URI_VARIABLES, uri)}
