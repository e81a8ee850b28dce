"""Those who are told of each change of state."""

from collections.abc import Callable
from functools import partial

from controlplane_agents.bootstrap.host import Later, Timer
from controlplane_agents.devices.proxy import Proxy
from controlplane_schemas.wire import Event

_INTERVALS_TO_EXPIRY = 3
_COLUMNS = ("devices", "last", "current", "seq", "reasons")
_Row = tuple[int, str, str, int, str]


def _row(proxy: Proxy) -> _Row:
    return proxy.number, proxy.last, proxy.state, proxy.seq, proxy.reason


def _event(rows: list[_Row]) -> Event:
    return {"type": "device.state_change", **{name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}}


class Subscribers:
    def __init__(self, later: Later) -> None:
        self._later = later
        self._subscribers: dict[str, tuple[Callable[[Event], None], Timer]] = {}
        self._unsent: list[_Row] = []

    def add(self, sender: str, interval: float, send: Callable[[Event], None], proxies: list[Proxy]) -> None:
        self.flush()
        self.remove(sender)
        self._subscribers[sender] = (send, self._later(_INTERVALS_TO_EXPIRY * interval, partial(self.remove, sender)))
        send(_event([*map(_row, proxies)]))

    def remove(self, sender: str) -> None:
        if sender in self._subscribers:
            self._subscribers.pop(sender)[1].cancel()

    def note(self, proxy: Proxy) -> None:
        if self._subscribers:
            if not self._unsent:
                self._later(0, self.flush)
            self._unsent.append(_row(proxy))

    def flush(self) -> None:
        rows, self._unsent = self._unsent, []
        for send, _ in self._subscribers.values() if rows else ():
            send(_event(rows))

    def close(self) -> None:
        self.flush()
        for sender in list(self._subscribers):
            self.remove(sender)
