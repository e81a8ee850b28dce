"""The socket at which ranks that call `controlplane.bootstrap()` reach their keeper."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from controlplane_agents.bootstrap.mail import MAX_UNREAD_BYTES
from controlplane_agents.bootstrap.native import NativeSession
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.runtime.link import Link
from controlplane_agents.runtime.sockets import peer_uid, rank_address
from controlplane_schemas import wire

Finder = Callable[[int], Bootstrap | None]
"""From a launch to its bootstrap, if it is running."""


class _Connection(Link):
    def __init__(self, find: Finder) -> None:
        super().__init__(lambda _, body: self._take(body))
        self._find = find
        self._session: NativeSession | None = None
        self._overflow: Callable[[], None] = lambda: None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if peer_uid(transport.get_extra_info("socket")) != os.getuid():
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._session:
            self._session.close()

    def _take(self, body: bytes) -> None:
        try:
            requests = wire.decode(body)["events"]
        except wire.InvalidEvent as fault:
            self._refuse(None, str(fault))
            return
        for request in requests:
            if self._session or self._begin(request):
                assert self._session
                self._session.take(request)

    def _begin(self, request: dict[str, Any]) -> bool:
        launch, rank = request.get("launch"), request.get("rank")
        bootstrap = self._find(launch) if isinstance(launch, int) else None
        if bootstrap is None or not isinstance(rank, int) or rank not in bootstrap.layout.ranks:
            self._refuse(request.get("id"), "its keeper runs no such rank")
            return False
        self._session = NativeSession(bootstrap, rank, self._send_now)
        self._overflow = lambda: bootstrap.hub.overflow((bootstrap.layout.step, rank))
        return True

    def _refuse(self, request_id: object, message: str) -> None:
        self.send({"id": request_id, "outcome": "invalid", "message": message})
        self.close()

    def _send_now(self, message: dict[str, Any]) -> None:
        self.relay(message)
        if self.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self._overflow()
            self.transport.abort()


async def serve_ranks(token: str, find: Finder) -> asyncio.Server:
    return await asyncio.get_running_loop().create_unix_server(
        lambda: _Connection(find), rank_address(token), backlog=4096
    )
