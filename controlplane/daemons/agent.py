"""`cplane agent`: one node."""

import os

from controlplane import settings
from controlplane.daemons.running import rabbit, run_daemon, run_together
from controlplane_agents.agent.core import NodeSpec
from controlplane_agents.agent.run_as import RunAs
from controlplane_agents.agent.service import Agent


def run_agent(broker: str | None, spec: NodeSpec, run_as: RunAs) -> None:
    connect, account = rabbit(broker, "agent")

    async def main() -> None:
        await run_together([Agent(connect, account, os.path.join(settings.home(), "nodes", spec.name), spec, run_as)])

    run_daemon(main())
