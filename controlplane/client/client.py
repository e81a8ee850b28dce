"""The Client: every command of the CLI, with typed results."""

from __future__ import annotations

import contextlib
import os
import signal as signals
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from controlplane import settings
from controlplane.client.connecting import new_session
from controlplane.client.follower import Follower
from controlplane.client.results import (
    ClusterEvent,
    Completed,
    Failure,
    Job,
    JobDetail,
    JobStep,
    Node,
    Output,
    Reservation,
    Status,
    Task,
    build,
)
from controlplane.client.sender import InputSender
from controlplane.client.session import FOREVER, Session
from controlplane.client.spec import Command, JobOptions, Origin, StrPath, check_options, submission, submissions
from controlplane.client.waiting import wait_for
from controlplane.errors import ControlPlaneError, Refused, UsageError
from controlplane_agents.runtime.lines import Lines
from controlplane_schemas.units import parse_job_id, parse_nodelist, parse_signal, parse_size, parse_time

if TYPE_CHECKING:
    from controlplane.client.topologies import Topologies

JobId = int | str
"""42, or "42_7" for one element of an array."""

_CANCEL_SECONDS = 5.0
_BATCHES_AT_ONCE = 3
_FIRST_PAGE = 200
"""Jobs. It is short so that it comes soon."""


def target(job: JobId) -> dict[str, Any]:
    return dict(zip(("job", "index"), parse_job_id(job), strict=True))


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class JobFilter(TypedDict, total=False):
    owner: str | None
    name: str | None
    """In it, * and ? are wildcards."""
    states: Sequence[str] | None
    since: float | None
    until: float | None
    """Both in seconds since 1970: jobs that were pending or running at some time between them."""
    newest_first: bool


class Client:
    """A connection to a cluster, made at the first call. Threads may share it: each gets a connection of its own.

    With no `broker`, it uses `CPLANE_BROKER`, then the settings files, then the embedded cluster. `patience` is for how
    many seconds an unanswered request is repeated. `notify` gets what the CLI would print on stderr meanwhile.
    """

    def __init__(
        self,
        broker: str | None = None,
        *,
        patience: float | None = None,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        loaded = settings.load(broker)
        self.settings = loaded if patience is None else loaded._replace(patience=patience)
        self._notify = notify
        self._sessions: dict[tuple[int, threading.Thread], Session] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._sessions:
            (process, _), session = self._sessions.popitem()
            if process == os.getpid():
                session.close()

    @property
    def session(self) -> Session:
        key = (os.getpid(), threading.current_thread())
        if key not in self._sessions:
            for process, thread in list(self._sessions):
                if (
                    process == key[0]
                    and not thread.is_alive()
                    and (left := self._sessions.pop((process, thread), None))
                ):
                    left.close()
            self._sessions[key] = new_session(self.settings, self._notify)
        return self._sessions[key]

    @property
    def topologies(self) -> Topologies:
        from controlplane.client.topologies import Topologies

        return Topologies(lambda: self.session, self.settings)

    def submit(self, command: Command, **options: Unpack[JobOptions]) -> int:
        """The job's id, once the job is durable."""
        return int(self.session.call(submission(command, options, Origin(self.settings)))["job"])

    def batch(self, script: StrPath, *arguments: StrPath, **options: Unpack[JobOptions]) -> int:
        """Submit a Slurm batch script. The options win over its directives."""
        from controlplane.client.batch import batch_submission, load_script, settled_flags

        check_options(options)
        loaded = load_script(script)
        given = settled_flags(loaded, _given(**options), self._notify)
        return int(self.session.call(batch_submission(loaded, arguments, given, Origin(self.settings)))["job"])

    def submit_many(self, commands: Iterable[Command], **options: Unpack[JobOptions]) -> list[int]:
        """One job for each command, many at a time. After an error, its `submitted` lists the ids that were given."""
        requests = submissions(commands, options, Origin(self.settings))
        ids: list[int] = []
        errors: list[ControlPlaneError] = []
        for call in self.session.complete((each for each in requests if not errors), at_once=_BATCHES_AT_ONCE):
            if call.error:
                errors.append(call.error)
                continue
            ids += (job for job in call.result()["jobs"] if job is not None)
            if refusal := call.result().get("refusal"):
                errors.append(Refused(refusal["code"], refusal["message"]))
        if errors:
            errors[0].submitted = ids
            raise errors[0]
        return ids

    def run(self, command: Command, *, input: bytes | None = None, **options: Unpack[JobOptions]) -> Completed:
        """Run a job to its end, and collect its output. A job that fails is a result, not an error."""
        if isinstance(input, str):
            raise UsageError("the input must be bytes; encode the text")
        session, unsent = self.session, memoryview(input or b"")
        request = submission(command, options, Origin(self.settings), attached=True, stdin=input is not None)
        job_id = session.call(request)["job"]
        follower = Follower(session, job_id, None, follow=True, attached=True)
        sender = InputSender(session, follower)
        collected: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        lines = Lines(lambda stream, data: collected[stream].append(data), False, False, True)
        try:
            while not follower.done:
                if input is not None and (room := sender.room):
                    sender.add(bytes(unsent[:room]))
                    unsent = unsent[room:]
                sender.advance()
                session.pump(0 if input is not None and sender.room else 1)
                for output in follower.advance():
                    lines.feed(output, 0)
        except BaseException:
            with contextlib.suppress(ControlPlaneError):
                session.call({"type": "job.cancel", "job": job_id, "signal": int(signals.SIGINT)}, _CANCEL_SECONDS)
            raise
        finally:
            follower.close()
            sender.close()
        if follower.gaps:
            raise follower.gaps[0]
        lines.flush()
        assert follower.job
        return Completed(follower.job, b"".join(collected["stdout"]), b"".join(collected["stderr"]))

    def wait(self, job: JobId, timeout: float | None = None) -> Job:
        """The job once it has ended. Raises TimeoutError after `timeout` seconds."""
        return self.wait_many([job], timeout)[0]

    def wait_many(self, jobs: Iterable[JobId], timeout: float | None = None) -> list[Job]:
        until = FOREVER if timeout is None else time.monotonic() + timeout
        return wait_for(self.session, [*map(target, jobs)], False, until)

    def logs(self, job: JobId, follow: bool = False) -> Iterator[Output]:
        """What the job has written so far, or with `follow` all of it until the job ends."""
        yield from Follower(self.session, *parse_job_id(job), follow=follow).read()

    def iter_jobs(self, all: bool = False, own: bool = False, **only: Unpack[JobFilter]) -> Iterator[Job]:
        """Pending and running jobs by id, a page at a time. `all`, a state or a time brings in ended ones."""
        if unknown := only.keys() - JobFilter.__optional_keys__:
            raise TypeError(f"unexpected filter {min(unknown)!r}")
        wanted = _given(**only)
        if "states" in wanted:
            wanted["states"] = wanted["states"].split(",") if isinstance(wanted["states"], str) else [*wanted["states"]]
        past = set(wanted.get("states", ())) - {"pending", "running"} or wanted.keys() & {"since", "until"}
        request = {"type": "job.list", "ended": all or bool(past), "own": own, **wanted}
        for page in self.session.pages({**request, "limit": _FIRST_PAGE}, request):
            yield from (build(Job, view) for view in page["jobs"])

    def jobs(self, all: bool = False, own: bool = False, **only: Unpack[JobFilter]) -> list[Job]:
        return list(self.iter_jobs(all, own, **only))

    def show(self, job: JobId) -> JobDetail:
        reply = self.session.call({"type": "job.show", **target(job)})
        tasks = [
            Task(group["step"], rank, group["node"], code)
            for group in reply["tasks"]
            for rank, code in zip(group["ranks"], group["exit_codes"], strict=True)
        ]
        reply.update(job=build(Job, reply["job"]), tasks=sorted(tasks, key=lambda task: task[:2]))
        reply["steps"] = [build(JobStep, view) for view in reply["steps"]]
        if "line" in reply:
            reply["spec"]["line"] = reply["line"]
        return JobDetail._make(reply[name] for name in JobDetail._fields)

    def failures(self, job: int) -> Iterator[Failure]:
        """The elements of an array that did not complete, in the order in which they were given out."""
        request = {"type": "job.failures", "job": job}
        for page in self.session.pages(request, request):
            yield from (build(Failure, view) for view in page["failures"])

    def cancel(self, job: JobId, signal: int | str = "TERM") -> None:
        """Returns once the cancel is durable. `wait` tells when the tasks are gone."""
        self.session.call({"type": "job.cancel", **target(job), "signal": parse_signal(signal)})

    def signal(self, job: JobId, signal: int | str) -> None:
        self.session.call({"type": "job.signal", **target(job), "signal": parse_signal(signal)})

    def hold(self, job: int) -> None:
        """Nothing more of the job starts until it is released. What is running goes on."""
        self.session.call({"type": "job.hold", "job": job})

    def release(self, job: int) -> None:
        self.session.call({"type": "job.release", "job": job})

    def rerun(
        self,
        job: JobId,
        failed: bool = False,
        force: bool = False,
        *,
        time: float | str | None = None,
        mem: int | str | None = None,
    ) -> int:
        """Submit an ended job again, or with `failed` only what did not complete. Returns the new job's id.

        While a lost task of it may still be running, it is refused with the code `may_be_alive`, unless `force`.
        """
        limits = _given(
            time_limit=parse_time(time) if isinstance(time, str) else time,
            memory_per_node=parse_size(mem) if isinstance(mem, str) else mem,
        )
        return int(
            self.session.call({"type": "job.rerun", **target(job), "failed": failed, "force": force, **limits})["job"]
        )

    def nodes(self) -> list[Node]:
        return [build(Node, view) for view in self.session.call({"type": "node.list"})["nodes"]]

    def remove_node(self, node: str) -> None:
        self.session.call({"type": "node.remove", "node": node})

    def drain(self, node: str, reason: str | None = None) -> None:
        """The node gets no new work until it is resumed."""
        self.session.call(_given(type="node.drain", node=node, reason=reason))

    def resume(self, node: str) -> None:
        self.session.call({"type": "node.resume", "node": node})

    def create_reservation(
        self,
        name: str,
        nodes: int | str | Sequence[str] = 1,
        users: Sequence[str] = (),
        time: float | str | None = None,
    ) -> None:
        """Set aside that many `nodes`, or those named, for `users` (default: the caller)."""
        listed = parse_nodelist(nodes) if isinstance(nodes, str) else nodes
        which = {"nodes": listed} if isinstance(listed, int) else {"nodelist": list(listed)}
        duration = (parse_time(time) if isinstance(time, str) else time) or None
        names = [users] if isinstance(users, str) else list(users)
        self.session.call(_given(type="reservation.create", name=name, users=names, duration=duration, **which))

    def reservations(self) -> list[Reservation]:
        return [build(Reservation, view) for view in self.session.call({"type": "reservation.list"})["reservations"]]

    def delete_reservation(self, name: str) -> None:
        self.session.call({"type": "reservation.delete", "name": name})

    def log_level(self, component: str, level: str | None = None) -> str:
        """Read or set that of the manager, the controller, the gateways or a node's agent."""
        return str(self.session.call(_given(type="log.level", component=component, level=level))["level"])

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the running cluster's store. A file that is there is replaced only once the copy is whole."""
        from controlplane.store.download import Download

        if os.path.isdir(path) or not os.path.isdir(os.path.dirname(os.path.abspath(path))):
            raise UsageError(f"cannot write {os.fspath(path)}: name a file in a folder that exists")
        with Download(f"{os.fspath(path)}.{os.getpid()}.part") as download:
            while request := download.request():
                download.take(self.session.call(request))
            os.replace(download.path, path)

    def status(self) -> Status:
        return build(Status, self.session.call({"type": "cluster.status"})["status"])

    def events(self, job: JobId | None = None, follow: bool = False, last: int | None = None) -> Iterator[ClusterEvent]:
        """The cluster's public events, oldest first. `last` starts that many before the newest."""
        number, index = (None, None) if job is None else parse_job_id(job)
        request = {"type": "events.read", **({} if number is None else {"job": number})}
        for page in self._event_pages(request if last is None else {**request, "last": last}, request, follow):
            for event in page["events"]:
                if index is None or event.get("index", index) == index:
                    yield ClusterEvent.of(event)

    def _event_pages(self, first: dict[str, Any], request: dict[str, Any], follow: bool) -> Iterator[dict[str, Any]]:
        for page in self.session.pages(first, request, FOREVER if follow else None):
            yield page
        while follow:
            page = self.session.call({**request, "after": page["after"], "hold": True}, FOREVER)
            yield page
