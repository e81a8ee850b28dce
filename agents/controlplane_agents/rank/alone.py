"""Outside a job: the same bootstrap, in this process, for rank 0 of 1."""

import functools
import os
import socket
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from controlplane_agents.bootstrap.environment import LOOPBACK
from controlplane_agents.bootstrap.host import Host
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.bootstrap.native import NativeSession
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.rank.connection import Connection
from controlplane_agents.rank.errors import BootstrapError
from controlplane_schemas.events.fields import Cause


class _Keeper:
    """Stands in for one. It works on a thread of its own, where no signal handler can cut in."""

    def __init__(self) -> None:
        name = socket.gethostname()
        layout = Layout(
            os.urandom(8).hex(),
            0,
            {"programs": [{"argv": sys.argv, "tasks": 1}], "cwd": "/"},
            {"id": 0, "allocation": 0, "slot": 0, "nodes": [name], "counts": [1]},
            name,
        )
        host = Host(lambda *_: None, self._fail, lambda _: None, self._later)
        self.bootstrap = Bootstrap(layout, Hub([name], name, None, host), host)
        self.bootstrap.set_places([{"host": name, "machine": name, "address": LOOPBACK, "port": None, "pmix": None}])
        self.work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._serve, name="controlplane-bootstrap", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self.work.get()()

    def _later(self, seconds: float, action: Callable[[], None]) -> threading.Timer:
        cancelled = threading.Event()

        class Timer(threading.Timer):
            def cancel(self) -> None:
                cancelled.set()
                super().cancel()

        timer = Timer(seconds, self.work.put, [lambda: None if cancelled.is_set() else action()])
        timer.daemon = True
        timer.start()
        return timer

    @staticmethod
    def _fail(cause: Cause) -> None:
        print(cause["message"], file=sys.stderr, flush=True)
        os._exit(cause["exit_code"])


@functools.cache
def _keeper_of(process: int) -> _Keeper:
    """It outlives a finalize, but its thread does not survive a fork."""
    return _Keeper()


class AloneConnection(Connection):
    def __init__(self) -> None:
        super().__init__()
        self._keeper = _keeper_of(os.getpid())
        self.node = self._keeper.bootstrap.layout.node
        self._session = NativeSession(self._keeper.bootstrap, 0, self.take)
        self.send = self._handle

    def _handle(self, request: dict[str, Any]) -> None:
        if request["op"] == "spawn":
            raise BootstrapError("cannot spawn outside a job; start this program with `cplane run`")
        self._keeper.work.put(functools.partial(self._session.take, request))
