"""What /proc shows of a program, which has no way to say whether it has work in hand."""

import contextlib
import os
import re
import time
from pathlib import Path

import psutil

from controlplane_agents.devices.controlled import QUIET_SECONDS

_IDLE_WAKEUPS = 12  # In a second. A receive that finds nothing returns ten times.


def find_device(root: int, word: str) -> psutil.Process | None:
    """The process that was last handed `word` as an argument, since `root` may be a wrapper."""
    found = None
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(root)
        for process in (top, *top.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                # A shell, or a fork of the device, has the arguments too, but not the threads.
                if word in process.cmdline() and process.num_threads() > 1:
                    found = process
    return found


def has_bytes_queued(pid: int) -> bool:
    """Whether one of its TCP connections has a backlog, as when a slow peer holds it up."""
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            fields = line.split()
            if fields[4] != "00000000:00000000" and f"socket:[{fields[9]}]" in links:
                return True
    return False


class Activity:
    """Call `is_quiet` every few milliseconds. FairMQ runs the user's loop in the main thread."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._began = time.monotonic()
        self._since: tuple[float, int] | None = None

    def is_quiet(self, silent_since: float | None) -> bool:
        """`silent_since` is when a period began in which, by the program's own log, no message passed."""
        try:
            silent = silent_since is not None and silent_since >= self._began
            if not self._has_slept() and not silent:
                return False
            if not has_bytes_queued(self._pid):
                return True
            self._since = None
            return False
        except OSError:  # Hidden from us, or gone.
            return time.monotonic() - self._began >= QUIET_SECONDS

    def _has_slept(self) -> bool:
        """Whether it has waited on its sockets for QUIET_SECONDS, and nothing but their timeouts woke it."""
        now, thread = time.monotonic(), Path(f"/proc/{self._pid}/task/{self._pid}")
        status = (thread / "status").read_text()
        wakeups = sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)))
        if "poll" not in (thread / "wchan").read_text():
            self._since = None
            return False
        if self._since is None or wakeups - self._since[1] > 1 + (now - self._since[0]) * _IDLE_WAKEUPS:
            self._since = now, wakeups
        return now - self._since[0] >= QUIET_SECONDS
