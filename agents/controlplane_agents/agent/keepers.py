"""Starts each owner's keeper, or finds the one that is running, and keeps a link to it."""

import asyncio
import contextlib
import os
import pwd
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import psutil
import structlog

from controlplane_agents.agent.core import AgentCore
from controlplane_agents.agent.delegation import hand_over
from controlplane_agents.agent.run_as import Unserved
from controlplane_agents.agent.spec import NodeSpec
from controlplane_agents.keeper import retention
from controlplane_agents.keeper.estate import is_unsettled
from controlplane_agents.runtime.link import Link
from controlplane_agents.runtime.sockets import connect_to, listen_at
from controlplane_schemas import routes, wire
from controlplane_schemas.names import escape
from controlplane_schemas.validation import validated
from controlplane_schemas.wire import Event, InvalidEvent

_IDLE_SECONDS = 600.0
_EXIT_SECONDS = 2.0
_EXPIRY_SECONDS = 3600.0
_REMEDIES = ((2.0, signal.SIGCONT), (30.0, signal.SIGKILL))
_FROM_KEEPERS = (routes.KEEPER_LINK, routes.REPLIES, routes.TRAFFIC)
_INHERITED = ("PYTHON", "LD_", "LC_", "LANG", "PATH", "TMPDIR", "VIRTUAL_ENV")
"""All else stays behind, so that no credential of the agent's reaches a process that runs as a user."""


class _Handle:
    def __init__(self) -> None:
        self.link: Link | None = None
        """Set once the keeper has said hello."""
        self.greeted = False
        self.keeps_env = False
        self.environment: dict[str, str] | None = None
        """The one that the keeper has kept from this link."""
        self.waiting: list[tuple[Event, dict[str, Any]]] = []
        self.heard = asyncio.Event()
        self.pinged = asyncio.Event()
        self.used = 0.0
        self.orphaned: list[int] = []
        """Launches that were with a keeper when its link broke."""
        self.task: asyncio.Task[None]

    def without_repeats(self, event: Event) -> Event:
        if not (self.keeps_env and "work" in event):
            return event
        spec = event["work"]["spec"].copy()
        if spec["env"] is not self.environment:
            self.environment = spec["env"]
            return event
        del spec["env"]
        return {**event, "work": {**event["work"], "spec": spec}}


class Keepers:
    def __init__(
        self,
        spec: NodeSpec,
        folder: str,
        core: AgentCore,
        user_of: Callable[[str], pwd.struct_passwd | None],
        on_activity: Callable[[], None],
    ) -> None:
        self._on_activity = on_activity
        self._spec = spec
        self._expiry_due = 0.0
        self._folder = folder
        self._core = core
        self._user_of = user_of
        self._loop = asyncio.get_running_loop()
        self._log = structlog.get_logger(component="agent", node=spec.name)
        self._handles: dict[str, _Handle] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        os.makedirs(folder, 0o700, exist_ok=True)

    async def adopt(self) -> None:
        """Hear from every keeper that is running or has left something behind."""
        names = [name for name in os.listdir(self._folder) if is_unsettled(os.path.join(self._folder, name))]
        owners = [unquote(name, errors="surrogatepass") for name in names]
        await asyncio.gather(*(self._hear_from(owner, self._handle(owner)) for owner in owners))

    async def _hear_from(self, owner: str, handle: _Handle) -> None:
        """A keeper's user can stop it, and must not keep the whole node out by that."""
        for seconds, remedy in _REMEDIES:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(handle.heard.wait(), seconds)
                return
            self._log.warning("a keeper does not answer", owner=owner, sending=remedy.name)
            with contextlib.suppress(psutil.Error, OSError, ValueError), open(self._path(owner, ".pid")) as file:
                process = psutil.Process(int(file.read()))
                if self._path(owner) in process.cmdline():
                    process.send_signal(remedy)
        await handle.heard.wait()

    def _path(self, owner: str, suffix: str = "") -> str:
        return os.path.join(self._folder, escape(owner) + suffix)

    def send(self, owner: str, event: Event, header: dict[str, Any]) -> None:
        handle = self._handle(owner)
        handle.used = self._loop.time()
        if handle.link is None:
            handle.waiting.append((event, header))
        elif header:
            handle.link.relay(event, **header)
        else:
            handle.link.send(handle.without_repeats(event))

    def _handle(self, owner: str) -> _Handle:
        if owner not in self._handles:
            handle = self._handles[owner] = _Handle()
            handle.used = self._loop.time()
            handle.task = asyncio.create_task(self._keep_linked(owner, handle))
        return self._handles[owner]

    async def _keep_linked(self, owner: str, handle: _Handle) -> None:
        try:
            while True:
                connection, process = self._reach(owner)
                handle.greeted = False
                new_link = partial(Link, partial(self._receive, owner, handle))
                _, link = await self._loop.create_unix_connection(new_link, sock=connection)
                try:
                    await link.closed.wait()
                finally:
                    link.close()
                if handle.link:
                    handle.link, handle.orphaned = None, self._core.holdings.of(owner)
                if process and not handle.greeted:
                    raise OSError(await asyncio.to_thread(_last_words, process))
                if handle.greeted and not (handle.orphaned or handle.waiting):
                    return
        except (OSError, Unserved) as error:
            self._log.error("a keeper cannot be started", owner=owner, cause=str(error))
            self._core.keeper_failed(owner, str(error), handle.waiting)
            self._on_activity()
        finally:
            handle.heard.set()
            del self._handles[owner]

    def _reach(self, owner: str) -> tuple[socket.socket, "subprocess.Popen[bytes] | None"]:
        """A connection to the owner's keeper, and its process if it had to be started."""
        folder, address = self._path(owner), self._path(owner, ".sock")
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return connect_to(address), None
        user = self._user_of(owner)
        os.makedirs(folder, 0o700, exist_ok=True)
        _give_to(folder, user.pw_uid if user else os.geteuid(), user.pw_gid if user else os.getegid())
        with listen_at(address, 0o600) as listener:
            arguments = [self._spec.name, folder, str(listener.fileno()), *([user.pw_name] if user else ())]
            # Connect first: a keeper with no agent and no work leaves at once.
            connection = connect_to(address)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "controlplane_agents.keeper", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,  # It outlives the agent, and must not hold the agent's own streams open.
                env={name: value for name, value in os.environ.items() if name.startswith(_INHERITED)},
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._processes.append(process)
        with open(self._path(owner, ".pid"), "w") as file:
            file.write(str(process.pid))
        return connection, process

    def _receive(self, owner: str, handle: _Handle, link: Link, body: bytes) -> None:
        try:
            envelope = wire.decode(body)
            to = envelope.get("to", [])
            if not (isinstance(to, list) and all(isinstance(name, str) and len(name) < 256 for name in to)):
                raise InvalidEvent("malformed", '"to" must be a list of names')
            events = [validated(event, *_FROM_KEEPERS) for event in envelope["events"]]
        except InvalidEvent as fault:
            self._log.warning("invalid event", sender=f"the keeper of {owner}", cause=str(fault))
            self._core.invalid_events += 1
            return
        for event in events:
            if event["type"] == "keeper.hello":
                self._greet(owner, handle, link, event)
            elif event["type"] == "keeper.ping":
                handle.pinged.set()
            else:
                self._core.from_keeper(owner, event, to)
        self._on_activity()

    def _greet(self, owner: str, handle: _Handle, link: Link, hello: Any) -> None:
        handle.link, waiting, handle.waiting = link, handle.waiting, []
        handle.keeps_env, handle.environment = hello.get("keeps_env", False), None
        hardware = self._spec.hardware
        settings = {"pin_to": list(hardware.pin_to), "gpus": list(hardware.gpus), "cgroup": self._branch_for(owner)}
        link.send({"type": "keeper.orders", "settings": settings})
        self._core.keeper_hello(owner, hello, handle.orphaned)
        handle.greeted, handle.orphaned = True, []
        for event, header in waiting:
            self.send(owner, event, header)
        handle.heard.set()

    def _branch_for(self, owner: str) -> str | None:
        if self._spec.cgroup is None:
            return None
        try:
            with open(self._path(owner, ".pid")) as file:
                keeper = int(file.read())
            folder = os.stat(self._path(owner))
            return hand_over(self._spec.cgroup, owner, keeper, folder.st_uid, folder.st_gid)
        except (OSError, ValueError) as error:
            self._log.warning("a keeper gets no cgroup, and only samples memory", owner=owner, cause=str(error))
            return None

    def _expire_output(self, keep: float) -> None:
        """This starts a keeper for an owner who has none."""
        for entry in os.scandir(self._folder):
            if entry.is_dir(follow_symlinks=False) and retention.is_due(entry.path, keep):
                owner = unquote(entry.name, errors="surrogatepass")
                with contextlib.suppress(Unserved):
                    self._user_of(owner)
                    self.send(owner, {"type": "keeper.orders", "expire_output": keep}, {})

    def tick(self) -> None:
        self._processes = [process for process in self._processes if process.poll() is None]
        now = self._loop.time()
        if (keep := self._spec.keep_output) and self._core.joined and now >= self._expiry_due:
            self._expiry_due = now + min(_EXPIRY_SECONDS, keep / 4)
            with contextlib.suppress(FileNotFoundError):
                self._expire_output(keep)
        for owner, handle in self._handles.items():
            if handle.link and now - handle.used > _IDLE_SECONDS:
                handle.used = now
                if not self._core.holdings.of(owner):
                    handle.link.close()
                    handle.link = None

    async def settle(self) -> None:
        """Wait until each keeper has dealt with all that it was sent."""
        for owner, handle in list(self._handles.items()):
            handle.pinged.clear()
            self.send(owner, {"type": "keeper.ping"}, {})
            await handle.pinged.wait()

    async def close(self) -> None:
        """Let go of the keepers, and see off those that have nothing to run."""
        tasks = [handle.task for handle in self._handles.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if not self._core.holdings.owners:
            for process in self._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(process.wait, _EXIT_SECONDS)


def _last_words(process: "subprocess.Popen[bytes]") -> str:
    lines = process.communicate()[1].decode(errors="replace").splitlines()
    return lines[-1] if lines else f"it ended with status {process.returncode}"


def _give_to(folder: str, uid: int, gid: int) -> None:
    """The folder changes hands when the agent is restarted with another --run-as."""
    if os.stat(folder).st_uid != uid:
        for _, folders, files, descriptor in os.fwalk(folder):
            for name in (*folders, *files):
                os.chown(name, uid, gid, dir_fd=descriptor, follow_symlinks=False)
        os.chown(folder, uid, gid)
