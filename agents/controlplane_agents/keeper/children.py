"""Starts processes off the event loop, and reaps every child and orphan."""

import asyncio
import ctypes
import os
import queue
import resource
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

_PR_SET_CHILD_SUBREAPER = 36
_WNOTHREAD = 0x20000000
_STUCK_SECONDS = 0.1
_FIRST_THREADS = 2  # Each spends half its time waiting for an exec.
_MOST_THREADS = 64
_Result = TypeVar("_Result")
OnExit = Callable[[int, resource.struct_rusage], None]


class Children:
    """Tasks are children of the spawning threads. So the main thread's own children are exactly the orphans."""

    def __init__(self) -> None:
        self.watched: dict[int, OnExit] = {}
        self.heirs: dict[int, Callable[[resource.struct_rusage], object]] = {}
        """By session: who is told what its orphans have used."""
        self._loop = asyncio.get_running_loop()
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads = 0
        self._submitted = 0
        self._finished = 0
        self._watchdog: asyncio.TimerHandle | None = None
        self._unclaimed: dict[int, tuple[int, resource.struct_rusage, float]] = {}
        """Exits that came before the spawning thread had told of the process, and when."""
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "cannot become a subreaper")
        self._loop.add_signal_handler(signal.SIGCHLD, self.reap)
        for _ in range(_FIRST_THREADS):
            self._add_thread()

    def in_thread(self, work: Callable[[], Callable[[], None] | None]) -> None:
        """Run `work` in a spawning thread, then what it returns on the loop.

        Opening a user's file or program can hang with its file system, and must not stop the other tasks.
        """
        self._submitted += 1
        self._work.put(lambda: self.from_thread(self._finish, work()))
        if self._watchdog is None:
            self._watchdog = self._loop.call_later(_STUCK_SECONDS, self._check_progress, self._finished)

    async def call(self, work: Callable[[], _Result], then: Callable[[_Result], None] = lambda _: None) -> _Result:
        """The same for a coroutine. `then` runs in time to `watch` a process that `work` has started."""
        future: asyncio.Future[_Result] = self._loop.create_future()

        def succeed(result: _Result) -> None:
            then(result)
            if not future.done():
                future.set_result(result)

        def attempt() -> Callable[[], None]:
            try:
                return partial(succeed, work())
            except OSError as error:
                return partial(lambda error: None if future.done() else future.set_exception(error), error)

        self.in_thread(attempt)
        return await future

    @property
    def backlog(self) -> int:
        return self._submitted - self._finished

    def from_thread(self, action: Callable[..., None], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(action, *arguments)

    def _finish(self, then: Callable[[], None] | None) -> None:
        self._finished += 1
        if then:
            then()
        if self._finished == self._submitted:
            self._unclaimed.clear()

    def _add_thread(self) -> None:
        def serve() -> None:
            while True:
                self._work.get()()

        self._threads += 1
        threading.Thread(target=serve, daemon=True).start()

    def _check_progress(self, finished_before: int) -> None:
        self._watchdog = None
        if self._finished == finished_before and not self._work.empty() and self._threads < _MOST_THREADS:
            self._add_thread()
        if self._finished < self._submitted:
            self._watchdog = self._loop.call_later(_STUCK_SECONDS, self._check_progress, self._finished)

    def watch(self, pid: int, started: float, on_exit: OnExit) -> None:
        """`on_exit` gets the exit code, or minus the signal. `started` is no later than the process's start."""
        early = self._unclaimed.pop(pid, None)
        if early and early[2] >= started:
            on_exit(early[0], early[1])
        else:
            self.watched[pid] = on_exit

    def reap(self) -> None:
        while True:
            try:
                # Only look at first: an orphan's session is gone once it is reaped.
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return
            if not ended:
                return
            pid = ended.si_pid
            try:
                session = pid if pid in self.watched else os.getsid(pid)
                _, status, usage = os.wait4(pid, 0)
            except (ProcessLookupError, ChildProcessError):
                continue  # Its exec failed, and the spawning thread has reaped it.
            code = os.waitstatus_to_exitcode(status)
            if on_exit := self.watched.pop(pid, None):
                self._loop.call_soon(on_exit, code, usage)
            elif session != pid and session in self.heirs:
                self.heirs[session](usage)
            elif self._finished < self._submitted:
                self._unclaimed[pid] = (code, usage, self._loop.time())

    @staticmethod
    def has_orphans() -> bool:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WNOTHREAD)
        except ChildProcessError:
            return False
        return True
