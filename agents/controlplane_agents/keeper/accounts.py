"""The CPU time and memory that a part has used."""

import resource

from controlplane_agents.keeper.children import Children
from controlplane_schemas.events.nodes import PartReport
from controlplane_schemas.limits import KIB, MIB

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
