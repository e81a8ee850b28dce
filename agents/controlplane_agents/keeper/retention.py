"""Removes old output. The keeper does it, as the folder's owner, so that root follows no path of a user's making."""

import contextlib
import glob
import os
import time
from collections.abc import Callable, Container
from functools import partial

_STAMP = "oldest-output"
"""No output in the spool is older than this file."""


def is_due(folder: str, keep_seconds: float) -> bool:
    """For the agent: whether a keeper in `folder` may find something to remove. It follows no link."""
    if not os.path.lexists(os.path.join(folder, "spool")):
        return False
    try:
        return not time.time() - keep_seconds < os.lstat(os.path.join(folder, _STAMP)).st_mtime <= time.time()
    except OSError:
        return True


def remove_old_output(keep_seconds: float, held: Container[int]) -> Callable[[], None]:
    """For a thread. What it returns must run where spools are written, or it could take a folder from under one."""
    oldest = now = time.time()
    folders = glob.glob("spool/*/*/")
    for folder in folders:
        segments: dict[str, list[str]] = {}
        for name in glob.glob("[0-9]*.[0-9]*", root_dir=folder):
            segments.setdefault(name.partition(".")[0], []).append(folder + name)
        for allocation, paths in segments.items():
            with contextlib.suppress(OSError, ValueError):
                ended = max(os.lstat(path).st_mtime for path in paths)
                if ended > now - keep_seconds or int(allocation) in held:
                    oldest = min(oldest, ended)
                else:
                    for path in paths:
                        os.unlink(path)
    return partial(_finish, [*folders, *glob.glob("spool/*/"), "spool"], oldest)


def _finish(folders: list[str], oldest: float) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # It is not empty.
            os.rmdir(folder)
    with contextlib.suppress(OSError):
        os.close(os.open(_STAMP, os.O_CREAT | os.O_WRONLY, 0o600))
        os.utime(_STAMP, (oldest, oldest))
