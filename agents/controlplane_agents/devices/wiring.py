"""Opens, binds and connects a Python device's sockets."""

import time
from typing import Any

import zmq

from controlplane_agents.devices.channels import Channel, Gate, MultiChannel, SubChannel
from controlplane_agents.devices.controlled import DeviceError, Wired

_OPTIONS = {
    "sndBufSize": zmq.SNDHWM,
    "rcvBufSize": zmq.RCVHWM,
    "sndKernelSize": zmq.SNDBUF,
    "rcvKernelSize": zmq.RCVBUF,
    "linger": zmq.LINGER,
}
_LINGER_MILLISECONDS = 500
_BACKLOG = 4096  # All peers connect at once, and one that finds no room waits a second.
_SHARE_OF_TIMEOUT = 0.9


class Channels(dict[str, Channel]):
    def __missing__(self, name: str) -> Channel:
        raise DeviceError(f"it uses the channel {name!r}, but its topology gives it {', '.join(self) or 'none'}")


class Wiring:
    def __init__(self, sockets: list[Wired], gate: Gate) -> None:
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 1024 + 3 * len(sockets))
        self.parts = [SubChannel(wired["channel"], self._open(wired), gate) for wired in sockets]
        by_name: dict[str, list[SubChannel]] = {}
        for part in self.parts:
            by_name.setdefault(part.name, []).append(part)
        self.channels = Channels({name: MultiChannel(p, gate) if p[1:] else p[0] for name, p in by_name.items()})

    def _open(self, wired: Wired) -> Any:
        socket = self._context.socket(getattr(zmq, wired["type"].upper()))
        socket.linger = _LINGER_MILLISECONDS
        socket.backlog = _BACKLOG
        for name, value in wired["options"].items():
            if name in _OPTIONS and (int(value) or "Kernel" not in name):
                socket.set(_OPTIONS[name], int(value))
        if wired["type"] == "sub":
            socket.subscribe(b"")
        if wired["type"] == "req":  # A stop between a request and its reply must not block the next run.
            socket.req_relaxed = socket.req_correlate = 1
        return socket

    def bind(self, sockets: list[Wired]) -> None:
        for part, wired in zip(self.parts, sockets, strict=True):
            for endpoint in wired["bind"]:
                _attach(part, "bind", endpoint.replace("//localhost:", "//127.0.0.1:"))

    def connect(self, sockets: list[Wired], timeout: float) -> None:
        """Returns once every peer has answered, or a publisher's first messages would go nowhere."""
        until, awaited = time.monotonic() + timeout * _SHARE_OF_TIMEOUT, []
        for part, wired in zip(self.parts, sockets, strict=True):
            if wired["peers"]:
                monitor = part.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
                awaited.append((part, monitor, set(wired["connect"][-wired["peers"] :])))
            for endpoint in wired["connect"]:
                _attach(part, "connect", endpoint)
        for part, monitor, silent in awaited:
            answers, needed = 0, len(silent)
            while answers < needed:
                if not monitor.poll(max(0, int(1000 * (until - time.monotonic())))):
                    raise DeviceError(
                        f"channel {part.name} got no answer from {min(silent)}; is a firewall in the way?"
                    )
                silent.discard(monitor.recv_multipart()[1].decode())
                answers += 1
            part.socket.disable_monitor()
            monitor.close(0)

    def catch_up(self) -> None:
        """A socket learns of new peers only when it is used. Until then, a subscriber that binds gets nothing."""
        for part in self.parts:
            part.socket.get(zmq.EVENTS)

    def close(self) -> None:
        """Returns once the ports are free."""
        for part in self.parts:
            part.socket.close()
        self._context.term()


def _attach(part: SubChannel, method: str, endpoint: str) -> None:
    try:
        getattr(part.socket, method)(endpoint)
    except zmq.ZMQError as error:
        raise DeviceError(f"channel {part.name} cannot {method} {endpoint}: {zmq.strerror(error.errno or 0)}") from None
