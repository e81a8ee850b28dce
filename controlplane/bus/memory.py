"""The Bus inside one process, with RabbitMQ's routing, for the embedded cluster and for tests."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence

from controlplane_schemas import routes
from controlplane_schemas.bus import BusError, Message, NotDeclared, QueueTaken
from controlplane_schemas.limits import MIB

_JOURNAL_BYTES = 4 * MIB


def topic_matches(pattern: Sequence[str], words: Sequence[str]) -> bool:
    """`*` stands for one word, and `#` for any number, including none."""
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(topic_matches(pattern[1:], words[skip:]) for skip in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and topic_matches(pattern[1:], words[1:])


class _Queue:
    def __init__(self, holder: "MemoryBus", deliver: Callable[[Message], None]) -> None:
        self.holder = holder
        self.deliver = deliver


class MemoryBroker:
    def __init__(self) -> None:
        self.declared = False
        self.queues: dict[str, _Queue] = {}
        self.literal: dict[tuple[str, str], list[_Queue]] = {}
        self.wildcard: dict[str, list[tuple[list[str], _Queue]]] = {}
        self.journal: deque[bytes] = deque()
        self.journal_start = 0
        self.journal_bytes = 0
        self.readers: set[asyncio.Event] = set()

    async def connect(self, account: str) -> "MemoryBus":
        return MemoryBus(self, account)

    def route(self, exchange: str, keys: Sequence[str]) -> list[_Queue]:
        found = [queue for key in keys for queue in self.literal.get((exchange, key), ())]
        for pattern, queue in self.wildcard.get(exchange, ()):
            if any(topic_matches(pattern, key.split(".")) for key in keys):
                found.append(queue)
        return list(dict.fromkeys(found))

    def release(self, holder: "MemoryBus") -> None:
        self.queues = {name: queue for name, queue in self.queues.items() if queue.holder is not holder}
        for queues in self.literal.values():
            queues[:] = [queue for queue in queues if queue.holder is not holder]
        for bindings in self.wildcard.values():
            bindings[:] = [binding for binding in bindings if binding[1].holder is not holder]
        self.literal = {address: queues for address, queues in self.literal.items() if queues}
        self.wake_readers()

    def wake_readers(self) -> None:
        for reader in self.readers:
            reader.set()


class MemoryBus:
    def __init__(self, broker: MemoryBroker, account: str) -> None:
        self.account = account
        self.blocked: str | None = None
        self.on_returned: Callable[[Message], None] = lambda _: None
        self._broker = broker
        self._loop = asyncio.get_running_loop()
        self._failure: BusError | None = None
        self._closed = asyncio.Event()

    def _fail(self, failure: BusError) -> None:
        if not self._failure:
            self._failure = failure
            self._broker.release(self)
            self._closed.set()

    def _fault(self) -> BusError | None:
        if not self._broker.declared:
            self._fail(NotDeclared("no manager has started yet"))
        return self._failure

    def _check(self) -> None:
        if fault := self._fault():
            raise fault

    async def declare(self) -> None:
        if self._failure:
            raise self._failure
        self._broker.declared = True

    async def claim(self, queue: str) -> bool:
        self._check()
        return self._broker.queues.setdefault(queue, _Queue(self, lambda _: None)).holder is self

    async def consume(
        self, queue: str, bindings: Sequence[tuple[str, str]], deliver: Callable[[Message], None]
    ) -> None:
        broker = self._broker
        if queue in broker.queues and broker.queues[queue].holder is not self:
            self._fail(QueueTaken(f"another connection holds {queue}"))
        self._check()
        held = broker.queues[queue] = _Queue(self, deliver)
        for exchange, pattern in bindings:
            words = pattern.split(".")
            if "*" in words or "#" in words:
                broker.wildcard.setdefault(exchange, []).append((words, held))
            else:
                broker.literal.setdefault((exchange, pattern), []).append(held)

    def publish(self, exchange: str, keys: Sequence[str], body: bytes, reply_to: str | None = None) -> None:
        if self._fault():
            return
        message = Message(exchange, keys[0], self.account, reply_to, body)
        queues = self._broker.route(exchange, keys)
        for queue in queues:
            self._loop.call_soon(queue.holder._hand_over, queue.deliver, message)
        if reply_to and not queues:
            self._loop.call_soon(self._hand_over, self.on_returned, message)

    def _hand_over(self, deliver: Callable[[Message], None], message: Message) -> None:
        if not self._failure:
            deliver(message)

    async def append(self, body: bytes) -> None:
        self._check()
        broker = self._broker
        broker.journal.append(body)
        broker.journal_bytes += len(body)
        while broker.journal_bytes - len(body) > _JOURNAL_BYTES:
            broker.journal_bytes -= len(broker.journal.popleft())
            broker.journal_start += 1
        broker.wake_readers()
        self.publish(routes.JOURNAL, [routes.MANAGER_KEY], body)

    async def read(self, offset: int) -> AsyncGenerator[tuple[int, bytes], None]:
        self._check()
        return self._follow(min(offset, self._broker.journal_start + len(self._broker.journal)))

    async def _follow(self, offset: int) -> AsyncGenerator[tuple[int, bytes], None]:
        broker, grown = self._broker, asyncio.Event()
        broker.readers.add(grown)
        try:
            while True:
                self._check()
                offset = max(offset, broker.journal_start)
                if offset < broker.journal_start + len(broker.journal):
                    yield offset, broker.journal[offset - broker.journal_start]
                    offset += 1
                else:
                    grown.clear()
                    await grown.wait()
        finally:
            broker.readers.discard(grown)

    async def wait_closed(self) -> BusError:
        await self._closed.wait()
        assert self._failure
        return self._failure

    async def close(self) -> None:
        self._fail(BusError("the connection was closed"))
