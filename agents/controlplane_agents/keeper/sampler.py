"""Measures the process trees of tasks that have a memory limit, in a thread that sleeps while there are none."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable

import psutil

from controlplane_agents.keeper.trees import Task, Trees

_PERIOD_SECONDS = 0.05
_REST_FACTOR = 4
_GROWTH_WORTH_MEASURING = 1.1


class Budget:
    """One limit, and the tasks that share it. Sizes are in bytes."""

    def __init__(self, limit: int, on_excess: Callable[["Budget", int, int, list[int]], None]) -> None:
        self.limit = limit
        self.on_excess = on_excess
        """Gets the rank that uses most, the whole use, and the processes. It is repeated while any is left."""
        self.tasks: list[Task] = []
        self.peak = 0
        self.most_shared = 0
        """The most that one process was seen to have resident of files and shared memory."""
        self.exceeded = False
        self.measured_at = 0
        """The highest resident size for which the exact use was worked out."""


def _exact_use(pid: int, resident: int) -> int:
    """Its proportional share of each page, leaving out those of files, which the kernel can drop."""
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            sizes = {words[0]: words[1] for words in map(bytes.split, file)}
    except PermissionError:
        return resident
    except OSError:
        return 0
    return (int(sizes.get(b"Pss:", 0)) - int(sizes.get(b"Pss_File:", 0))) * 1024


class Sampler:
    def __init__(self, on_loop: Callable[..., None], warn: Callable[[str], None]) -> None:
        self._on_loop = on_loop
        self._warn = warn
        self._budgets: set[Budget] = set()
        self._trees = Trees()
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, budget: Budget) -> None:
        self._budgets.add(budget)
        self._wanted.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def discard(self, budget: Budget) -> None:
        self._budgets.discard(budget)

    def _run(self) -> None:
        while True:
            self._wanted.wait()
            self._wanted.clear()
            took = 0.0
            while self._budgets:
                time.sleep(max(_PERIOD_SECONDS, _REST_FACTOR * took))
                began = time.thread_time()
                try:
                    self._sample(self._budgets.copy())
                except Exception:  # Such as too many open files. The limits must hold again afterwards.
                    self._on_loop(self._warn, f"memory could not be sampled\n{traceback.format_exc()}")
                    time.sleep(1)
                took = time.thread_time() - began
            self._trees = Trees()  # Its pids may be reused before the next look.

    def _sample(self, budgets: set[Budget]) -> None:
        trees = self._trees.find([task for budget in budgets for task in budget.tasks])
        for budget in budgets:
            resident: dict[int, int] = {}
            by_rank: dict[int, int] = {}
            for task in budget.tasks:
                for process in trees.get(task, ()):
                    with contextlib.suppress(psutil.Error):
                        memory = process.memory_info()
                        resident[process.pid] = memory.rss
                        by_rank[task.rank] = by_rank.get(task.rank, 0) + memory.rss
                        budget.most_shared = max(budget.most_shared, memory.shared)
            if any(resident.values()) and (budget.exceeded or self._exceeds(budget, resident)):
                budget.exceeded = True
                largest = max(by_rank, key=by_rank.__getitem__)
                self._on_loop(budget.on_excess, budget, largest, budget.peak, list(resident))

    @staticmethod
    def _exceeds(budget: Budget, resident: dict[int, int]) -> bool:
        total = sum(resident.values())
        if total <= min(budget.limit, budget.measured_at * _GROWTH_WORTH_MEASURING):
            return False
        budget.measured_at = max(budget.measured_at, total)
        use = sum(_exact_use(*each) for each in resident.items())
        if use > budget.peak and len(resident) > 1:
            # Pages count twice while a vforked child has yet to exec, or if a sharer exits between two readings.
            use = min(use, sum(_exact_use(*each) for each in resident.items()))
        budget.peak = max(budget.peak, use)
        return use > budget.limit
