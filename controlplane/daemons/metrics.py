"""A daemon's `/metrics` and `/health`. They are served from threads, so a stuck daemon still says that it is."""

import asyncio
import contextlib
import json
import socket
import threading
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.exposition import ThreadingWSGIServer

from controlplane.daemons import readings
from controlplane.daemons.running import Component, health_of
from controlplane.endpoints import Endpoint
from controlplane_agents.runtime.connection import Fatal

_ANSWER_SECONDS = 8.0
"""Prometheus waits for 10."""
_STOP_POLL_SECONDS = 0.1
_Result = TypeVar("_Result")


class _Handler(WSGIRequestHandler):
    timeout = _ANSWER_SECONDS

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingWSGIServer):
    def handle_error(self, *_: Any) -> None:
        """Only the connection can fail here, and that is its client's concern."""


class _Server6(_Server):
    address_family = socket.AF_INET6


class _Site:
    def __init__(self, components: Sequence[Component]) -> None:
        self._components = components
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._metrics = make_wsgi_app(registry)

    def _in_loop(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(_ANSWER_SECONDS)
        finally:
            future.cancel()

    def collect(self) -> Iterable[Metric]:
        return self._in_loop(readings.read(self._components))

    async def _health(self) -> dict[str, str]:
        return health_of(self._components)

    def __call__(self, request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        status, answer = "404 Not Found", {"error": "there are /metrics and /health"}
        try:
            if request["PATH_INFO"] == "/metrics":
                return list(self._metrics(request, respond))
            if request["PATH_INFO"] == "/health":
                answer = self._in_loop(self._health())
                status = "200 OK" if set(answer.values()) == {"ok"} else "503 Service Unavailable"
        except TimeoutError:
            status, answer = "503 Service Unavailable", {"error": "the daemon does not answer"}
        respond(status, [("Content-Type", "application/json")])
        return [f"{json.dumps(answer)}\n".encode()]


@contextlib.contextmanager
def serving(endpoint: Endpoint, components: Sequence[Component]) -> Iterator[None]:
    try:
        server = make_server(*endpoint, _Site(components), _Server6 if ":" in endpoint.host else _Server, _Handler)
    except OSError as error:
        raise Fatal(f"cannot serve metrics at {endpoint}: {error.strerror}; give another --metrics") from None
    url = f"http://{endpoint._replace(port=server.server_port)}/metrics"
    structlog.get_logger(component="metrics").info("serving metrics", url=url)
    threading.Thread(target=server.serve_forever, args=[_STOP_POLL_SECONDS], daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
