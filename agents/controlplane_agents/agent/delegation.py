"""A cgroup v2 subtree that was handed to the agent: `agent` for itself, and `user-OWNER` for each keeper's use."""

import contextlib
import itertools
import os
from pathlib import Path

from controlplane_agents.agent.hardware import own_cgroups
from controlplane_schemas.names import escape

_OWN_LEAF = "agent"


def _is_delegated(group: Path) -> bool:
    for name in ("trusted.delegate", "user.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(group, name) == b"1"
    return False


def _take(group: Path) -> str:
    if "memory" not in (group / "cgroup.controllers").read_text().split():
        raise OSError("it does not have the memory controller")
    # A group that shares out its memory may hold no process itself.
    if str(os.getpid()) in (group / "cgroup.procs").read_text().split():
        (group / _OWN_LEAF).mkdir(exist_ok=True)
        (group / _OWN_LEAF / "cgroup.procs").write_text(str(os.getpid()))
    (group / "cgroup.subtree_control").write_text("+memory")
    return str(group)


def take_subtree(named: str | None, root: Path = Path("/")) -> str | None:
    """The one that is named, or that systemd has marked as delegated. To be able to write to one is no such sign."""
    if named:
        try:
            return _take(Path(named).absolute())
        except OSError as error:
            why = f"{named} is not a usable cgroup v2 folder: {error.strerror or error}"
            raise ValueError(f"--cgroup: {why}") from None
    for group in itertools.islice(own_cgroups("", root), 1):
        group = group.parent if group.name == _OWN_LEAF else group
        if _is_delegated(group):
            with contextlib.suppress(OSError):
                return _take(group)
    return None


def hand_over(subtree: str, owner: str, keeper: int, uid: int, gid: int) -> str:
    """Move a keeper into its owner's branch, in which it may then make groups and move its tasks."""
    branch = Path(subtree, f"user-{escape(owner)}")
    (branch / "keeper").mkdir(parents=True, exist_ok=True)
    (branch / "cgroup.subtree_control").write_text("+memory")
    (branch / "keeper" / "cgroup.procs").write_text(str(keeper))
    for path in (branch, branch / "cgroup.procs"):
        with contextlib.suppress(FileNotFoundError):
            os.chown(path, uid, gid, follow_symlinks=False)
    return str(branch)
