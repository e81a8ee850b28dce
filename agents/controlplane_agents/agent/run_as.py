"""Which Unix user runs an owner's tasks."""

import os
import pwd
from typing import NamedTuple


class Unserved(Exception):
    """The node cannot run this owner's tasks. The message goes on from "node NAME"."""


class RunAs(NamedTuple):
    user: str | None = None
    """Run everyone's tasks as this user."""
    allowed: frozenset[str] = frozenset()
    """The owners to serve besides the agent's own account. A root agent with no such list serves all."""

    def check(self) -> None:
        if self.user is None:
            return
        entry = _lookup(self.user)
        if entry is None:
            raise ValueError(f"--run-as: this machine has no user {self.user!r}")
        if os.geteuid() not in (0, entry.pw_uid):
            raise ValueError(f"--run-as: only root can run tasks as {self.user}")

    def unix_user(self, owner: str, own_account: str) -> pwd.struct_passwd | None:
        """None for the agent's own user."""
        is_root = os.geteuid() == 0
        if (self.allowed or not is_root) and owner != own_account and owner not in self.allowed:
            raise Unserved(f"does not run tasks for {owner}; start its agent with --allow-user {owner}")
        if not is_root:
            return None
        entry = _lookup(self.user or owner)
        if entry is None:
            raise Unserved(f"has no Unix user {self.user or owner}; create one, or start its agent with --run-as USER")
        if entry.pw_uid == 0 and self.user is None:
            raise Unserved("does not run tasks as root, unless its agent is started with --run-as root")
        return entry if entry.pw_uid else None


def _lookup(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except (KeyError, ValueError):
        return None
