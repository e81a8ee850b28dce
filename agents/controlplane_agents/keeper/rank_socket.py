"""The socket at which Python ranks and devices reach their keeper."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from controlplane_agents.bootstrap.mail import MAX_UNREAD_BYTES
from controlplane_agents.bootstrap.native import NativeSession
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.devices.proxy import Proxy
from controlplane_agents.keeper.task_link import NOT_ITS_JOB, TaskLink
from controlplane_agents.runtime.sockets import rank_address
from controlplane_schemas import wire
from controlplane_schemas.causes import NO_STEPS_IN_A_DEVICE


class Directory(Protocol):
    """Of the launches that are running."""

    def bootstrap_of(self, launch: int) -> Bootstrap | None: ...

    def device_of(self, launch: int) -> Proxy | None: ...

    def may_start_steps(self, pid: int, launch: int) -> bool: ...


class _Connection(TaskLink):
    def __init__(self, directory: Directory) -> None:
        super().__init__(lambda _, body: self._take(body))
        self._directory = directory
        self._handle: Callable[[dict[str, Any]], None] = self._begin
        self._on_close: Callable[[], None] = lambda: None
        self._on_overflow: Callable[[], None] = lambda: None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._on_close()

    def _take(self, body: bytes) -> None:
        try:
            requests = wire.decode(body)["events"]
        except wire.InvalidEvent as fault:
            self._refuse(None, str(fault))
            return
        for request in requests:
            self._handle(request)

    def _begin(self, request: dict[str, Any]) -> None:
        launch, rank = request.get("launch"), request.get("rank")
        launch = launch if isinstance(launch, int) else -1
        if request.get("op") == "device":
            proxy = self._directory.device_of(launch)
            if proxy and proxy.attach(self._send_now):
                self._handle = partial(proxy.hear, self._send_now)
            else:
                self.close()
            return
        bootstrap = self._directory.bootstrap_of(launch)
        if bootstrap is None or not isinstance(rank, int) or rank not in bootstrap.layout.ranks:
            self._refuse(request.get("id"), "its keeper runs no such rank")
            return
        session = NativeSession(bootstrap, rank, self._send_now)
        self._handle, self._on_close = partial(self._pass_on, session, launch), session.close
        self._on_overflow = partial(bootstrap.hub.overflow, (bootstrap.layout.step, rank))
        self._handle(request)

    def _pass_on(self, session: NativeSession, launch: int, request: dict[str, Any]) -> None:
        is_spawn = request.get("op") == "spawn"
        if is_spawn and not self._directory.may_start_steps(self.pid, launch):
            message = NO_STEPS_IN_A_DEVICE if self._directory.device_of(launch) else NOT_ITS_JOB
            self._send_now({"id": request.get("id"), "outcome": "invalid", "message": message})
        else:
            session.take(request)

    def _refuse(self, request_id: object, message: str) -> None:
        self.send({"id": request_id, "outcome": "invalid", "message": message})
        self.close()

    def _send_now(self, message: dict[str, Any]) -> None:
        self.relay(message)
        if self.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self._on_overflow()
            self.transport.abort()


async def serve_ranks(token: str, directory: Directory) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    return await loop.create_unix_server(partial(_Connection, directory), rank_address(token), backlog=4096)
