"""A rank's connection to its keeper, which is also its lifeline: a rank that loses it ends."""

import contextlib
import itertools
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from controlplane_agents.rank.errors import BootstrapError
from controlplane_agents.runtime.channel import Channel
from controlplane_agents.runtime.sockets import rank_address
from controlplane_schemas.causes import CLUSTER_FAULT


class Connection:
    """Requests from any thread, and the messages that have come for the rank."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.replies: dict[int, dict[str, Any]] = {}
        self.inbox: dict[tuple[int, int, int], deque[tuple[int, bytes]]] = {}
        """By step, rank and tag, each with its place in the order of arrival."""
        self.closed = False
        self._numbers = itertools.count()
        self._process = os.getpid()
        self.send: Callable[[dict[str, Any]], None]

    @property
    def is_own(self) -> bool:
        return self._process == os.getpid()

    def take(self, message: dict[str, Any]) -> None:
        with self.changed:
            if "from" in message:
                step, rank = message["from"]
                self.inbox.setdefault((step, rank, message["tag"]), deque()).append(
                    (next(self._numbers), message["data"])
                )
            else:
                self.replies[message["id"]] = message
            self.changed.notify_all()

    def start(self, op: str, **fields: Any) -> int:
        if self.closed or not self.is_own:
            raise BootstrapError(
                "this rank has finalized" if self.closed else "a forked child must call bootstrap() itself"
            )
        number = next(self._numbers)
        self.send({"op": op, "id": number, **fields})
        return number

    def call(self, op: str, **fields: Any) -> dict[str, Any]:
        number = self.start(op, **fields)
        with self.changed:
            self.changed.wait_for(lambda: number in self.replies or self.closed)
            reply = self.replies.pop(number, {"outcome": "invalid", "message": "this rank has finalized"})
        if reply["outcome"] == "invalid":
            raise BootstrapError(f"cannot {op}: {reply['message']}")
        return reply

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()


class KeeperConnection(Connection):
    def __init__(self, token: str) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(rank_address(token))
        except OSError as error:
            self._socket.close()
            why = "its job has ended, or it is in another network namespace"
            raise BootstrapError(f"this task cannot reach its keeper: {error.strerror}; {why}") from None
        self._channel = Channel(self._socket)
        self.send = self._channel.send
        self._joined = False
        threading.Thread(target=self._listen, name="controlplane-bootstrap", daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._socket:
            for message in self._channel:
                self._joined = self._joined or "map" in message
                self.take(message)
        if self._joined and not self.closed:
            with contextlib.suppress(OSError):
                os.write(2, b"controlplane: this rank has lost its keeper, and ends\n")
            os._exit(CLUSTER_FAULT)
        super().close()

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
