"""Finds every descendant of a task, however it has detached itself, and ends it with its job."""

import asyncio
import contextlib
import itertools
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

import psutil

from controlplane_agents.keeper.children import Children
from controlplane_agents.keeper.processes import (
    Found,
    children_by_parent,
    find_process,
    living_processes,
    marker_of,
    send_signal,
    with_descendants,
)

_SESSIONS_FILE = "sessions"
_RECORD_SECONDS = 0.05
_REST_FACTOR = 2
_UNKILLABLE_SECONDS = 10.0


class _Sweep(NamedTuple):
    kill_at: float
    done: Callable[[], None]


def recorded_sessions() -> set[int]:
    """Those of an earlier keeper whose leader still lives. A process younger than the record only reuses its pid."""
    found = set()
    with contextlib.suppress(FileNotFoundError, ValueError), open(_SESSIONS_FILE) as file:
        written = os.fstat(file.fileno()).st_mtime
        for pid in map(int, file.read().split()):
            with contextlib.suppress(psutil.Error):
                if psutil.Process(pid).create_time() <= written:
                    found.add(pid)
    return found


def tasks_of_dead_keeper(token: str, recorded: set[int]) -> set[int]:
    """Those that carry its marker or are in a recorded session, all that share a session with one, and their young."""
    processes = list(living_processes())
    sessions = recorded | {each.session for each in processes if marker_of(each.pid).startswith(f"{token}.")}
    roots = [each for each in processes if each.session in sessions]
    return {each.pid for each in with_descendants(roots, children_by_parent(processes))}


class Sweeper:
    """Reading all of /proc is slow, so it happens only when orphans exist or a job is stopped, and for all at once."""

    def __init__(self, children: Children, token: str, warn: Callable[[str], None]) -> None:
        self._children = children
        self._token = token
        self._warn = warn
        self._loop = asyncio.get_running_loop()
        self._sessions: dict[int, list[int]] = {}
        """For each running launch, the pids of its tasks, which are also their sessions and groups."""
        self._suspects: dict[int, set[int]] = {}
        """For each orphan, the launches that it may have come from."""
        self._signals: list[tuple[int, int]] = []
        self._sweeps: dict[int, _Sweep] = {}
        self._next_scan: asyncio.TimerHandle | None = None
        self._next_record: asyncio.TimerHandle | None = None
        self._rested_at = 0.0

    def begin(self, launch: int) -> None:
        self._sessions[launch] = []

    def add_task(self, launch: int, pid: int) -> None:
        self._sessions[launch].append(pid)
        if self._next_record is None:
            self._next_record = self._loop.call_later(_RECORD_SECONDS, self._record)

    def _record(self) -> None:
        """For a successor, which cannot otherwise recognize a task that has cleared its environment."""
        self._next_record = None
        with contextlib.suppress(OSError):
            with open(f"{_SESSIONS_FILE}.new", "w") as file:
                file.write(" ".join(map(str, itertools.chain.from_iterable(self._sessions.values()))))
            os.replace(f"{_SESSIONS_FILE}.new", _SESSIONS_FILE)

    def marker(self, launch: int) -> str:
        return f"{self._token}.{launch}"

    def trace(self, pid: int) -> list[int]:
        """The launch that a process descends from. For an orphan in a session of its own, all that it may be from."""
        launch_of = {pid: launch for launch, pids in self._sessions.items() for pid in pids}
        while process := find_process(pid):
            if process.session in launch_of:
                return [launch_of[process.session]]
            if process.parent == os.getpid():
                return list(self._sessions)
            pid = process.parent
        return []

    def signal_others(self, launch: int, number: int) -> None:
        """Signal the descendants that have left their task's process group."""
        self._signals.append((launch, number))
        self._schedule()

    def finish(self, launch: int, kill_at: float, done: Callable[[], None]) -> None:
        """The tasks have ended. Call `done` once what they left behind has too, killing it at `kill_at`."""
        if self._children.has_orphans():
            self._sweeps[launch] = _Sweep(kill_at, done)
            self._schedule()
        else:
            self._sweeps.pop(launch, None)
            del self._sessions[launch]
            done()

    def _schedule(self) -> None:
        if self._next_scan is None:
            self._next_scan = self._loop.call_at(self._rested_at, self._scan)

    def _scan(self) -> None:
        self._next_scan = None
        began = self._loop.time()
        families = self._families()
        self._children.reap()  # So that orphans which have just ended are in their job's accounts.
        now = self._loop.time()
        self._rested_at = now + _REST_FACTOR * (now - began)
        signals, self._signals = self._signals, []
        for launch, number in signals:
            groups = set(self._sessions.get(launch, ()))
            for process in families.get(launch, ()):
                if process.group not in groups:
                    send_signal(process.pid, number)
        for launch, sweep in list(self._sweeps.items()):
            family = families.get(launch, [])
            if now >= sweep.kill_at:
                for process in family:
                    send_signal(process.pid, signal.SIGKILL)
            if family and now < sweep.kill_at + _UNKILLABLE_SECONDS:
                continue
            if family:
                self._warn(f"process {family[0].pid} of launch {launch} cannot be killed")
            del self._sweeps[launch], self._sessions[launch]
            sweep.done()
        if self._sweeps:
            self._schedule()

    def _families(self) -> dict[int, list[Found]]:
        by_parent = children_by_parent(list(living_processes()))
        launch_of = {pid: launch for launch, pids in self._sessions.items() for pid in pids}
        roots: dict[int, list[Found]] = {}
        suspects: dict[int, set[int]] = {}
        for child in by_parent.get(os.getpid(), ()):
            if child.session in launch_of:
                owner = launch_of[child.session]
            elif child.pid in self._children.watched:
                continue  # A helper of the keeper's own.
            else:
                possible = suspects[child.pid] = self._suspects_of(child.pid) & self._sessions.keys()
                # One that cannot be told apart lives until the last job that may have started it ends.
                if not possible or (len(possible) > 1 and not possible <= self._sweeps.keys()):
                    continue
                owner = max(possible)
            roots.setdefault(owner, []).append(child)
        self._suspects = suspects
        return {launch: with_descendants(found, by_parent) for launch, found in roots.items()}

    def _suspects_of(self, pid: int) -> set[int]:
        if len(known := self._suspects.get(pid, set())) == 1:
            return known
        token, _, launch = marker_of(pid).partition(".")
        return {int(launch)} if token == self._token and launch.isdecimal() else known or set(self._sessions)
