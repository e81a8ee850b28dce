"""The keeper's orders, carried out on a FairMQ program."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence

from controlplane_agents.devices.controlled import Controlled, DeviceError, StopMode, Wired
from controlplane_agents.devices.fairmq.activity import Activity
from controlplane_agents.devices.fairmq.channels import mq_config
from controlplane_agents.devices.fairmq.command import RESERVED, Command, split_options
from controlplane_agents.devices.fairmq.program import Program
from controlplane_schemas.states import READY, RUNNING, TRANSITIONS

_SETTLE_SECONDS = 0.05
"""FairMQ announces RUNNING before it runs any of the user's code, which may fail at once."""
_SAMPLE_SECONDS = 0.02
_LAUNCH_CHECK_SECONDS = 60
_SET_CHECK_SECONDS = 0.7
"""The keeper waits 1 s for an answer. The values of a slower program are checked when it starts."""


class Adapter(Controlled):
    """The program starts at COMPLETE INIT, when its properties and addresses are final."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        self._program: Program | None = None
        self._config = os.memfd_create("mq-config")
        self._sub_channels: set[tuple[str, int]] = set()
        self._settings = threading.Lock()
        self._command: Command | None = None  # None while properties cannot be set.
        self._options: set[str] = set()
        self._mode: StopMode | None = None

    def _launch(self) -> None:
        wiring = {key: value for key, value in self.properties.items() if key.startswith("chans.")}
        for key in wiring:
            if not key.endswith((".type", ".method")):
                raise DeviceError(f"{key} cannot be a property: give it as an option of the channel")
        given = {key: value for key, value in self.properties.items() if key not in wiring}
        given["id"] = split_options(self._argv[1:], ["id"])[1].get("id") or given.get("id") or self.path
        command = Command(self._argv, given)
        for key in command.dropped:
            print(f"ignoring --{key}: {RESERVED[key]}", file=sys.stderr, flush=True)
        options = command.options(_LAUNCH_CHECK_SECONDS)
        if options is None:
            raise DeviceError(f"{command.name} did not answer --print-options within {_LAUNCH_CHECK_SECONDS} s")
        self._options = set(options)
        self._check_names(command)
        self.properties = {**{key: value for key, value in options.items() if value is not None}, **wiring}
        self._adopt(command)
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._terminate, daemon=True).start())

    def _check_names(self, command: Command) -> None:
        """FairMQ ignores options that it does not know."""
        if unknown := sorted(command.properties.keys() - self._options):
            raise DeviceError(f"{command.name} has no option {', '.join(f'--{key}' for key in unknown)}")

    def _adopt(self, command: Command) -> None:
        self.properties.update(command.properties, severity=command.severity)
        self._command = command

    def _terminate(self) -> None:
        """Outlive the program, which would die at its next line of log, before it had cleaned up."""
        if program := self._program:
            program.terminate()
        os._exit(128 + signal.SIGTERM)

    def _set(self, changes: dict[str, str]) -> None:
        for key in changes:
            if key.startswith("chans.") or key == "id":
                raise DeviceError(f"{key} of a FairMQ program is fixed by its topology; use `cplane topo update`")
        with self._settings:
            if self._command is None:
                raise DeviceError(
                    "a FairMQ program takes properties only before it is configured; use `cplane topo reset`"
                )
            command = Command(self._argv, {**self._command.properties, **changes})
            self._check_names(command)
            command.options(_SET_CHECK_SECONDS)
            self._adopt(command)

    def _perform(self, transition: str, sockets: list[Wired], timeout: float) -> None:
        program, target = self._program, TRANSITIONS[transition].target
        if transition == "COMPLETE INIT":
            self._initialize(sockets)
        elif transition == "INIT DEVICE" or program is None:
            return
        elif transition == "END":
            program.end()
        elif transition == "RESET DEVICE":
            if program.held:
                program.end()
                self._program = None
            else:
                program.step(transition, target)
            self._command = program.command
        elif program.held and program.state == READY:
            return  # RESET TASK or INIT TASK, of a task that is still as new.
        else:
            program.step(transition, target)

    def _initialize(self, sockets: list[Wired]) -> None:
        with self._settings:
            command, self._command = self._command, None
        assert command
        sub_channels = {(socket["channel"], socket["index"]) for socket in sockets}
        # A process reads its options once, and never forgets a sub-channel.
        if self._program and (self._program.command.argv != command.argv or self._sub_channels - sub_channels):
            self._program.end()
            self._program = None
        self._sub_channels = sub_channels
        os.ftruncate(self._config, 0)
        os.pwrite(self._config, mq_config(command.properties["id"], sockets), 0)
        if self._program:
            self._program.command = command
            self._program.step("COMPLETE INIT", "INITIALIZED")
        else:
            self._program = Program(command, f"/proc/{os.getpid()}/fd/{self._config}", self.fail)

    def _run(self, started: Callable[[], None]) -> None:
        program = self._program
        assert program
        self._mode = None
        program.step("RUN", RUNNING)
        time.sleep(_SETTLE_SECONDS)
        program.confirm_alive()
        started()
        with program.changed:
            program.changed.wait_for(lambda: self._mode is not None or program.state != RUNNING)
        activity = Activity(program.pid)
        while program.state == RUNNING and self._is_draining() and not activity.is_quiet(program.silent_since()):
            time.sleep(_SAMPLE_SECONDS)
        with program.changed:
            if program.state == RUNNING:
                program.press("STOP")
            program.changed.wait_for(lambda: program.state != RUNNING)

    def _is_draining(self) -> bool:
        return self._mode == "when_quiet"

    def _stop(self, mode: StopMode) -> None:
        if program := self._program:
            with program.changed:
                if self._mode is None or self._is_draining():
                    self._mode = mode
                program.changed.notify_all()
