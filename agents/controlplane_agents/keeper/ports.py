"""Free ports for rank 0 to listen on."""

import contextlib
import random
import socket
from collections.abc import Iterable

from controlplane_agents.keeper.diagnosis import StartError
from controlplane_schemas.causes import CLUSTER_FAULT

_TRIES = 200


class Ports:
    """A port cannot be held open for a program, so this only keeps from giving one out twice."""

    def __init__(self) -> None:
        self.given: set[int] = set()

    def take(self, allowed: list[int] | None) -> int:
        # Outside a range, the kernel chooses. It keeps bound ports apart from those of outgoing connections.
        span = range(allowed[0], allowed[1] + 1) if allowed else range(1)
        choices: Iterable[int] = random.sample(span, min(len(span), 10 * _TRIES)) if allowed else [0] * _TRIES
        for choice in choices:
            with contextlib.suppress(OSError), socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, choice > 0)
                probe.bind(("", choice))
                port: int = probe.getsockname()[1]
                if port not in self.given:
                    self.given.add(port)
                    return port
        where = f" from {span[0]} to {span[-1]}; widen its agent's --port-range" if allowed else ""
        raise StartError("node_exhausted", CLUSTER_FAULT, f"found no free port{where}")
