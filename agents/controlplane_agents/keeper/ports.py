"""Free ports for ranks and devices to listen on."""

import itertools
import random
import socket
from collections.abc import Iterable

from controlplane_agents.keeper.diagnosis import StartError, shortage
from controlplane_schemas.causes import CLUSTER_FAULT

_TRIES = 2000


class Ports:
    def __init__(self) -> None:
        self.given: set[int] = set()

    def hold(self, allowed: list[int] | None) -> socket.socket:
        """A socket that keeps its port from everyone but a listener with SO_REUSEADDR, such as ZeroMQ."""
        span = range(allowed[0], allowed[1] + 1) if allowed else range(1)
        choices: Iterable[int] = random.sample(span, min(len(span), _TRIES)) if allowed else itertools.repeat(0, _TRIES)
        for choice in choices:
            try:
                holder = socket.socket()
            except OSError as error:
                raise shortage(error) from None
            try:
                holder.bind(("", choice))
                if holder.getsockname()[1] not in self.given:
                    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    return holder
            except OSError:
                pass
            holder.close()
        where = f" from {span[0]} to {span[-1]}; widen its agent's --port-range" if allowed else ""
        raise StartError("node_exhausted", CLUSTER_FAULT, f"found no free port{where}")

    def take(self, allowed: list[int] | None) -> int:
        """For a program that may not set SO_REUSEADDR, so this only keeps from giving the port out twice."""
        with self.hold(allowed) as holder:
            port: int = holder.getsockname()[1]
        self.given.add(port)
        return port
