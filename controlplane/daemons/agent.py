"""`cplane agent`: one node."""

import os
from typing import NamedTuple

from controlplane import settings
from controlplane.daemons.running import default_node_name, rabbit, run_daemon, run_together, usable_cpus
from controlplane.errors import UsageError
from controlplane_agents.agent.core import NodeSpec
from controlplane_agents.agent.network import find_network
from controlplane_agents.agent.run_as import RunAs
from controlplane_agents.agent.service import Agent


class AgentOptions(NamedTuple):
    name: str | None
    cpus: int | None
    run_as: str | None
    allow_user: list[str]
    manager_account: str | None
    address: str | None
    interface: str | None
    port_range: list[int] | None


def run_agent(broker: str | None, options: AgentOptions) -> None:
    connect, address = rabbit(broker, "agent")
    run_as = RunAs(options.run_as, frozenset(options.allow_user))
    try:
        run_as.check()
        network = find_network(options.address, options.interface, options.port_range, address.host)
    except ValueError as error:
        raise UsageError(str(error)) from None
    name = options.name or default_node_name()
    spec = NodeSpec(name, options.cpus or usable_cpus(), network, options.manager_account)

    async def main() -> None:
        await run_together(
            [Agent(connect, address.account, os.path.join(settings.home(), "nodes", name), spec, run_as)]
        )

    run_daemon(main())
