"""Tells a rank's own process from those that it has started to help it."""

import contextlib
import os
import sys
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40
_FLAGS_FIELD = 6  # In /proc/PID/stat, after the program's name.
_IMPORTED_IN = os.getpid()


def is_helper() -> bool:
    """A forked child or a multiprocessing worker. Those end without running atexit, and so without finalizing."""
    multiprocessing = sys.modules.get("multiprocessing")
    if os.getpid() != _IMPORTED_IN or (multiprocessing and multiprocessing.parent_process()):
        return True
    if any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
        return True  # A worker that is still importing the main module has no parent_process() yet.
    with contextlib.suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)
    return False
