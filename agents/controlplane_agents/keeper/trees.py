"""Follows which processes descend from which task. It reads about each process once, so it may be asked often."""

import contextlib
import os
from typing import NamedTuple

import psutil

from controlplane_agents.keeper.processes import MARKER, Found, find_process


class Task(NamedTuple):
    pid: int
    """Also its session."""
    rank: int
    marker: str


class Trees:
    def __init__(self) -> None:
        self._strangers: dict[int, Found] = {}
        self._marks: dict[int, tuple[str, str]] = {}
        self._members: dict[int, tuple[Task, psutil.Process]] = {}
        """A process stays its task's, however it detaches itself later."""

    def find(self, tasks: list[Task]) -> dict[Task, list[psutil.Process]]:
        if not tasks:
            return {}
        living = set(psutil.pids())
        self._members = {pid: member for pid, member in self._members.items() if pid in living}
        self._marks = {pid: mark for pid, mark in self._marks.items() if pid in living}
        known, self._strangers = self._strangers, {}
        parents = {0, *(living & known.keys()), *self._members}
        for pid in living - self._members.keys():
            found = known.get(pid)
            if found is None or found.parent not in parents:  # It may have become the keeper's orphan.
                found = find_process(pid)
            if found:
                self._strangers[pid] = found
        self._claim(tasks)
        trees: dict[Task, list[psutil.Process]] = {}
        for task, process in self._members.values():
            trees.setdefault(task, []).append(process)
        return trees

    def _claim(self, tasks: list[Task]) -> None:
        by_pid = {task.pid: task for task in tasks}
        by_mark = {(task.marker, str(task.rank)): task for task in tasks}
        keeper = os.getpid()
        young: dict[int, list[int]] = {}
        claimed: list[tuple[int, Task]] = []
        for pid, found in self._strangers.items():
            task = by_pid.get(pid) or by_pid.get(found.session)
            if not task and found.parent in self._members:
                task = self._members[found.parent][0]
            if not task and found.parent == keeper:
                task = by_mark.get(self._mark(pid))
            if task:
                claimed.append((pid, task))
            else:
                young.setdefault(found.parent, []).append(pid)
        for pid, task in claimed:
            claimed += [(child, task) for child in young.pop(pid, ())]
            with contextlib.suppress(psutil.Error):
                self._members[pid] = (task, psutil.Process(pid))

    def _mark(self, pid: int) -> tuple[str, str]:
        """An orphan in a session of its own is known only by its environment."""
        if pid not in self._marks:
            with contextlib.suppress(psutil.Error, OSError):
                if variables := psutil.Process(pid).environ():  # Empty for a moment during an exec.
                    self._marks[pid] = (variables.get(MARKER, ""), variables.get("CPLANE_RANK", ""))
        return self._marks.get(pid, ("", ""))
