"""Folders for libraries' shared memory and session files, and the removal of what they leave elsewhere."""

import contextlib
import glob
import os
import shutil
import tempfile

import psutil

_SHARED_MEMORY = "/dev/shm"
_LEFTOVERS = ("mpich_*", "ucx_shm_posix_*", "fi_shm_*")


def remove_folder(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


def _places() -> list[str]:
    return [_SHARED_MEMORY, tempfile.gettempdir(), "/var/tmp"]


def _can_run_from(folder: str) -> bool:
    is_plain = not set(folder) & set(" \t\n:")
    return is_plain and os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC


class Scratch:
    def __init__(self, token: str) -> None:
        self._prefix = f"cplane-{token}-"
        self._parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else tempfile.gettempdir()

    def make(self, name: object) -> str:
        return tempfile.mkdtemp(prefix=f"{self._prefix}{name}-", dir=self._parent)

    def make_for_programs(self, name: str) -> str:
        """Containers and hardened machines let nothing be run from some of these places."""
        return tempfile.mkdtemp(
            prefix=f"{self._prefix}{name}-", dir=next(filter(_can_run_from, _places()), self._parent)
        )

    def remove_all(self) -> None:
        for parent in _places():
            for path in glob.glob(f"{glob.escape(parent)}/{self._prefix}*"):
                remove_folder(path)


def remove_abandoned_memory(since: float) -> None:
    """MPICH ignores any folder that it is given, and a killed rank leaves its segments behind."""
    candidates = set()
    for path in (path for pattern in _LEFTOVERS for path in glob.glob(f"{_SHARED_MEMORY}/{pattern}")):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if status.st_uid == os.getuid() and status.st_ctime >= since - 1:
                candidates.add(path)
    for process in psutil.process_iter() if candidates else ():
        # Open files first: a rank maps its segment before it closes it.
        with contextlib.suppress(psutil.Error, OSError):
            candidates.difference_update(file.path for file in process.open_files())
            with open(f"/proc/{process.pid}/maps", errors="replace") as maps:
                candidates.difference_update(line.split()[-1] for line in maps)
    for path in candidates:
        with contextlib.suppress(OSError):
            os.unlink(path)
