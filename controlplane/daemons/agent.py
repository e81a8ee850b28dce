"""`cplane agent`: one node."""

import os
from functools import partial
from typing import NamedTuple

from controlplane import settings
from controlplane.daemons.running import default_node_name, rabbit, run_daemon, run_together
from controlplane.endpoints import Endpoint
from controlplane.errors import UsageError
from controlplane_agents.agent.delegation import take_subtree
from controlplane_agents.agent.hardware import detect
from controlplane_agents.agent.network import find_network
from controlplane_agents.agent.run_as import RunAs
from controlplane_agents.agent.service import KEEP_OUTPUT_SECONDS, Agent
from controlplane_agents.agent.spec import NodeSpec
from controlplane_schemas import names


class AgentOptions(NamedTuple):
    name: str | None
    cpus: int | None
    memory: int | None
    gpus: int | None
    label: list[str]
    cgroup: str | None
    keep_output: float | None
    run_as: str | None
    allow_user: list[str]
    manager_account: str | None
    address: str | None
    interface: str | None
    port_range: list[int] | None
    drain: float | None
    metrics: Endpoint | None


def run_agent(broker: str | None, options: AgentOptions) -> None:
    connect, address = rabbit(broker, "agent")
    run_as = RunAs(options.run_as, frozenset(options.allow_user))
    try:
        run_as.check()
        network = find_network(options.address, options.interface, options.port_range, address.host)
        hardware = detect(options.cpus, options.memory, options.gpus, options.label)
        cgroup = take_subtree(options.cgroup)
    except ValueError as error:
        raise UsageError(str(error)) from None
    own_name = names.node_of_account(address.account) if names.is_node_account(address.account) else None
    name = options.name or own_name or default_node_name()
    keep_output = KEEP_OUTPUT_SECONDS if options.keep_output is None else options.keep_output
    spec = NodeSpec(name, hardware, network, options.manager_account, keep_output, cgroup)

    async def main() -> None:
        agent = Agent(connect, address.account, os.path.join(settings.home(), "nodes", name), spec, run_as)
        drain = None if options.drain is None else partial(agent.drain, options.drain)
        await run_together(f"agent-{name}", [agent], options.metrics, drain)

    run_daemon(main())
