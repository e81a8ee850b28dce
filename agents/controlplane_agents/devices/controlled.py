"""A process that its keeper steps through the state machine. The keeper owns the state, and says what to do next."""

import contextlib
import os
import queue
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypedDict

from controlplane_agents.devices.properties import shown
from controlplane_agents.runtime.channel import Channel
from controlplane_agents.runtime.sockets import connect_to_keeper
from controlplane_schemas.causes import CLUSTER_FAULT

StopMode = Literal["now", "after_message", "when_quiet"]
"""Interrupt anything; finish the message in hand; or go on until no input has come for `QUIET_SECONDS`."""
QUIET_SECONDS = 0.2


class Wired(TypedDict):
    """One sub-channel, with its addresses as far as they are known."""

    channel: str
    index: int
    type: str
    options: dict[str, str]
    bind: list[str]
    connect: list[str]
    peers: int
    """How many of the last entries of `connect` are other devices' sockets."""


class DeviceError(Exception):
    """A failure whose message says it all. Any other exception gets a traceback in the device's output too."""


class Controlled(ABC):
    path: str
    properties: dict[str, str]

    @abstractmethod
    def _launch(self) -> None:
        """Get to IDLE."""

    @abstractmethod
    def _perform(self, transition: str, sockets: list[Wired], timeout: float) -> None:
        """Return once the target is reached. It is called for every transition but RUN and STOP."""

    @abstractmethod
    def _run(self, started: Callable[[], None]) -> None:
        """Call `started` in RUNNING, and return in READY: after `_stop`, or because the work is done."""

    @abstractmethod
    def _stop(self, mode: StopMode) -> None:
        """From the control thread, between `started` and the next `_run`. A later call may be more urgent."""

    def _set(self, changes: dict[str, str]) -> None:
        """From the control thread. Raises DeviceError to refuse."""
        self.properties.update(changes)

    def _pause(self, sockets: list[int], seconds: float) -> None:  # noqa: B027 - a program that cannot is stopped instead
        """From the control thread: make sends on these sockets wait for so long, or with 0, go on."""

    def _counts(self) -> dict[str, Any] | None:
        """From any thread: each socket's `sent` and `received` since COMPLETE INIT and `dry`; and `idle`."""
        return None

    def serve(self) -> NoReturn:
        token, _, launch = os.environ.get("CPLANE_TASK", "").partition(".")
        if "CPLANE_DEVICE" not in os.environ:
            sys.exit("this program is a device; name it in a topology, and start that with `cplane topo up`")
        self.__channel = Channel(connect_to_keeper(token))
        self.__orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self.__listen, name="controlplane-device", daemon=True).start()
        self.__channel.send({"op": "device", "launch": int(launch)})
        try:
            while (order := self.__orders.get())["do"] != "exit":
                self.__obey(order)
        except Exception as error:
            self.fail(error)
        sys.exit(0)

    def fail(self, error: Exception) -> NoReturn:
        """Go to ERROR, from any thread. There is no way back, so the process ends."""
        reason = str(error) if isinstance(error, DeviceError) else traceback.format_exception_only(error)[-1].strip()
        with contextlib.suppress(OSError):
            self.__channel.send({"op": "error", "reason": reason[:2000]})
            print(reason, file=sys.stderr) if isinstance(error, DeviceError) else traceback.print_exception(error)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)

    def __obey(self, order: dict[str, Any]) -> None:
        def tell(op: str) -> None:
            self.__channel.send({"op": op, "counts": self._counts()})

        if order["do"] == "launch":
            self._launch()
        elif order["do"] == "RUN":
            self._run(lambda: tell("done"))
            tell("finished")
            return
        else:
            self._perform(order["do"], order.get("sockets", []), order["timeout"])
        tell("done")

    def __listen(self) -> None:
        with contextlib.suppress(OSError):
            for order in self.__channel:
                self.__take(order)
                if order["do"] == "exit":
                    return
        os._exit(CLUSTER_FAULT)  # The keeper is its lifeline.

    def __take(self, order: dict[str, Any]) -> None:
        answer: dict[str, Any] = {"op": "answer", "id": order.get("id")}
        match order["do"]:
            case "STOP":
                self._stop(order["mode"])
            case "get":
                try:
                    answer["properties"] = shown(self.properties.copy(), order.get("key"))
                except Exception as error:  # Too many, or a value's __str__ has failed.
                    answer["refusal"] = str(error)[:2000] or type(error).__name__
                self.__channel.send(answer)
            case "count":
                if "pause" in order:
                    self._pause(order["sockets"], order["pause"])
                self.__channel.send({**answer, "counts": self._counts()})
            case "set":
                try:
                    self._set(order["properties"])
                except Exception as error:
                    answer["refusal"] = str(error)[:2000] or type(error).__name__
                self.__channel.send(answer)
            case "launch":
                self.path, self.properties = order["path"], order["properties"]
                self.__orders.put(order)
            case _:
                self.__orders.put(order)
