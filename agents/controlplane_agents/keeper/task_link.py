"""The keeper's end of a connection from one of its user's processes."""

import asyncio

from controlplane_agents.runtime.link import Link
from controlplane_agents.runtime.sockets import has_own_user, peer_pid

NOT_ITS_JOB = "this process is not a task of the job that it names; a step starts only in its own job"


class TaskLink(Link):
    """The keeper's addresses are abstract, so any user can connect to them."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        self.pid = peer_pid(connection)
        if not has_own_user(connection):
            self.transport.abort()
