"""What the parts of one allocation share while any of them is running on this node."""

import signal
from collections.abc import Callable
from functools import partial

from controlplane_agents.keeper.processes import send_signal
from controlplane_agents.keeper.sampler import Budget, Sampler
from controlplane_agents.keeper.tools import Tools
from controlplane_agents.keeper.trees import Task
from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.limits import MIB


class Commons:
    def __init__(self, node: str, sampler: Sampler, fail_job: Callable[[Cause], None]) -> None:
        self.users = 0
        self.tools: Tools | None = None
        self._node = node
        self._sampler = sampler
        self._fail_job = fail_job
        self._budget = Budget(0, self._on_excess)

    def add_task(self, task: Task) -> None:
        self._budget.tasks.append(task)

    def limit_memory(self, mib: int) -> None:
        """Each part has a limit of its own, but steps that run side by side could pass the job's together."""
        self._budget.limit = mib * MIB
        self._sampler.add(self._budget)

    def _on_excess(self, budget: Budget, _: int, use: int, pids: list[int]) -> None:
        if self.users:
            numbers = f"used {-(-use // MIB)} MiB together, and the limit is {budget.limit // MIB} MiB"
            message = f"its steps on {self._node} ran out of memory: they {numbers}; ask for more with --mem"
            self._fail_job(
                {**causes.cause("failed", "memory_limit", 128 + signal.SIGKILL, message), "node": self._node}
            )
            for pid in pids:
                send_signal(pid, signal.SIGKILL)

    def leave(self, marker: str) -> None:
        self._budget.tasks = [task for task in self._budget.tasks if task.marker != marker]
        self.users -= 1
        if not self.users:
            self._sampler.discard(self._budget)
            if self.tools:
                self.tools.remove()


class AllCommons:
    def __init__(self, node: str, sampler: Sampler, fail_job: Callable[[int, Cause], None]) -> None:
        self._new: Callable[[int], Commons] = lambda allocation: Commons(node, sampler, partial(fail_job, allocation))
        self._by_allocation: dict[int, Commons] = {}

    def join(self, allocation: int) -> Commons:
        commons = self._by_allocation[allocation] = self._by_allocation.get(allocation) or self._new(allocation)
        commons.users += 1
        return commons

    def leave(self, allocation: int, marker: str) -> None:
        self._by_allocation[allocation].leave(marker)
        if not self._by_allocation[allocation].users:
            del self._by_allocation[allocation]
