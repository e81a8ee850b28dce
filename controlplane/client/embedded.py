"""Finds this user's embedded cluster, and starts it if it is not running."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from controlplane import settings
from controlplane.bus.line import LineDown
from controlplane.bus.socket_line import SocketLine
from controlplane.errors import Unreachable

SOCKET = "gateway.sock"
LOG = "log"
SHAPE = "shape.json"
READY = "ready"
TAKEN = "taken"
"""What a starting cluster writes if another process holds the folder."""
_START_SECONDS = 30.0
_LONGEST_LOG = 8 << 20


def folder() -> str:
    return os.path.join(settings.home(), "embedded")


def address() -> str:
    return f"unix:{os.path.join(folder(), SOCKET)}"


def connect() -> SocketLine | None:
    with contextlib.suppress(LineDown):
        return SocketLine(os.path.join(folder(), SOCKET))
    return None


def connect_or_start(notify: Callable[[str], None], *arguments: str) -> SocketLine:
    give_up = time.monotonic() + _START_SECONDS
    while (line := connect()) is None:
        if time.monotonic() > give_up:
            raise Unreachable(
                f"another process holds {folder()}, and does not answer; "
                "if it is on another machine, give each machine its own CPLANE_HOME"
            )
        if _start(arguments) == READY:
            notify("started the embedded cluster; it leaves when idle, or on `cplane local stop`")
        else:
            time.sleep(0.05)
    return line


def _start(arguments: tuple[str, ...]) -> str:
    import subprocess

    log_path = os.path.join(folder(), LOG)
    try:
        os.makedirs(folder(), 0o700, exist_ok=True)
        with open(log_path, "ab") as log:
            if log.tell() > _LONGEST_LOG:
                log.truncate(0)
            # It forks at once, and the child closes this pipe when it is ready.
            command = [sys.executable, "-P", "-m", "controlplane.daemons.embedded_main", folder(), *arguments]
            answer = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
            ).stdout
    except OSError as error:
        raise Unreachable(
            f"cannot start the embedded cluster in {folder()}: {error.strerror}; set CPLANE_HOME"
        ) from None
    if answer not in (READY, TAKEN):
        raise Unreachable(f"the embedded cluster did not start: {answer or f'see {log_path}'}")
    return answer
