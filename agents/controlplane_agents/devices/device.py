"""`controlplane.Device`."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from controlplane_agents.devices.channels import Gate, Stopped
from controlplane_agents.devices.controlled import Controlled, DeviceError, StopMode, Wired
from controlplane_agents.devices.wiring import Channels, Wiring

_HOOKS = {"COMPLETE INIT": "init", "INIT TASK": "init_task", "RESET TASK": "reset_task", "RESET DEVICE": "reset"}


class Device(Controlled):
    """Subclass it, write `run` and any other hooks, and call `serve()`. An exception in a hook means ERROR."""

    channels: Channels
    """By name, from `init` to `reset`."""
    __wiring: Wiring | None = None

    def init(self) -> None:
        """At COMPLETE INIT. The properties are set, and the channels exist but are not attached."""

    def init_task(self) -> None:
        """At INIT TASK. The channels are connected."""

    def run(self) -> None:
        """While RUNNING. It ends by returning, or when a send, receive or sleep raises `Stopped`."""
        while True:
            self.sleep(3600)

    def reset_task(self) -> None: ...

    def reset(self) -> None:
        """At RESET DEVICE, before the channels close."""

    @property
    def running(self) -> bool:
        """For a loop that neither sends, receives nor sleeps."""
        return not self.__gate.no_input

    def sleep(self, seconds: float) -> None:
        """Raises `Stopped` if the device is stopped at once, as a source is. It never cuts a drain short."""
        self.__gate.wait((), self.__has_input, seconds)

    def ready(self, *names: str, timeout: float | None = None) -> list[str]:
        """Wait until some of these channels have a message, and name them; none if the time ran out."""
        by_socket = {self.channels[name][at].socket: name for name in names for at in range(len(self.channels[name]))}
        return [*dict.fromkeys(by_socket[socket] for socket in self.__gate.wait([*by_socket], False, timeout))]

    def _launch(self) -> None:
        self.__gate, self.channels = Gate(), Channels()
        self.__has_input = False
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def _perform(self, transition: str, sockets: list[Wired], timeout: float) -> None:
        self.__gate.open()
        if transition == "COMPLETE INIT":
            self.__wiring = Wiring(sockets, self.__gate)
            self.channels, self.__gate.sockets = self.__wiring.channels, self.__wiring.parts
            self.__has_input = any(wired["type"] not in ("push", "pub") for wired in sockets)
        elif transition == "BIND" and self.__wiring:
            self.__wiring.bind(sockets)
        elif transition == "CONNECT" and self.__wiring:
            self.__wiring.connect(sockets, timeout)
        elif transition == "INIT TASK" and self.__wiring:
            self.__wiring.catch_up()
        if transition in _HOOKS:
            getattr(self, _HOOKS[transition])()
        if transition == "RESET DEVICE" and self.__wiring:
            self.__wiring.close()
            self.__wiring, self.channels = None, Channels()

    def _run(self, started: Callable[[], None]) -> None:
        self.__gate.open()
        if self.__wiring:
            self.__wiring.catch_up()
        started()
        with contextlib.suppress(Stopped):
            self.run()

    def _stop(self, mode: StopMode) -> None:
        self.__gate.close(mode)

    def _set(self, changes: dict[str, str]) -> None:
        if wiring := [key for key in changes if key.startswith("chans.")]:
            raise DeviceError(f"{wiring[0]} comes from the topology; change the file, and use `cplane topo update`")
        super()._set(changes)

    def _pause(self, sockets: list[int], seconds: float) -> None:
        if wiring := self.__wiring:
            for at in sockets:
                wiring.parts[at].paused_until = seconds and time.monotonic() + seconds

    def _counts(self) -> dict[str, Any] | None:
        if self.__wiring is None:
            return None
        parts, gate = self.__gate.sockets, self.__gate
        return {
            "sent": [part.sent for part in parts],
            "received": [part.received for part in parts],
            "dry": [part.socket in gate.dry for part in parts],
            "idle": gate.idle,
        }
