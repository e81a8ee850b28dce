"""Finds what this node has to offer, within the limits of its container. It only reads."""

import contextlib
import glob
import itertools
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from controlplane_agents.agent.spec import Hardware
from controlplane_schemas.limits import MIB

_GPU_NAME = re.compile(r"[0-9]+|(GPU|MIG)-\S+")
_MOST_LABELS = 256


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def own_cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1's hierarchy for `controller`, or for "" in version 2's."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return
    own = next((Path(path) for _, names, path in groups if controller in names.split(",")), None)
    for mount in mounts:
        kind, options = mount[-3], mount[-1].split(",")
        if own and ((kind == "cgroup" and controller in options) if controller else kind == "cgroup2"):
            # A container's mount may show only its own branch.
            below = own.relative_to(mount[3]) if own.is_relative_to(mount[3]) and ".." not in own.parts else Path()
            yield from (root / mount[4].lstrip("/") / each for each in (below, *below.parents))
            return


def _cpu_quotas(root: Path) -> Iterator[int]:
    pairs = [_words(group / "cpu.max") for group in own_cgroups("", root)]
    pairs += [
        _words(each / "cpu.cfs_quota_us") + _words(each / "cpu.cfs_period_us") for each in own_cgroups("cpu", root)
    ]
    for pair in pairs:
        with contextlib.suppress(ValueError, ZeroDivisionError):
            quota, period = map(int, pair)
            if quota > 0:
                yield max(1, quota // period)


def _memory_mib(root: Path) -> int:
    words = _words(root / "proc/meminfo")
    limits = [word for group in own_cgroups("", root) for word in _words(group / "memory.max")]
    limits += [word for group in own_cgroups("memory", root) for word in _words(group / "memory.limit_in_bytes")]
    total = int(words[words.index("MemTotal:") + 1]) * 1024
    return min([total, *(int(limit) for limit in limits if limit.isdecimal())]) // MIB


def _gpus(declared: int | None, environment: Mapping[str, str], root: Path) -> list[str]:
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA too stops at the first entry that names no device, such as -1.
        names = list(dict.fromkeys(itertools.takewhile(_GPU_NAME.fullmatch, map(str.strip, listed.split(",")))))
        if names and (declared or 0) > len(names):
            raise ValueError(f"--gpus: CUDA_VISIBLE_DEVICES allows only {len(names)}; unset it, or offer fewer")
        if names or declared is None:
            return names[:declared]
    if declared is None:
        # Device files come first: in a container, /proc lists the host's GPUs. CUDA counts those it can open from 0.
        patterns = ("dev/nvidia[0-9]*", "proc/driver/nvidia/gpus/*")
        declared = next(filter(None, (len(glob.glob(pattern, root_dir=root)) for pattern in patterns)), 0)
    return [str(number) for number in range(declared)]


def detect(
    cpus: int | None = None,
    memory_mib: int | None = None,
    gpus: int | None = None,
    labels: Sequence[str] = (),
    environment: Mapping[str, str] = os.environ,
    root: Path = Path("/"),
) -> Hardware:
    """What is declared wins over what is found. Raises ValueError for a declaration that cannot hold."""
    allowed = sorted(os.sched_getaffinity(0))
    real = min([len(allowed), *_cpu_quotas(root)])
    cpus = cpus or real
    automatic = [] if any(label.startswith("arch=") for label in labels) else [f"arch={platform.machine()}"]
    all_labels = sorted({*automatic, *labels})
    if len(all_labels) > _MOST_LABELS:
        raise ValueError(f"--label: a node may have {_MOST_LABELS} labels, with its arch")
    # A quota is time on any CPU. Pinned, every container of a host would crowd onto its first few.
    pin_to = allowed[:cpus] if cpus <= real == len(allowed) else []
    return Hardware(cpus, memory_mib or _memory_mib(root), _gpus(gpus, environment, root), all_labels, pin_to)
