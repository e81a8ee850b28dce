"""A memory limit that the kernel enforces, in the branch of a cgroup v2 subtree that the agent gave this keeper."""

import contextlib
import os

from controlplane_schemas.limits import MIB


class Cgroup:
    def __init__(self, branch: str, name: str, limit_bytes: int) -> None:
        """Raises OSError if the limit cannot be set."""
        self._path = os.path.join(branch, name)
        os.makedirs(self._path, 0o755, exist_ok=True)
        try:
            self._write("memory.max", limit_bytes)
            self._write("memory.oom.group", 1)
        except OSError:
            self.remove()
            raise
        with contextlib.suppress(OSError):  # Absent where the kernel does not account for swap.
            self._write("memory.swap.max", 0)

    def _write(self, name: str, value: int) -> None:
        with open(os.path.join(self._path, name), "w") as file:
            file.write(str(value))

    def _read(self, name: str) -> list[str]:
        try:
            with open(os.path.join(self._path, name)) as file:
                return file.read().split()
        except OSError:
            return []

    def add(self, pid: int) -> None:
        self._write("cgroup.procs", pid)

    @property
    def killed_at_limit(self) -> bool:
        """`oom_kill` alone also counts the victims of a shortage in the whole machine."""
        words = self._read("memory.events")
        events = dict(zip(words[::2], words[1::2], strict=False))
        return events.get("oom", "0") != "0" and events.get("oom_kill", "0") != "0"

    @property
    def peak_mib(self) -> int:
        return max((int(word) for word in self._read("memory.peak")), default=0) // MIB

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._path)
