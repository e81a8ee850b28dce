"""Reads the machine's process table, and signals what is in it."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import psutil

MARKER = "CPLANE_TASK"
"""In each task's environment: its keeper's token and its launch."""


class Found(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int


def find_process(pid: int) -> Found | None:
    """None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split(maxsplit=18)
    except OSError:
        return None
    # A process whose first thread has ended reads as a zombie while its others run.
    if fields and (fields[0] != b"Z" or fields[17] != b"1"):
        return Found(pid, int(fields[1]), int(fields[2]), int(fields[3]))
    return None


def living_processes() -> Iterator[Found]:
    return filter(None, map(find_process, psutil.pids()))


def marker_of(pid: int) -> str:
    try:
        return psutil.Process(pid).environ().get(MARKER, "")
    except (psutil.Error, OSError):
        return ""


def send_signal(target: int, number: int) -> None:
    """To a process, or to a group if `target` is negative."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)


def with_descendants(roots: list[Found], by_parent: dict[int, list[Found]]) -> list[Found]:
    family = list(roots)
    for process in family:
        family += by_parent.pop(process.pid, ())
    return family


def children_by_parent(processes: list[Found]) -> dict[int, list[Found]]:
    by_parent: dict[int, list[Found]] = {}
    for process in processes:
        by_parent.setdefault(process.parent, []).append(process)
    return by_parent
