"""Joins this process's streams and signals to a job."""

import errno
import os
import signal
import time
from typing import TYPE_CHECKING

from controlplane.cli.terminal import in_foreground, is_capable, say
from controlplane.cli.writer import Writer
from controlplane.client.follower import Follower
from controlplane.client.results import Job
from controlplane.client.sender import InputSender
from controlplane.client.session import Call, Session
from controlplane.errors import Refused
from controlplane_agents.runtime.lines import Lines, StepNamer
from controlplane_schemas import causes

if TYPE_CHECKING:
    from controlplane.cli.interactive import Interactive
    from controlplane.cli.progress import BelowOutput

_QUIET_REASONS = ("running", "fence", "queued", "ending")
_LAST_OUTPUT_SECONDS = 2.0
_LAST_ANSWER_SECONDS = 1.0


def outcome(job: Job) -> int:
    if job.state != "completed":
        say(causes.outcome(f"job {job.label}", job.state, job.message))
    return job.exit_code or 0


class Viewer:
    """Prints a follower's output in whole lines."""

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


class Attachment:
    """`cplane run`. The job ends when this process is told to, or when its reader leaves."""

    def __init__(self, session: Session, signals: list[int], label: bool) -> None:
        """`signals` grows as they arrive."""
        self._session = session
        self._viewer = Viewer(session, label)
        self._signals = signals
        self._signals_seen = 0
        self._cancel: Call | None = None
        self._leave_at = float("inf")
        signal.set_wakeup_fd(self._viewer.waker, warn_on_full_buffer=False)

    def run(self, submission: Call) -> int:
        job_id = self._accepted(submission)
        if job_id is None:
            return 128 + self._signals[0]
        viewer, spec = self._viewer, submission.request["spec"]
        follower = Follower(self._session, job_id, None, follow=True, attached=True)
        if "terminal" in spec:
            from controlplane.cli.interactive import Interactive

            viewer.terminal = Interactive(lambda: self._signals.append(signal.SIGHUP))
        try:
            is_over = self._follow(job_id, follower, InputSender(self._session, follower) if spec["stdin"] else None)
        finally:
            if viewer.terminal:
                viewer.terminal.leave()
        return self._exit_code(follower) if is_over else 128 + self._signals[0]

    def _follow(self, job_id: int, follower: Follower, sender: InputSender | None) -> bool:
        viewer, terminal = self._viewer, self._viewer.terminal
        while not viewer.finished(follower):
            if not self._react(job_id, follower.job):
                return False
            reading = sender and sender.room and follower.first_rank and in_foreground(0)
            ready = viewer.wait(*([0] if reading else ()))
            if sender and reading and 0 in ready:
                typed = _read_input(sender)
                if terminal:
                    terminal.watch_keys(typed)
            viewer.show(follower)
            if sender and terminal and follower.first_rank:
                terminal.follow(sender)
            if sender:
                sender.advance()
        return True

    def _accepted(self, call: Call) -> int | None:
        give_up = float("inf")
        while not call.done:
            self._viewer.wait()
            if self._signals and not (call.unanswered or call.done):
                return None
            if len(self._signals) > 1:
                give_up = min(give_up, time.monotonic() + _LAST_ANSWER_SECONDS)
            if time.monotonic() > give_up and not call.done:
                raise self._session.unreachable(call)
        return int(call.result()["job"])

    def _react(self, job_id: int, job: Job | None) -> bool:
        """Pass signals on as cancels. False when it is time to leave without the rest of the output."""
        if self._viewer.writer.error and not self._signals:
            self._signals.append(signal.SIGPIPE)
        count, is_over = len(self._signals), job is not None and job.ended is not None
        if count > self._signals_seen:
            leaves = count > 2 and self._cancel is not None
            if leaves and not is_over:
                say(f"leaving job {job_id} behind; check on it with `cplane show {job_id}`")
            if leaves or (is_over and count > 1):
                return False
            self._signals_seen = count
            first = signal.SIGINT if self._signals[0] == signal.SIGINT else signal.SIGTERM
            request = {"type": "job.cancel", "job": job_id, "signal": int(first if count == 1 else signal.SIGKILL)}
            self._cancel = self._session.start(request)
        if self._cancel and self._cancel.error and not isinstance(self._cancel.error, Refused):
            say(f"job {job_id} may still be running; end it with `cplane cancel {job_id}`")
            raise self._cancel.error
        if count and is_over:
            self._leave_at = min(self._leave_at, time.monotonic() + _LAST_OUTPUT_SECONDS)
        return time.monotonic() < self._leave_at

    def _exit_code(self, follower: Follower) -> int:
        assert follower.job
        error = self._viewer.writer.error
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        if error:
            say(f"cannot write the output: {error.strerror}; `cplane logs {follower.job.id}` has it")
            return 1
        code = outcome(follower.job)
        for gap in follower.gaps:
            say(str(gap))
        return code or (causes.CLUSTER_FAULT if follower.gaps else 0)


def _read_input(sender: InputSender) -> bytes:
    data = b""
    try:
        sender.add(data := os.read(0, sender.room))
    except OSError as error:
        if error.errno != errno.EAGAIN and in_foreground(0):
            if error.errno not in (errno.EBADF, errno.EIO):
                say(f"cannot read the input: {error.strerror}")
            sender.add(b"")
    return data
