"""`cplane serve`: the components of the head."""

import os
from typing import NamedTuple

import structlog

from controlplane import settings
from controlplane.controller.service import Controller
from controlplane.daemons.running import Component, rabbit, run_daemon, run_together
from controlplane.daemons.stored_manager import StoredManager
from controlplane.endpoints import Endpoint
from controlplane.gateway.service import Gateway
from controlplane.manager.policy import Policy
from controlplane_agents.runtime.connection import Fatal
from controlplane_agents.runtime.files import try_lock
from controlplane_agents.runtime.sockets import listen_at
from controlplane_schemas.bus import Connect
from controlplane_schemas.trust import trust_of


class ServeOptions(NamedTuple):
    components: list[str]
    socket: str | None
    policy: Policy
    """Its trust lacks the manager's account, which the broker's address gives."""
    take_over: bool
    metrics: Endpoint | None


def _gateway(connect: Connect, path: str | None) -> Gateway:
    path = os.path.abspath(path or os.path.join(settings.home(), "gateway.sock"))
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    if os.path.isfile(path) or os.path.isdir(path):
        raise Fatal(f"{path} exists and is not a socket; give the gateway another --socket")
    if try_lock(f"{path}.lock") is None:
        raise Fatal(f"a gateway is already serving {path}")
    structlog.get_logger(component="gateway").info("listening", broker=f"unix:{path}")
    return Gateway(connect, listen_at(path, 0o666), names_callers=True)


def serve(broker: str | None, options: ServeOptions) -> None:
    connect, address = rabbit(broker, "serve", leads=options.components != ["gateway"])

    async def main() -> None:
        components: list[Component] = []
        if "manager" in options.components:
            given = options.policy.trust
            policy = options.policy._replace(trust=trust_of(address.account, given["admins"], given["gateways"]))
            components.append(
                StoredManager(connect, os.path.join(settings.home(), "manager"), policy, options.take_over)
            )
        if "controller" in options.components:
            components.append(Controller(connect))
        if "gateway" in options.components:
            components.append(_gateway(connect, options.socket))
        await run_together("+".join(sorted(set(options.components))), components, options.metrics)

    run_daemon(main())
