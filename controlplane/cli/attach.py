"""Joins this process's streams and signals to a job."""

import errno
import os
import signal
import time

from controlplane.cli.terminal import in_foreground, say, tally
from controlplane.cli.viewer import Viewer
from controlplane.client.follower import Follower
from controlplane.client.results import Job
from controlplane.client.sender import InputSender
from controlplane.client.session import Call, Session
from controlplane.errors import Refused
from controlplane_schemas import causes

_LAST_OUTPUT_SECONDS = 2.0
_LAST_ANSWER_SECONDS = 1.0


def outcome(job: Job) -> int:
    if job.state != "completed":
        say(causes.outcome(f"job {job.label}", job.state, job.message))
        if job.elements and job.state != "cancelled":
            say(f"its elements: {tally(job.elements)}; see `cplane show {job.id}`")
    return job.exit_code or 0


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
