"""The HTTP side: a few files, and one stream of panels for each viewer. Every path begins with the token."""

import asyncio
import contextlib
import ipaddress
import json
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from controlplane.client.client import Client
from controlplane.dashboard.feed import Feed
from controlplane.dashboard.panels import Json, Panels, View, view_from
from controlplane.endpoints import Endpoint
from controlplane.errors import ControlPlaneError, UsageError
from controlplane.tones import TONES

_THREADS = 6
"""Each has a connection to the cluster."""
_REFRESH_SECONDS = 1.0
"""Reasons, arrays' counts and devices change without a public event."""
_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0
_PAUSE_FACTOR = 9
"""A panel keeps the cluster busy for a tenth of the time at most."""
_CLOCK_SECONDS = 5.0
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_Send = Callable[[str, Json], Awaitable[None]]


class Dashboard:
    def __init__(self, client: Client) -> None:
        # In the path, because a cookie would also go to every other port of the host, whoever listens there.
        self.token = secrets.token_urlsafe(24)
        self._panels = Panels(client)
        self._feed = Feed(client)
        self._threads = ThreadPoolExecutor(_THREADS)
        self._files = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/{token}", self._add_slash)
        app.router.add_get("/{token}/stream", self._stream, allow_head=False)
        app.router.add_get("/{token}/{name:[^/]*}", self._file)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.rel_url.raw_path.removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self.token.encode()):
            raise web.HTTPForbidden(text="Open the whole address that `cplane dashboard` printed.\n", headers=_HEADERS)
        return await handler(request)

    async def _add_slash(self, _: web.Request) -> web.Response:
        raise web.HTTPFound(f"{self.token}/")

    async def _file(self, request: web.Request) -> web.Response:
        name = request.match_info["name"] or "index.html"
        if name not in self._files:
            raise web.HTTPNotFound
        kind = _TYPES[name.rpartition(".")[2]]
        return web.Response(body=self._files[name], content_type=kind, charset="utf-8", headers=_HEADERS)

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        try:
            view = view_from(request.query)
        except UsageError as error:
            raise web.HTTPBadRequest(text=f"{error}\n", headers=_HEADERS) from None
        response = web.StreamResponse(headers={**_HEADERS, "Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(name: str, panel: Json) -> None:
            await response.write(f"retry: 1000\ndata: {json.dumps([name, panel])}\n\n".encode())

        panels = self._panels
        with contextlib.suppress(ConnectionError):
            await send("tones", TONES)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._tell_time(send))
                group.create_task(self._show_events(send))
                for read in (panels.cluster, panels.jobs, panels.topologies, *([panels.job] if view.job else ())):
                    group.create_task(self._keep_current(read, view, send))
        except* ConnectionError:
            pass
        return response

    @staticmethod
    async def _tell_time(send: _Send) -> None:
        while True:
            await send("clock", {"now": time.time()})
            await asyncio.sleep(_CLOCK_SECONDS)

    async def _show_events(self, send: _Send) -> None:
        shown = None
        while True:
            news, events = self._feed.news, self._feed.system_events
            if events != shown:
                await send("events", {"events": [event._asdict() for event in events]})
            shown = events
            await news.wait()

    async def _keep_current(self, read: Callable[[View], Json], view: View, send: _Send) -> None:
        loop, shown = asyncio.get_running_loop(), None
        # Devices have no public events, and to look at them is to ask each of their nodes.
        shortest = _REFRESH_SECONDS if read == self._panels.topologies else _SHORTEST_PAUSE
        while True:
            news, began = self._feed.news, loop.time()
            try:
                panel = await loop.run_in_executor(self._threads, read, view)
                pause = min(max(shortest, _PAUSE_FACTOR * (loop.time() - began)), _LONGEST_PAUSE)
            except ControlPlaneError as error:
                panel, pause = {"trouble": str(error)}, _REFRESH_SECONDS
            if panel != shown:
                await send(read.__name__, shown := panel)
            await asyncio.sleep(pause)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), max(0.0, _REFRESH_SECONDS - pause))


async def _serve(client: Client, listener: socket.socket, announce: Callable[[str], None]) -> None:
    dashboard, stopping = Dashboard(client), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    runner = web.AppRunner(dashboard.application(), access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        announce(dashboard.token)
        await stopping.wait()
    finally:
        await runner.cleanup()


def serve(client: Client, endpoint: Endpoint, announce: Callable[[str, bool], None]) -> None:
    """Until SIGINT or SIGTERM. `announce` gets the page's address, and whether only this machine can reach it."""
    try:
        listener = socket.create_server(endpoint, family=socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise ControlPlaneError(f"cannot listen at {endpoint}: {cause}; give another --listen") from None
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    reached = Endpoint(socket.gethostname() if address.is_unspecified else endpoint.host, port)
    asyncio.run(_serve(client, listener, lambda token: announce(f"http://{reached}/{token}/", address.is_loopback)))
