"""The sockets at which a job's commands reach their keeper: one to start steps, and one that leads to the manager."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Protocol

from controlplane_agents.keeper import ulimits
from controlplane_agents.keeper.part import Part
from controlplane_agents.keeper.task_link import NOT_ITS_JOB, TaskLink
from controlplane_agents.runtime.link import Link
from controlplane_agents.steps import caller
from controlplane_agents.steps.commands import plan_for
from controlplane_agents.steps.console import Console
from controlplane_agents.steps.invocation import Handover, Invocation, Text
from controlplane_schemas import limits, wire
from controlplane_schemas.causes import NO_STEPS_IN_A_DEVICE
from controlplane_schemas.errors import UsageError
from controlplane_schemas.events.jobs import Window
from controlplane_schemas.events.keeper import KeeperRequest
from controlplane_schemas.names import printable, relay_address

_FACTS = 7
_LARGEST_WINDOW = 65535
_RETRY_SECONDS = 0.01
_RETRIES = 200


class Directory(Protocol):
    def parts_behind(self, pid: int) -> list[Part]:
        """The running part that a process descends from; several if that cannot be told."""

    def may_start_steps(self, pid: int, launch: int) -> bool: ...

    def device_of(self, launch: int) -> object | None: ...

    @property
    def is_starting_tasks(self) -> bool: ...

    def relay(self, request: KeeperRequest) -> None: ...


def _window(rows: bytes | str, columns: bytes | str) -> Window:
    return {"rows": min(abs(int(rows)), _LARGEST_WINDOW), "columns": min(abs(int(columns)), _LARGEST_WINDOW)}


def _invocation(contents: bytes) -> Invocation:
    fields = contents.decode(errors="surrogateescape").split("\0")
    cwd, tool, umask, has_input, rows, columns, count = fields[:_FACTS]
    words, variables = fields[_FACTS : _FACTS + int(count)], fields[_FACTS + int(count) :]
    environment = dict(each.split("=", 1) for each in variables if "=" in each[1:] and each[0] != "=")
    return Invocation(tool, words, cwd, int(umask) & 0o777, has_input == "1", _window(rows, columns), environment)


class _Command(TaskLink):
    """The keeper's end of `steps.caller`."""

    def __init__(self, directory: Directory) -> None:
        super().__init__(lambda _, body: self._take(body[:1], body[1:]))
        self.is_behind = False
        self.group = 0
        self._directory = directory
        self._tool = ""
        self._console: Console | None = None

    def pause_writing(self) -> None:
        self.is_behind = True

    def resume_writing(self) -> None:
        self.is_behind = False
        if self._console:
            self._console.catch_up()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._console:
            self._console.hang_up()

    def _take(self, kind: bytes, contents: bytes) -> None:
        console = self._console
        try:
            if kind == caller.CALL and not self._tool:
                call = _invocation(contents)
                self._tool = call.tool or "cplane"
                self._begin(call, _RETRIES)
            elif kind == caller.INPUT and console and len(contents) <= limits.MAX_CHUNK_BYTES:
                console.take_input(contents)
            elif kind == caller.SIGNAL and console and 0 < contents[0] <= 64:
                console.take_signal(contents[0])
            elif kind == caller.WINDOW and console:
                console.resize(_window(*contents.split()))
        except (ValueError, IndexError, TypeError):
            self.finish(2, "the keeper cannot read this command's message; it may be of another release")

    def _begin(self, call: Invocation, retries: int) -> None:
        if self.transport.is_closing():
            return
        claimed = call.environment.get("CPLANE_TASK", "").partition(".")[2]
        part = next((each for each in self._directory.parts_behind(self.pid) if str(each.id) == claimed), None)
        if part and self._directory.may_start_steps(self.pid, part.id):
            self._serve(call, part)
        elif claimed.isdecimal() and self._directory.device_of(int(claimed)):
            self.finish(1, NO_STEPS_IN_A_DEVICE)
        elif retries and self._directory.is_starting_tasks:  # The keeper may not have heard of this very task yet.
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._begin, call, retries - 1)
        elif part:
            self.finish(1, "this process has left its task's session and outlived its parent, so its job is unknown")
        else:
            self.finish(1, NOT_ITS_JOB)

    def _serve(self, call: Invocation, part: Part) -> None:
        try:
            plan = plan_for(call, part.setting)
        except UsageError as error:
            self.finish(2, str(error))
        except Text as text:
            self.tell(caller.STDOUT, str(text).encode(errors="surrogateescape"))
            self.finish(0)
        except Handover as handover:
            fields = (str(handover), part.tools_folder or "", *handover.argv)
            self.tell(caller.EXECUTE, "\0".join(fields).encode(errors="surrogateescape"))
            self.close()
        else:
            with contextlib.suppress(ProcessLookupError):
                self.group = os.getpgid(self.pid)
            if changed := ulimits.changed_in(self.pid):
                plan.request["changes"]["ulimits"] = changed
            self._console = part.calls.open(plan, self, part.wireup.hub)

    def tell(self, kind: bytes, contents: bytes = b"") -> None:
        self.write(kind + contents)

    def _line(self, message: str) -> bytes:
        return f"{self._tool}: {printable(message)}\n".encode() if message else b""

    def note(self, message: str) -> None:
        self.tell(caller.STDERR, self._line(message))

    def finish(self, code: int, message: str = "") -> None:
        self.tell(caller.EXIT, bytes([code]) + self._line(message))
        self.close()


class _Client(TaskLink):
    """To `cplane` and the Client, this is a gateway."""

    def __init__(self, directory: Directory, number: int, clients: dict[int, Link]) -> None:
        super().__init__(lambda _, body: self._forward(body), limits.MAX_COMMAND_BYTES)
        self._directory = directory
        self._number = number
        self._clients = clients

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._clients.pop(self._number, None)

    def _forward(self, body: bytes) -> None:
        # All of a keeper's jobs have one owner, so any that the process may be from will do.
        if parts := self._directory.parts_behind(self.pid):
            self._clients[self._number] = self
            request = {"launch": parts[0].id, "connection": self._number, "data": body}
            self._directory.relay({"type": "keeper.request", **request})  # type: ignore[typeddict-item]
        elif not self._directory.is_starting_tasks:
            self.send(wire.error_reply(None, "forbidden", "this process is not a job's task; use --broker"))


class TaskSockets:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._clients: dict[int, Link] = {}
        self._servers: list[asyncio.Server] = []

    async def open(self, token: str) -> None:
        numbers, loop = itertools.count(), asyncio.get_running_loop()
        protocols: dict[str, Callable[[], Link]] = {
            caller.address(token): partial(_Command, self._directory),
            relay_address(token): lambda: _Client(self._directory, next(numbers), self._clients),
        }
        for address, protocol in protocols.items():
            self._servers.append(await loop.create_unix_server(protocol, address, backlog=4096))

    def answer(self, connection: int, message: bytes) -> None:
        if connection in self._clients:
            self._clients[connection].write(message)

    def close(self) -> None:
        for server in self._servers:
            server.close()
