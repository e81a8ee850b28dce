"""`run` and `submit`. What follows a job is imported only once the job is on its way."""

import contextlib
import os
import signal

from controlplane import settings
from controlplane.cli.job_flags import LABEL, Flag, JobParser
from controlplane.cli.terminal import say
from controlplane.client.connecting import new_session
from controlplane.client.spec import Origin, submission


def _has_input() -> bool:
    return not os.path.samestat(os.fstat(0), os.stat(os.devnull))


def _collect_signals() -> list[int]:
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: received.append(number))
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    return received


def run(words: list[str]) -> int:
    description = "Run a job. Its output streams back, and its exit code becomes this command's."
    flags, command, options = JobParser("run", description, [LABEL]).parse(words)
    chosen = settings.load(flags.get("broker"))
    runs_once = not any(map(flags.get, ("array", "each_line", "retries", "service")))
    request = submission(command, options, Origin(chosen), attached=True, stdin=runs_once and _has_input())
    with contextlib.closing(new_session(chosen, say)) as session:
        signals = _collect_signals()
        session.connect()
        if signals:
            return 128 + signals[0]
        call = session.start(request)
        session.pump(0)
        from controlplane.cli.attach import Attachment

        return Attachment(session, signals, "label" in flags).run(call)


def submit(words: list[str]) -> int:
    waiting = Flag("-W --wait", "then wait, and exit with the job's code")
    parser = JobParser("submit", "Queue a job, and print its id once it is durable.", [waiting])
    flags, command, options = parser.parse(words)
    chosen = settings.load(flags.get("broker"))
    with contextlib.closing(new_session(chosen, say)) as session:
        job = session.call(submission(command, options, Origin(chosen)))["job"]
        print(job, flush=True)
        if "wait" not in flags:
            return 0
        from controlplane.cli.attach import outcome
        from controlplane.cli.waiting import wait_with_progress

        return outcome(wait_with_progress(session, chosen, [{"job": job}], known=True)[0])
