"""Messages for the ranks of one job on this node. Each stays here until some process of its rank receives it."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from controlplane_schemas.limits import MIB

MAX_UNREAD_BYTES = 256 * MIB
_MESSAGE_OVERHEAD = 1024

Address = tuple[int, int]
"""A step and a rank."""
_Key = tuple[Address, int]
"""A source and a tag."""


class Item(NamedTuple):
    place: int
    """In the order of arrival."""
    source: Address
    tag: int
    data: bytes


class Reader(NamedTuple):
    source: Address | None
    tag: int | None
    take: Callable[[Item | None], None]
    """Gets None if the source has ended."""

    def wants(self, source: Address, tag: int) -> bool:
        return self.source in (None, source) and self.tag in (None, tag)


class Mail:
    def __init__(self, on_overflow: Callable[[Address], None]) -> None:
        self._on_overflow = on_overflow
        self._readers: dict[Address, list[Reader]] = {}
        self._unread: dict[Address, dict[_Key, deque[Item]]] = {}
        self._unread_bytes = 0
        self._places = itertools.count()
        self._ended: set[Address] = set()
        self._watchers: dict[Address, list[Callable[[], None]]] = {}
        self._followed: dict[Address, bool] = {}
        """For each source that somebody has waited for, whether it has ended."""

    def deliver(self, message: dict[str, Any]) -> None:
        source = (message["from_step"], message["from_rank"])
        self.offer(
            (message["step"], message["rank"]), Item(next(self._places), source, message["tag"], message["data"])
        )

    def offer(self, address: Address, item: Item) -> None:
        """A new message, or one that was taken and is given back."""
        # The latest reader goes first: if it is a signal handler, the one before cannot go on until it has.
        for reader in reversed(self._readers.get(address, ())):
            if reader.wants(item.source, item.tag):
                self.withdraw(address, reader)
                reader.take(item)
                return
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self._on_overflow(address)
        elif address not in self._ended:
            queue = self._unread.setdefault(address, {}).setdefault((item.source, item.tag), deque())
            bisect.insort(queue, item) if queue and item.place < queue[-1].place else queue.append(item)
            self._unread_bytes += len(item.data) + _MESSAGE_OVERHEAD

    def read(self, address: Address, reader: Reader) -> bool:
        """Whether it has been answered. If not, it waits until it is, or is withdrawn."""
        box = self._unread.get(address, {})
        exact = [(reader.source, reader.tag)] if reader.source and reader.tag is not None else None
        keys = (key for key in exact or box if key in box and reader.wants(*key))
        if oldest := min(keys, key=lambda key: box[key][0].place, default=None):
            item = box[oldest].popleft()
            if not box[oldest]:
                del box[oldest]
            self._unread_bytes -= len(item.data) + _MESSAGE_OVERHEAD
            reader.take(item)
        elif reader.source and self._followed.get(reader.source):
            reader.take(None)
        else:
            self._readers.setdefault(address, []).append(reader)
            return False
        return True

    def withdraw(self, address: Address, reader: Reader) -> None:
        if reader in self._readers.get(address, ()):
            self._readers[address].remove(reader)

    def follow(self, source: Address) -> bool:
        """True the first time: the caller must then see to it that `source_ended` is called."""
        is_new = source not in self._followed
        self._followed.setdefault(source, False)
        return is_new

    def source_ended(self, source: Address) -> None:
        """All that it sent has come."""
        self._followed[source] = True
        for address, readers in self._readers.items():
            for reader in [each for each in readers if each.source == source]:
                self.withdraw(address, reader)
                reader.take(None)

    def watch(self, address: Address, on_end: Callable[[], None]) -> None:
        if address in self._ended:
            on_end()
        else:
            self._watchers.setdefault(address, []).append(on_end)

    def rank_ended(self, address: Address) -> None:
        self._ended.add(address)
        for queue in self._unread.pop(address, {}).values():
            self._unread_bytes -= sum(len(item.data) + _MESSAGE_OVERHEAD for item in queue)
        for on_end in self._watchers.pop(address, ()):
            on_end()
