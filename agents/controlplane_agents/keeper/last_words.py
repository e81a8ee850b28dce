"""The last that a task wrote to stderr, which goes with the report of its failure."""

import asyncio
import os
import stat
from collections.abc import Callable
from functools import partial

from controlplane_agents.keeper.children import Children
from controlplane_agents.keeper.output import TAIL_BYTES

_TAIL_LINES = 10
_TAIL_CHARACTERS = 2000
_READ_SECONDS = 1.0


def last_lines(data: bytes) -> str:
    lines = data.decode(errors="replace").rstrip().split("\n")
    return "\n".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]


def _end_of_file(path: str, start: int) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # To read a pipe or a terminal would take another's input.
            return b""
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            return os.pread(file.fileno(), TAIL_BYTES, max(start if start <= size else 0, size - TAIL_BYTES))
    except OSError:
        return b""


def read_end(children: Children, path: str, start: int, then: Callable[[bytes], None]) -> None:
    """Give `then` the end of what a file has from `start` on, or nothing if its file system does not answer."""

    def answer(data: bytes) -> None:
        if not timer.cancelled():
            timer.cancel()
            then(data)

    timer = asyncio.get_running_loop().call_later(_READ_SECONDS, answer, b"")
    children.in_thread(lambda: partial(answer, _end_of_file(path, start)))
