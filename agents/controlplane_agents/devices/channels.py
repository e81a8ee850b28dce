"""A device's ZeroMQ channels, whose blocked sends and receives a STOP can interrupt."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

import zmq
from zmq.backend import Socket as RawSocket
from zmq.backend import zmq_poll

from controlplane_agents.devices.controlled import QUIET_SECONDS, StopMode

_STOPPING_POLL_SECONDS = _PAUSED_POLL_SECONDS = 0.01
_URGENCY = (None, "when_quiet", "after_message", "now")
_DONT_WAIT, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_IN, _OUT = int(zmq.POLLIN), int(zmq.POLLOUT)
# The methods under pyzmq's convenience layer, which costs more than all that a Channel adds.
_send, _receive = RawSocket.send, RawSocket.recv


class Stopped(BaseException):
    """Raised in `run` by a send, receive or sleep once the device must stop. `except Exception` lets it pass."""


class Gate:
    """Tells the running code when to stop."""

    def __init__(self) -> None:
        self.no_input = self.no_output = False
        self.idle = False
        self.dry: set[Any] = set()
        """The sockets that had no input when the running code last looked."""
        self.sockets: Sequence[SubChannel] = ()
        self._mode: StopMode | None = None
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._quiet = (-1, 0.0)
        """How many messages had been received, and since when."""

    def open(self) -> None:
        if self._mode:
            os.eventfd_read(self._wake)
        self.dry.clear()
        self._mode, self.no_input, self.no_output, self._quiet = None, False, False, (-1, 0.0)

    def close(self, mode: StopMode) -> None:
        os.eventfd_write(self._wake, 1)
        self._mode = max(self._mode, mode, key=_URGENCY.index)
        self.no_input, self.no_output = self._mode != "when_quiet", self._mode == "now"

    def wait(self, sockets: Sequence[Any], for_output: bool, timeout: float | None) -> list[Any]:
        """Those of `sockets` that are ready; none if the time ran out."""
        until = None if timeout is None else time.monotonic() + timeout
        watched = [(socket, _OUT if for_output else _IN) for socket in sockets]
        self.idle = bool(sockets) and not for_output
        if self.idle:
            self.dry.update(sockets)
        try:
            while not (self.no_output if for_output else self.no_input):
                left = 3600.0 if until is None else max(0.0, until - time.monotonic())
                # Once written, the descriptor stays readable, so that it wakes every thread.
                wake, step = ([], min(left, _STOPPING_POLL_SECONDS)) if self._mode else ([(self._wake, _IN)], left)
                ready = [
                    socket for socket, _ in zmq_poll(watched + wake, int(step * 1000 + 0.999)) if socket != self._wake
                ]
                if not ready and self._mode == "when_quiet" and self.idle:
                    self._note_quiet()
                if ready or (until is not None and time.monotonic() >= until and not self.no_input):
                    self.dry.difference_update(ready)
                    return ready
        finally:
            self.idle = False
        raise Stopped

    def _note_quiet(self) -> None:
        received, now = sum(socket.received for socket in self.sockets), time.monotonic()
        if received != self._quiet[0]:
            self._quiet = (received, now)
        elif now - self._quiet[1] >= QUIET_SECONDS:
            self.close("after_message")


class SubChannel:
    """One socket. Most channels have only one, and are then this."""

    __slots__ = ("_gate", "name", "paused_until", "received", "sent", "socket")

    def __init__(self, name: str, socket: Any, gate: Gate) -> None:
        self.name = name
        self.socket = socket
        """pyzmq's own. What passes through it directly is not counted, and cannot be interrupted."""
        self.sent = self.received = 0
        self.paused_until = 0.0
        """Sends wait as if the queue were full. It runs out by itself, in case its controller dies."""
        self._gate = gate

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> "SubChannel":
        return (self,)[index]

    def send(self, data: Any, *more: Any) -> None:
        """Send one message of one or more parts, each bytes or any other buffer. It waits while the queue is full."""
        gate = self._gate
        if more:
            more = tuple(map(memoryview, more))  # A part that is refused later would leave half a message.
        while not gate.no_output:
            if self.paused_until:
                self._sit_out_pause()
            self.sent += 1  # Before the check, so that a count taken after a pause began misses no message.
            try:
                if self.paused_until and time.monotonic() < self.paused_until:
                    raise zmq.Again
                _send(self.socket, data, _DONT_WAIT | _MORE if more else _DONT_WAIT)
            except BaseException as error:
                self.sent -= 1
                if isinstance(data, str):
                    raise TypeError("a message must be bytes; encode the text") from None
                if not isinstance(error, zmq.Again):
                    raise
                gate.wait((self.socket,), True, None)
                continue
            if more:
                self.socket.send_multipart(more)
            return
        raise Stopped

    def _sit_out_pause(self) -> None:
        while time.monotonic() < self.paused_until:
            self._gate.wait((), True, _PAUSED_POLL_SECONDS)
        self.socket.get(zmq.EVENTS)  # It learns which peers have come and gone.

    def receive_parts(self, timeout: float | None = None) -> list[bytes]:
        """The parts of the next message. Raises TimeoutError after `timeout` seconds."""
        gate = self._gate
        while not gate.no_input:
            try:
                frame = _receive(self.socket, _DONT_WAIT, False)
            except zmq.Again:
                if not gate.wait((self.socket,), False, timeout):
                    raise TimeoutError(f"nothing came on channel {self.name}") from None
                continue
            self.received += 1
            gate.dry.discard(self.socket)
            return [frame.bytes, *self.socket.recv_multipart()] if frame.more else [frame.bytes]
        raise Stopped

    def receive(self, timeout: float | None = None) -> bytes:
        """The next message, which must have one part."""
        return _single(self.name, self.receive_parts(timeout))


def _single(name: str, parts: list[bytes]) -> bytes:
    if len(parts) > 1:
        raise ValueError(f"a message on channel {name} has {len(parts)} parts; read it with receive_parts")
    return parts[0]


class MultiChannel:
    """Several sub-channels. Index it to choose one; else sends go round them, and receives take from any."""

    def __init__(self, parts: list[SubChannel], gate: Gate) -> None:
        self.name = parts[0].name
        self._parts = parts
        self._gate = gate
        self._turns = itertools.count()
        self._publishes = parts[0].socket.type in (zmq.PUB, zmq.XPUB)

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> SubChannel:
        return self._parts[index]

    def send(self, data: Any, *more: Any) -> None:
        for part in self._parts if self._publishes else [self._next_ready(True, None)]:
            part.send(data, *more)

    def receive_parts(self, timeout: float | None = None) -> list[bytes]:
        return self._next_ready(False, timeout).receive_parts(timeout)

    def receive(self, timeout: float | None = None) -> bytes:
        return _single(self.name, self.receive_parts(timeout))

    def _next_ready(self, for_output: bool, timeout: float | None) -> SubChannel:
        by_socket = {part.socket: part for part in self._parts}
        ready = self._gate.wait([*by_socket], for_output, timeout)
        if not ready:
            raise TimeoutError(f"nothing came on channel {self.name}")
        return by_socket[ready[next(self._turns) % len(ready)]]


Channel = SubChannel | MultiChannel
