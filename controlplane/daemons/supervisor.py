"""A container's first process. It restarts only the agent, so keepers and their tasks outlive that."""

import contextlib
import ctypes
import os
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_SHORTEST_LIFE_SECONDS = 1.0
_REFUSALS = (1, 2)
"""The agent's exit codes when it has said why it cannot run."""


def supervise(arguments: list[str]) -> int:
    """SIGHUP restarts the agent. SIGTERM and SIGINT are passed on, and are the end."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    command = [sys.executable, "-P", "-m", "controlplane", "agent", *arguments]
    stop: int | None = None
    while True:
        began = time.monotonic()
        agent = os.posix_spawn(command[0], command, os.environ, setsigmask=())
        code, others = None, False
        while code is None:
            received = signal.sigwait(_SIGNALS)
            if received in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                stop = stop if received == signal.SIGHUP else received
                os.kill(agent, signal.SIGINT if received == signal.SIGHUP else received)
            code, others = _reap(agent)
        # With tasks under it, even a refusal is tried again: its own end would be theirs.
        if stop or (code in _REFUSALS and not others):
            return code if code >= 0 else 128 - code
        time.sleep(max(0.0, began + _SHORTEST_LIFE_SECONDS - time.monotonic()))


def _reap(agent: int) -> tuple[int | None, bool]:
    """The agent's exit code if it has ended, and whether any child is left."""
    code = None
    with contextlib.suppress(ChildProcessError):
        while True:
            process, status = os.waitpid(-1, os.WNOHANG)
            if not process:
                return code, True
            if process == agent:
                code = os.waitstatus_to_exitcode(status)
    return code, False
