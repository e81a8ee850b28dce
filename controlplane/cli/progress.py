"""One line on stderr that shows how far a long wait has come. Only a terminal gets it."""

import contextlib
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from controlplane.cli import terminal
from controlplane.cli.tables import shortened
from controlplane.client.results import Job
from controlplane.errors import ControlPlaneError
from controlplane_schemas.names import printable

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_POLL_SECONDS = 0.25
_BAR_WIDTH = 20
_UNFINISHED = ("pending", "running")


def bar(label: str, done: int, total: int, rest: str) -> str:
    return f"{label} [{('#' * (_BAR_WIDTH * done // (total or 1))).ljust(_BAR_WIDTH, '.')}] {done:,} of {total:,}{rest}"


def of_jobs(jobs: Sequence[Job]) -> str:
    """Each element of an array counts as one."""
    if len(jobs) == 1 and not jobs[0].elements:
        return f"job {jobs[0].label} is {jobs[0].state}" + f": {jobs[0].message}" * bool(jobs[0].message)
    counts = Counter[str]()
    for job in jobs:
        counts.update(job.elements or [job.state])
    done = sum(count for state, count in counts.items() if state not in _UNFINISHED)
    others = {state: count for state, count in counts.items() if state != "completed"}
    return bar("ended", done, counts.total(), f"; {terminal.tally(others)}" if others else "")


def of_devices(action: str, counts: Mapping[str, int], goal: str | None) -> str:
    rest = {state: count for state, count in counts.items() if state != goal}
    if goal is None:
        return f"{action}: {terminal.tally(rest)}"
    return bar(action, counts.get(goal, 0), sum(counts.values()), f" {goal}" + f"; {terminal.tally(rest)}" * bool(rest))


class ProgressLine:
    """It stays away until the wait has turned out to be long, and while the command is in the background."""

    def __init__(self, write: Callable[[bytes], object] = lambda data: os.write(2, data)) -> None:
        self._write = write
        self._due = time.monotonic() + _QUIET_SECONDS
        self._is_drawn = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def draw(self, text: str) -> None:
        self._due = time.monotonic() + _REDRAW_SECONDS
        if terminal.in_foreground(2):
            terminal.progress_lines.add(self)
            self._is_drawn = True
            line = shortened(printable(text), terminal.screen_size(2).columns - 1)
            self._send(f"{line}{terminal.ERASE}\r")

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._send(terminal.ERASE)

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._write(text.encode())


@contextlib.contextmanager
def counting(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """For work that tells how many of its jobs are done."""
    line = ProgressLine()

    def draw(done: int, total: int) -> None:
        if line.is_due:
            line.draw(bar(label, done, total, " jobs"))

    try:
        yield draw if terminal.is_capable(2) else None
    finally:
        line.erase()


@contextlib.contextmanager
def polling(look: Callable[[], str]) -> Iterator[None]:
    """For a call that blocks: a thread asks `look` for the line meanwhile, in at most a fifth of the time."""
    line, over, turn = ProgressLine(), threading.Event(), threading.Lock()

    def poll() -> None:
        pause = _QUIET_SECONDS
        while not over.wait(pause):
            began = time.monotonic()
            with contextlib.suppress(ControlPlaneError):  # The call itself reports that.
                text = look()
                with turn:
                    if not over.is_set():
                        line.draw(text)
            pause = max(_POLL_SECONDS, 4 * (time.monotonic() - began))

    if terminal.is_capable(2):
        threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        with turn:
            over.set()
            line.erase()


class BelowOutput:
    """Keeps an attached array's line below its output, by sending both the same way."""

    def __init__(self, add: Callable[[str, bytes], None]) -> None:
        self._add = add
        self._line = ProgressLine(lambda data: add("stderr", data))
        self._is_within_a_line = False
        # Whoever reads a pipe may write to the same terminal at any time.
        self._is_wanted = not stat.S_ISFIFO(os.fstat(1).st_mode)
        self._shared = ("stdout", "stderr") if os.isatty(1) else ("stderr",)

    def add(self, stream: str, data: bytes) -> None:
        if stream in self._shared:
            self._line.erase()
            self._is_within_a_line = not data.endswith(b"\n")
        self._add(stream, data)

    def update(self, job: Job) -> None:
        if job.state != "running":
            self._line.erase()
        elif self._is_wanted and self._line.is_due and not self._is_within_a_line:
            self._line.draw(of_jobs([job]))
