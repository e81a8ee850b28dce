"""`run` and `submit`. What follows a job is imported only once the job is on its way."""

import contextlib
import os
import signal
from typing import Any

from controlplane import settings
from controlplane.cli.job_flags import LABEL, Flag, JobParser
from controlplane.cli.terminal import say
from controlplane.client.connecting import new_session
from controlplane.client.spec import Origin, submission
from controlplane.errors import UsageError
from controlplane_schemas.flags import OVERLAP, PTY

_HEADER_BYTES = 16384


def _has_input() -> bool:
    return not os.path.samestat(os.fstat(0), os.stat(os.devnull))


def _collect_signals() -> list[int]:
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: received.append(number))
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    return received


def _note_needless_launcher(spec: dict[str, Any]) -> None:
    program, tasks = os.path.basename(spec["programs"][0]["argv"][0]), spec["programs"][0]["tasks"]
    if tasks > 1 and "batch" not in spec and program.partition(".")[0] in ("mpiexec", "mpirun"):
        say(f"each of the {tasks:,} tasks starts its own {program}; an MPI program needs no launcher here")


def _note_missing_folders(spec: dict[str, Any]) -> None:
    for folder in {os.path.dirname(spec[name]) for name in ("output", "error") if name in spec}:
        if folder and "%" not in folder and not os.path.isdir(os.path.join(spec["cwd"], folder)):
            say(f"the folder {folder} does not exist here; unless its node has it by then, the job will fail")


def run(words: list[str]) -> int:
    description = "Run a job. Its output streams back, and its exit code becomes this command's."
    flags, command, options = JobParser("run", description, [LABEL, PTY, OVERLAP]).parse(words)
    names_cluster = "broker" in flags or any(map(os.environ.get, ("CPLANE_BROKER", "CPLANE_SETTINGS")))
    if "CPLANE_TASK" in os.environ and not names_cluster:
        from controlplane_agents.steps import caller

        return caller.call("cplane", words)
    if "overlap" in flags:
        raise UsageError("--overlap is for a step, and this command is not inside a job")
    chosen = settings.load(flags.get("broker"))
    runs_once = not any(map(flags.get, ("array", "each_line", "retries", "service")))
    streams: dict[str, object] = {"stdin": runs_once and _has_input()}
    if "pty" in flags:
        from controlplane.cli.interactive import window

        streams = {"stdin": True, "terminal": window()}
    request = submission(command, options, Origin(chosen), attached=True, **streams)
    _note_needless_launcher(request["spec"])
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
    _refuse_batch_script(os.path.join(flags.get("chdir", ""), command[0]))
    chosen = settings.load(flags.get("broker"))
    return queue(submission(command, options, Origin(chosen)), chosen, "wait" in flags)


def _refuse_batch_script(path: str) -> None:
    """Its directives would be silently lost."""
    if not os.path.isfile(path):
        return
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(_HEADER_BYTES)
        if b"#SBATCH" in start and b"\0" not in start:
            from controlplane.client.script import MARK, Script

            if any(line.startswith(MARK) for _, line in Script(path, start.decode("utf-8-sig", "replace")).header()):
                raise UsageError(f"{path} has {MARK} directives, which submit does not read; use `cplane batch {path}`")


def queue(request: dict[str, Any], chosen: settings.Settings, waits: bool, prefix: str = "") -> int:
    _note_needless_launcher(request["spec"])
    _note_missing_folders(request["spec"])
    with contextlib.closing(new_session(chosen, say)) as session:
        job = session.call(request)["job"]
        print(f"{prefix}{job}", flush=True)
        if not waits:
            return 0
        from controlplane.cli.attach import outcome
        from controlplane.cli.waiting import wait_with_progress

        return outcome(wait_with_progress(session, chosen, [{"job": job}], known=True)[0])
