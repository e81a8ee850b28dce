"""Holds the tasks of one part to their memory limit."""

import contextlib
import signal
from collections.abc import Callable

from controlplane_agents.keeper.cgroup import Cgroup
from controlplane_agents.keeper.processes import send_signal
from controlplane_agents.keeper.sampler import Budget, Sampler
from controlplane_agents.keeper.trees import Task
from controlplane_schemas.events.jobs import MemoryLimit
from controlplane_schemas.limits import MIB


class MemoryGuard:
    """It samples even with a cgroup: a task joins that only after its start, and may have forked by then."""

    def __init__(
        self, limit: MemoryLimit, marker: str, sampler: Sampler, branch: str | None, blame: Callable[[int, str], None]
    ) -> None:
        """`blame` gets a rank, and what to say of it."""
        self._mib = limit["mib"]
        self._whole_part = limit["per"] == "node"
        self._marker = marker
        self._sampler = sampler
        self._branch = branch
        self._blame = blame
        self._budgets: dict[int | None, Budget] = {}
        self._cgroups: dict[int | None, Cgroup] = {}
        self._running: set[int] = set()
        self._blamed: set[Budget] = set()

    def _key(self, rank: int) -> int | None:
        return None if self._whole_part else rank

    def confine(self, rank: int, pid: int) -> None:
        """In the spawning thread, since moving a process can take milliseconds."""
        if self._branch:
            key = self._key(rank)
            with contextlib.suppress(OSError):
                if key not in self._cgroups:
                    name = f"{self._marker}.{'all' if key is None else key}"
                    self._cgroups[key] = Cgroup(self._branch, name, self._mib * MIB)
                self._cgroups[key].add(pid)

    def add(self, rank: int, pid: int) -> None:
        if (key := self._key(rank)) not in self._budgets:
            self._budgets[key] = Budget(self._mib * MIB, self._on_excess)
            self._sampler.add(self._budgets[key])
        self._budgets[key].tasks.append(Task(pid, rank, self._marker))
        self._running.add(rank)

    def passed_limit(self, rank: int, peak_bytes: int) -> bool:
        """Judge a task that has just ended. Its peak catches what came and went between two samples."""
        self._running.discard(rank)
        budget, cgroup = self._budgets[self._key(rank)], self._cgroups.get(self._key(rank))
        if cgroup and cgroup.killed_at_limit:
            self._on_excess(budget, rank, max(cgroup.peak_mib, self._mib) * MIB, [])
        elif budget.exceeded:
            self._on_excess(budget, rank, budget.peak, [])
        elif budget.most_shared < budget.limit / 4 and peak_bytes - budget.most_shared > budget.limit:
            # That peak counts mapped files and shared memory in full, so it says nothing of a task that has much.
            self._on_excess(budget, rank, peak_bytes, [])
        return budget in self._blamed

    def _on_excess(self, budget: Budget, rank: int, use: int, pids: list[int]) -> None:
        if not self._budgets:
            return
        budget.exceeded, budget.peak = True, max(budget.peak, use)
        for target in (*(-task.pid for task in budget.tasks if task.rank in self._running), *pids):
            send_signal(target, signal.SIGKILL)
        if budget not in self._blamed:
            self._blamed.add(budget)
            who, flag = ("the job's tasks there", "--mem") if self._whole_part else ("it", "--mem-per-task")
            numbers = f"{who} used {-(-use // MIB)} MiB, and the limit is {self._mib} MiB"
            self._blame(rank, f"ran out of memory: {numbers}; ask for more with {flag}")

    def close(self) -> int:
        """The highest use that was seen, in bytes."""
        budgets, self._budgets = self._budgets.values(), {}
        for budget in budgets:
            self._sampler.discard(budget)
        for cgroup in self._cgroups.values():
            cgroup.remove()
        return max((budget.peak for budget in budgets), default=0)
