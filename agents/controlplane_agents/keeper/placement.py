"""Which of the node's CPUs and GPUs each task of a part gets."""

import contextlib
import os
from collections.abc import Iterator

from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.keeper import KeeperSettings
from controlplane_schemas.events.nodes import Launch

_ALL_CPUS = os.sched_getaffinity(0)


class Placement:
    def __init__(self, settings: KeeperSettings, spec: JobSpec, launch: Launch, tasks: int) -> None:
        cpus, gpus, cpu_ids = settings["pin_to"], settings["gpus"], launch.get("cpu_ids", ())
        # An order may be older than a restart of the agent with less to offer.
        self._cpus = [cpus[at] for at in cpu_ids] if max(cpu_ids, default=0) < len(cpus) else []
        self.gpus = [gpus[at] for at in launch.get("gpu_ids", ()) if at < len(gpus)]
        # A script, or a spawned step, has no CPUs or GPUs of its own.
        borrows = "caller" not in launch and (launch.get("step", 0) > 0 or "batch" in spec)
        cpus_each, gpus_each = spec.get("cpus_per_task", 1), spec.get("gpus_per_task", 0)
        shares_cpus = borrows or spec.get("exclusive") or tasks * cpus_each > len(self._cpus)
        self._cpus_each = 0 if shares_cpus else cpus_each
        self._gpus_each = 0 if borrows or tasks * gpus_each > len(self.gpus) else gpus_each
        self.crowded = bool(self._cpus) and (borrows or tasks > len(self._cpus))
        """Its tasks are confined to CPUs that they must take turns on."""

    def cpus(self, local_rank: int) -> list[int]:
        each = self._cpus_each
        return self._cpus[local_rank * each : (local_rank + 1) * each] if each else self._cpus

    def visible_gpus(self, local_rank: int) -> str:
        each = self._gpus_each
        return ",".join(self.gpus[local_rank * each : (local_rank + 1) * each] if each else self.gpus)


@contextlib.contextmanager
def pinned(cpus: list[int]) -> Iterator[None]:
    """Confines this thread alone, and so a process that it starts, from its first instruction."""
    if not cpus:
        yield
        return
    with contextlib.suppress(OSError):  # A CPU may have gone offline.
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, _ALL_CPUS)
