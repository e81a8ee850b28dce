"""What every daemon does around its components."""

import asyncio
import contextlib
import json
import os
import re
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Protocol

from controlplane import settings
from controlplane.bus.address import BrokerAddress, parse_addresses
from controlplane.bus.rotation import Rotation
from controlplane.endpoints import Endpoint
from controlplane.errors import ControlPlaneError, UsageError
from controlplane.store.sqlite import StoreError
from controlplane_agents.runtime import log
from controlplane_agents.runtime.connection import Fatal
from controlplane_agents.runtime.files import try_lock
from controlplane_agents.runtime.heap import tune_heap
from controlplane_agents.runtime.sockets import listen_at
from controlplane_schemas.bus import Connect


class Component(Protocol):
    @property
    def health(self) -> dict[str, str]:
        """By name: "ok", or what is wrong."""

    async def run(self) -> None: ...

    def stop(self) -> None: ...


def rabbit(broker: str | None, command: str, leads: bool = False) -> tuple[Connect, BrokerAddress]:
    if broker is None or broker.startswith("unix:"):
        raise UsageError(
            f"`cplane {command}` needs RabbitMQ: give --broker amqp://... or set CPLANE_BROKER\n"
            "for a cluster on this machine alone, use `cplane local start`"
        )
    from controlplane.bus.rabbit import HEARTBEAT_SECONDS, LEADER_HEARTBEAT_SECONDS, RabbitBus

    addresses = parse_addresses(broker)
    heartbeat = LEADER_HEARTBEAT_SECONDS if leads else HEARTBEAT_SECONDS
    return partial(RabbitBus.connect_any, Rotation(addresses), heartbeat), addresses[0]


def default_node_name() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0]).lstrip("_-") or "node"


def on_stop_signal(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, action)


def health_of(components: Sequence[Component]) -> dict[str, str]:
    return {name: state for each in components for name, state in each.health.items()}


def _serving_metrics(endpoint: Endpoint | None, components: list[Component]) -> contextlib.AbstractContextManager[None]:
    if endpoint is None:
        return contextlib.nullcontext()
    from controlplane.daemons.metrics import serving

    return serving(endpoint, components)


@contextlib.asynccontextmanager
async def answering_health(daemon: str, components: list[Component]) -> AsyncIterator[None]:
    """Its socket stays if the daemon is killed, which is how `cplane health` knows."""

    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(json.dumps(health_of(components)).encode())
        writer.close()

    os.makedirs(settings.health_folder(), 0o700, exist_ok=True)
    path = os.path.join(settings.health_folder(), f"{daemon}.sock")
    if try_lock(f"{path}.lock") is None:  # Its twin in this home answers.
        yield
        return
    async with await asyncio.start_server(answer, sock=listen_at(path, 0o600)):
        try:
            yield
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


async def run_together(
    daemon: str, members: list[Component], metrics: Endpoint | None, on_sigterm: Callable[[], None] | None = None
) -> None:
    """Until a signal stops them, or one of them fails."""

    def stop_all() -> None:
        for component in members:
            component.stop()

    on_stop_signal(stop_all)
    if on_sigterm:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, on_sigterm)
    with _serving_metrics(metrics, members):
        async with answering_health(daemon, members):
            tasks = [asyncio.create_task(component.run()) for component in members]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            stop_all()
            await asyncio.wait(tasks)
    for task in tasks:
        task.result()


def run_daemon(main: Coroutine[Any, Any, None]) -> None:
    log.configure(settings.wants_colour())
    tune_heap()
    with contextlib.suppress(ValueError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    try:
        asyncio.run(main)
    except (Fatal, StoreError) as error:
        raise ControlPlaneError(str(error)) from None
    except OSError as error:
        raise ControlPlaneError(f"{error.filename or 'a local file'}: {error.strerror or error}") from None
