"""What a part has used, and the last that it said."""

import asyncio
import os
import resource
import stat
from collections.abc import Callable
from functools import partial

from controlplane_agents.keeper.children import Children
from controlplane_agents.keeper.output import TAIL_BYTES
from controlplane_schemas.events.nodes import PartReport
from controlplane_schemas.limits import KIB, MIB

_TAIL_LINES = 10
_TAIL_CHARACTERS = 2000
_READ_SECONDS = 1.0
_COUNTER_SLACK = 2 * MIB


class _OwnPeak:
    """A child starts with its parent's peak as its own, so the keeper's hides any that is lower."""

    def __init__(self) -> None:
        self._bytes = 0

    def hides(self, peak: int) -> bool:
        if peak > self._bytes:
            # Not getrusage: that has the agent's peak in it, for the same reason.
            try:
                with open("/proc/self/status", "rb") as file:
                    self._bytes = int(file.read().partition(b"VmHWM:")[2].split()[0]) * KIB + _COUNTER_SLACK
            except OSError:
                return True
        return peak <= self._bytes


_own_peak = _OwnPeak()


class Accounts:
    def __init__(self, children: Children) -> None:
        self._heirs = children.heirs
        self._sessions: list[int] = []
        self._cpu_seconds = 0.0
        self._peak = 0

    def follow(self, session: int) -> None:
        """Count its orphans too: a shell that is killed with its children never waits for them."""
        self._sessions.append(session)
        self._heirs[session] = self.add

    def add(self, usage: resource.struct_rusage) -> int:
        """Count a process that has ended. Returns its peak in bytes, or 0 if that was too small to tell."""
        peak = 0 if _own_peak.hides(usage.ru_maxrss * KIB) else usage.ru_maxrss * KIB
        self._cpu_seconds += usage.ru_utime + usage.ru_stime
        self._peak = max(self._peak, peak)
        return peak

    def close(self, report: PartReport, sampled_peak: int) -> None:
        for session in self._sessions:
            if self._heirs.get(session) == self.add:  # Else a later task has its pid.
                del self._heirs[session]
        report["cpu_seconds"] = round(self._cpu_seconds, 4)
        if peak := max(self._peak, sampled_peak):
            report["peak_mib"] = -(-peak // MIB)


def last_lines(data: bytes) -> str:
    lines = data.decode(errors="replace").rstrip().split("\n")
    return "\n".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]


def _end_of_file(path: str, start: int) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # To read a pipe or a terminal would take another's input.
            return b""
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            return os.pread(file.fileno(), TAIL_BYTES, max(start if start <= size else 0, size - TAIL_BYTES))
    except OSError:
        return b""


def read_end(children: Children, path: str, start: int, then: Callable[[bytes], None]) -> None:
    """Give `then` the end of what a file has from `start` on, or nothing if its file system does not answer."""

    def answer(data: bytes) -> None:
        if not timer.cancelled():
            timer.cancel()
            then(data)

    timer = asyncio.get_running_loop().call_later(_READ_SECONDS, answer, b"")
    children.in_thread(lambda: partial(answer, _end_of_file(path, start)))
