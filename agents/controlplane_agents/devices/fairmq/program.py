"""One process of a FairMQ program: its log says what state it is in, and keys or the gate move it on."""

import contextlib
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

import psutil

from controlplane_agents.devices.controlled import DeviceError
from controlplane_agents.devices.fairmq.activity import find_device
from controlplane_agents.devices.fairmq.command import SEVERITIES, Command, describe_exit
from controlplane_agents.devices.fairmq.gate import Gate
from controlplane_schemas.states import ERROR, IDLE, RUNNING

_KEYS = {
    "COMPLETE INIT": "i",
    "BIND": "b",
    "CONNECT": "x",
    "INIT TASK": "j",
    "RUN": "r",
    "STOP": "s",
    "RESET TASK": "t",
    "RESET DEVICE": "d",
    "END": "q",
    "CHECK": "c",
}
_RECORD = re.compile(r"\[([A-Z]+\d?)\](?:\[\S*\])? (.*)")
_CHANGE = re.compile(r"[A-Z ]+ ---> ([A-Z ]+)")
_RATE = re.compile(r" *(\S+\[\d+\]): in: (\S+) \(.*\) out: (\S+) \(")
_ECHO = re.compile(rb"\n --> \[.\] [a-z ]+\n\n")
_HELP = re.compile(rb"Following control commands are available:\n\n(?: \[.*\n)+\n")
_LAST_WORDS_SECONDS = 1.0
_GATE_CHECK_SECONDS = 0.25


class Program:
    """It is `held` by the gate until its first run. From then on it obeys keys."""

    def __init__(self, command: Command, config: str, on_failure: Callable[[Exception], object]) -> None:
        self.command = command
        self.state = IDLE
        self.held = True
        self.changed = threading.Condition()
        self._on_failure = on_failure
        self._entered: list[str] = []  # Since the last request.
        self._hold_at: str | None = "INITIALIZED"
        self._errors: deque[str] = deque(maxlen=4)
        self._answer: str | None = None
        self._key_unread = self._leaving = False
        self._rates: dict[str, tuple[float, float | None]] = {}
        self._marker = f"--mq-config={config}"
        self._device: psutil.Process | None = None
        self._gate = Gate()
        try:
            self._process, self._keys = command.start(self._marker, stdout=self._gate.writer)
        finally:
            os.close(self._gate.writer)
        self._reader = threading.Thread(target=self._read, name="fairmq-log", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="fairmq-exit", daemon=True)
        self._reader.start()
        self._watcher.start()
        initialized = False
        while not initialized:  # If its output goes elsewhere, that line never comes.
            with self.changed:
                initialized = self.changed.wait_for(lambda: self.state == "INITIALIZED", _GATE_CHECK_SECONDS)
            self._check_gate()

    @property
    def pid(self) -> int:
        return (self._device or self._process).pid

    def step(self, transition: str, target: str) -> None:
        """If the program fails instead, this never returns: `on_failure` ends the adapter."""
        with self.changed:
            self._errors.clear()
            self._entered.clear()
            self._answer = None
            if self.held:
                self.held = target != RUNNING
                self._hold_at = target if self.held else None
                self.changed.notify_all()
            else:
                self.press(transition)
            self._await(target, transition)

    def press(self, transition: str) -> None:
        with self.changed:
            # Of two keys that arrive together, FairMQ acts on the second only when a third comes.
            self.changed.wait_for(lambda: not self._key_unread)
            self._key_unread = True
            with contextlib.suppress(BrokenPipeError):
                os.write(self._keys, _KEYS[transition].encode())

    def confirm_alive(self) -> None:
        """Return only if it has not failed. It logs nothing of the kind until it exits, but it can be asked."""
        with self.changed:
            self._answer = None
            self.press("CHECK")
            self.changed.wait_for(lambda: self._answer not in (None, ERROR))

    def silent_since(self) -> float | None:
        """Since when the rates that it logs have all been zero."""
        with self.changed:
            starts = [start for _, start in self._rates.values()]
        return None if not starts or None in starts else min(start for start in starts if start is not None)

    def end(self) -> None:
        self._leaving = True
        if self.held:
            # Its next step up is already under way, and there is no way down but through RUNNING.
            self.kill()
        else:
            self.press("END")
        self._watcher.join()
        os.close(self._keys)
        if self._process.returncode and not self.held:
            raise self._failure()

    def terminate(self) -> None:
        self._leaving = True
        if self.held:
            self.kill()
        else:
            with contextlib.suppress(psutil.Error):
                (self._device or self._process).terminate()
        self._watcher.join()

    def kill(self) -> None:
        self._leaving = True
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
                    while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                        time.sleep(0.005)  # Its ports must be free for the next.
        self._process.kill()

    def _await(self, target: str, transition: str) -> None:
        def refused() -> bool:
            return (self._answer or "").endswith(f" on transition {transition.replace('COMPLETE INIT', 'INIT DEVICE')}")

        with self.changed:
            self.changed.wait_for(lambda: target in self._entered or refused())
            if target not in self._entered:
                raise DeviceError(f"{self.command.name} refused: {self._answer}")

    def _check_gate(self) -> None:
        self._device = find_device(self._process.pid, self._marker)
        with contextlib.suppress(OSError):
            if self._device and os.readlink(f"/proc/{self.pid}/fd/1") != self._gate.name:
                self.kill()
                raise self._escaped()

    def _escaped(self) -> DeviceError:
        return DeviceError(
            f"{self.command.name} cannot be held back from running, because something redirects or relays its standard "
            "output. A wrapper must leave that alone"
        )

    def _failure(self) -> DeviceError:
        with self.changed:
            return DeviceError(describe_exit(self.command.name, self._process.returncode, self._errors))

    def _watch(self) -> None:
        self._process.wait()
        if self.held and self._device:
            with contextlib.suppress(psutil.Error):
                self._device.kill()  # If only a wrapper has ended, opening the gate would let it run.
        with self.changed:
            self._hold_at = None
            self.changed.notify_all()
        self._reader.join(_LAST_WORDS_SECONDS)  # A child of its own may keep the pipe open.
        if not self._leaving:
            self._on_failure(self._failure())

    def _read(self) -> None:
        try:
            partial = b""
            while self._hold_at and (data := self._gate.peek()):
                partial = self._take_in(partial + data)
                with self.changed:
                    self.changed.wait_for(lambda: self.state != self._hold_at)
                self._gate.take()
            self._gate.widen()
            while data := self._gate.take():
                partial = self._take_in(partial + data)
            self._take_in(partial and partial + b"\n")
            self._gate.close()
        except Exception as error:
            self._on_failure(error)

    def _take_in(self, data: bytes) -> bytes:
        """Act on whole lines and pass them on. Returns the rest."""
        data, echoes = _ECHO.subn(b"", _HELP.sub(b"", data))
        whole, newline, partial = data.rpartition(b"\n")
        if len(partial) > 65536:
            whole, newline, partial = data, b"\n", b""
        lines = whole.split(b"\n") if newline else []
        shown, wanted = [], True
        with self.changed:
            self._key_unread &= not echoes
            for line in lines:
                if record := _RECORD.search(line.decode(errors="replace")):
                    wanted = self._note(record[1].lower(), record[2])
                if wanted:
                    shown.append(line + b"\n")
            # Before anyone is woken, so that the output is complete when a step is reported.
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.buffer.write(b"".join(shown))
                sys.stdout.buffer.flush()
            self.changed.notify_all()
        return partial

    def _note(self, severity: str, text: str) -> bool:
        """Returns whether the user wants to see it."""
        if severity in ("error", "critical", "fatal"):
            self._errors.append(text.strip().removesuffix(".")[:400])
        elif severity == "state" and (change := _CHANGE.fullmatch(text)):
            if self.state == self._hold_at:
                self.kill()
                raise self._escaped()
            self.state = change[1]
            self._entered.append(self.state)
            self._rates.clear()
        elif severity == "state" and re.fullmatch(r"[A-Z ]+|No transition from .*", text):
            self._answer = text
            return False
        elif severity == "info" and (rate := _RATE.match(text)):
            before, _ = self._rates.get(rate[1], (None, None))
            self._rates[rate[1]] = time.monotonic(), before if rate[2] == rate[3] == "0" else None
        return severity not in SEVERITIES or SEVERITIES.index(severity) >= SEVERITIES.index(self.command.severity)
