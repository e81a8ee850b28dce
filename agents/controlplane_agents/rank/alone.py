"""Outside a job: the same bootstrap, in this process, for rank 0 of 1."""

import os
import socket
import sys
import threading
from collections.abc import Callable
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


class AloneConnection(Connection):
    def __init__(self) -> None:
        super().__init__()
        self.node = name = socket.gethostname()
        layout = Layout(
            os.urandom(8).hex(),
            0,
            {"programs": [{"argv": sys.argv, "tasks": 1}], "cwd": "/"},
            {"id": 0, "allocation": 0, "slot": 0, "nodes": [name], "counts": [1]},
            name,
        )
        host = Host(lambda *_: None, self._fail, lambda _: None, self._later)
        bootstrap = Bootstrap(layout, Hub([name], name, None, host), host)
        bootstrap.set_places([{"host": name, "machine": name, "address": LOOPBACK, "port": None, "pmix": None}])
        self._session = NativeSession(bootstrap, 0, self.take)
        self.send = self._handle

    def _handle(self, request: dict[str, Any]) -> None:
        if request["op"] == "spawn":
            raise BootstrapError("cannot spawn outside a job; start this program with `cplane run`")
        with self.changed:
            self._session.take(request)

    def _later(self, seconds: float, action: Callable[[], None]) -> threading.Timer:
        def locked() -> None:
            with self.changed:
                if not timer.finished.is_set():
                    action()

        timer = threading.Timer(seconds, locked)
        timer.daemon = True
        timer.start()
        return timer

    @staticmethod
    def _fail(cause: Cause) -> None:
        print(cause["message"], file=sys.stderr, flush=True)
        os._exit(cause["exit_code"])
