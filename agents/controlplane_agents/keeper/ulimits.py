"""Carries what a script has set with `ulimit` over to its steps, as Slurm does."""

import contextlib
import resource

from controlplane_schemas.limits import MAX_INTEGER

_NAMES = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
_RESOURCES: dict[str, int] = {name: getattr(resource, f"RLIMIT_{name}") for name in _NAMES}
_UNLIMITED = resource.RLIM_INFINITY


def changed_in(pid: int) -> dict[str, int]:
    """The soft limits in which a process differs from the keeper."""
    changed = {}
    with contextlib.suppress(ProcessLookupError, PermissionError):
        for name, which in _RESOURCES.items():
            if (soft := resource.prlimit(pid, which)[0]) != resource.getrlimit(which)[0]:
                changed[name] = soft if 0 <= soft <= MAX_INTEGER else _UNLIMITED
    return changed


def take_on(ulimits: dict[str, int]) -> None:
    """As far as this node's hard limits allow."""
    for name, soft in ulimits.items():
        hard = resource.getrlimit(_RESOURCES[name])[1]
        is_allowed = hard == _UNLIMITED or 0 <= soft <= hard
        resource.setrlimit(_RESOURCES[name], (soft if is_allowed else hard, hard))
