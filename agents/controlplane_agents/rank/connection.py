"""A rank's connection to its keeper, which is also its lifeline: a rank that loses it ends."""

import contextlib
import itertools
import os
import socket
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from controlplane_agents.rank.errors import BootstrapError
from controlplane_agents.runtime.channel import Channel
from controlplane_agents.runtime.sockets import connect_to_keeper
from controlplane_schemas.causes import CLUSTER_FAULT

_FINALIZED = "this rank has finalized"


class Connection:
    """Requests from any thread. It takes no lock, so a signal handler may make one in the middle of another."""

    def __init__(self) -> None:
        self.closed = False
        self._waiting: dict[int, SimpleQueue[None]] = {}
        self._replies: dict[int, dict[str, Any]] = {}
        self._numbers = itertools.count()
        self._process = os.getpid()
        self.send: Callable[[dict[str, Any]], None]

    @property
    def is_own(self) -> bool:
        return self._process == os.getpid()

    def take(self, reply: dict[str, Any]) -> None:
        if wake := self._waiting.get(reply["id"]):
            self._replies[reply["id"]] = reply
            wake.put(None)

    def call(self, op: str, **fields: Any) -> dict[str, Any]:
        if not self.is_own:
            raise BootstrapError("a forked child must call bootstrap() itself")
        number = next(self._numbers)
        wake = self._waiting[number] = SimpleQueue()
        try:
            if self.closed:
                raise BootstrapError(_FINALIZED)
            self.send({"op": op, "id": number, **fields})
            wake.get()
            reply = self._replies.get(number, {"outcome": "invalid", "message": _FINALIZED})
        except BaseException:
            if op == "receive":
                self._undo_receive(number)
            raise
        finally:
            del self._waiting[number]
            self._replies.pop(number, None)
        if reply["outcome"] == "invalid":
            raise BootstrapError(f"cannot {op}: {reply['message']}")
        return reply

    def _undo_receive(self, number: int) -> None:
        """A signal handler has raised. The message, if one was on its way, belongs to the next receive."""
        with contextlib.suppress(BootstrapError):
            self.call("cancel", request=number)
            if "place" in (reply := self._replies.get(number, {})):
                self.call("give_back", **{name: reply[name] for name in ("place", "step", "rank", "tag", "data")})

    def close(self) -> None:
        self.closed = True
        for wake in self._waiting.copy().values():
            wake.put(None)


class KeeperConnection(Connection):
    def __init__(self, token: str) -> None:
        super().__init__()
        try:
            self._socket = connect_to_keeper(token)
        except OSError as error:
            why = "its job has ended, or it is in another network namespace"
            raise BootstrapError(f"this task cannot reach its keeper: {error.strerror}; {why}") from None
        self._channel = Channel(self._socket)
        self.send = self._channel.post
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
