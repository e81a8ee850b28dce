"""Messages for the ranks of one job on this node, kept until each rank listens."""

from collections.abc import Callable
from typing import Any

from controlplane_schemas.limits import MIB

MAX_UNREAD_BYTES = 256 * MIB
_MESSAGE_OVERHEAD = 1024

Address = tuple[int, int]
"""A step and a rank."""


class Mail:
    def __init__(self, on_overflow: Callable[[Address], None]) -> None:
        self._on_overflow = on_overflow
        self._listeners: dict[Address, Callable[[dict[str, Any]], None]] = {}
        self._unread: dict[Address, list[dict[str, Any]]] = {}
        self._unread_bytes = 0
        self._ended: set[Address] = set()
        self._watchers: dict[Address, list[Callable[[], None]]] = {}

    def deliver(self, message: dict[str, Any]) -> None:
        address = (message["step"], message["rank"])
        if address in self._listeners:
            self._listeners[address](message)
        elif self._unread_bytes > MAX_UNREAD_BYTES:
            self._on_overflow(address)
        elif address not in self._ended:
            self._unread.setdefault(address, []).append(message)
            self._unread_bytes += len(message["data"]) + _MESSAGE_OVERHEAD

    def listen(self, address: Address, listener: Callable[[dict[str, Any]], None]) -> None:
        self._listeners[address] = listener
        for message in self._take_unread(address):
            listener(message)

    def hang_up(self, address: Address, listener: Callable[[dict[str, Any]], None]) -> None:
        if self._listeners.get(address) == listener:
            del self._listeners[address]

    def _take_unread(self, address: Address) -> list[dict[str, Any]]:
        unread = self._unread.pop(address, [])
        self._unread_bytes -= sum(len(message["data"]) + _MESSAGE_OVERHEAD for message in unread)
        return unread

    def watch(self, address: Address, on_end: Callable[[], None]) -> None:
        if address in self._ended:
            on_end()
        else:
            self._watchers.setdefault(address, []).append(on_end)

    def rank_ended(self, address: Address) -> None:
        self._ended.add(address)
        self._take_unread(address)
        for on_end in self._watchers.pop(address, ()):
            on_end()
