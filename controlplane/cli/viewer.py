"""Prints a follower's output in whole lines, for `run` and `logs`."""

import os
import time
from typing import TYPE_CHECKING

from controlplane.cli.terminal import is_capable, say
from controlplane.cli.writer import Writer
from controlplane.client.follower import Follower
from controlplane.client.session import Session
from controlplane_agents.runtime.lines import Lines, StepNamer

if TYPE_CHECKING:
    from controlplane.cli.interactive import Interactive
    from controlplane.cli.progress import BelowOutput

_QUIET_REASONS = ("running", "fence", "queued", "ending")


class Viewer:
    def __init__(self, session: Session, label: bool, name_step: StepNamer | None = None) -> None:
        self.session = session
        self._name_step = name_step
        self.wake, self.waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.writer = Writer(self.waker)
        self.terminal: Interactive | None = None
        self.only_step: int | None = None
        self._label = label
        self._lines: Lines | None = None
        self._progress: BelowOutput | None = None
        self._reason = ""
        self._element: int | None = None

    def wait(self, *watch: int) -> set[int]:
        due = self._lines.next_due - time.monotonic() if self._lines and self.writer.has_room else 1.0
        ready = self.session.pump(min(1.0, due), [self.wake, *watch])
        if self.wake in ready:
            os.read(self.wake, 4096)
        return ready

    def show(self, follower: Follower) -> None:
        had_room = self.writer.has_room
        outputs, job, now = follower.advance(had_room), follower.job, time.monotonic()
        if job is None:
            return
        if self._lines is None:
            alone = (job.ntasks == 1 and job.elements is None) or self.terminal is not None
            if job.elements and follower.follows and is_capable(2):
                from controlplane.cli import progress

                self._progress = progress.BelowOutput(self.writer.add)
            self._lines = Lines(
                (self._progress or self.writer).add, self._label, alone, job.ntasks > 1, self._name_step
            )
        for output in outputs:
            if not follower.follows and output.element != self._element:
                self._element = output.element
                self._lines.flush()
            if self.only_step in (None, output.step):
                self._lines.feed(self.terminal.shown(output) if self.terminal else output, now)
        if not had_room:
            self._lines.postpone(now)
        self._lines.flush(None if follower.done else now)
        if self._progress:
            self._progress.update(job)
        self.writer.submit()
        if job.ended is None and job.reason not in (*_QUIET_REASONS, self._reason):
            say(f"job {job.label} is waiting: {job.message}")
        self._reason = job.reason

    def finished(self, follower: Follower) -> bool:
        return follower.done and self.writer.idle
