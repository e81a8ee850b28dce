"""Run by the agent as `python -P -m controlplane_agents.keeper NODE FOLDER LISTENER_FD [USER]`.

Everything is imported before root is given up, because the user may be unable to read the installation.
"""

import asyncio
import encodings.latin_1  # noqa: F401
import fcntl
import os
import pwd
import resource
import signal
import socket
import sys

from controlplane_agents.keeper.estate import Estate
from controlplane_agents.keeper.keeper import Keeper
from controlplane_agents.runtime.heap import tune_heap

_MOST_FILES = 65536


def _become(user: str) -> None:
    entry = pwd.getpwnam(user)
    os.initgroups(user, entry.pw_gid)
    os.setgid(entry.pw_gid)
    os.setuid(entry.pw_uid)


def _prepare_inheritance() -> None:
    """Tasks inherit all of this."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    # `pkill python`, or a service manager that stops the agent, must not take the tasks along.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))
    os.umask(0)


async def _serve(node: str, listener: socket.socket) -> None:
    keeper = Keeper(node, Estate())
    os.dup2(1, 2)  # The agent reads stderr only if the start fails.
    await keeper.run(listener)


def main(node: str, folder: str, listener: str, user: str | None = None) -> None:
    os.chdir(folder)
    _prepare_inheritance()
    tune_heap()
    if user:
        _become(user)
    fcntl.flock(os.open("lock", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
    asyncio.run(_serve(node, socket.socket(fileno=int(listener))))


if __name__ == "__main__":
    main(*sys.argv[1:])
