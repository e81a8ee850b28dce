"""The Bus on RabbitMQ, through pika's asyncio connection."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pika

from controlplane.bus.address import BrokerAddress
from controlplane.bus.rabbit_queues import QueueHolder
from controlplane.bus.rotation import CONNECT_SECONDS, Rotation
from controlplane_schemas import routes
from controlplane_schemas.bus import AccessRefused, BusError, Message, QueueTaken
from controlplane_schemas.limits import MIB

HEARTBEAT_SECONDS = 5
LEADER_HEARTBEAT_SECONDS = 2
"""The broker frees a frozen leader's lock after two to three times this."""
_KEYS_A_MESSAGE = 400  # The CC header must fit in one 128 KiB frame.
_READ_AHEAD = 64
_JOURNAL_ARGUMENTS = {
    "x-queue-type": "stream",
    "x-max-length-bytes": 1024 * MIB,
    "x-stream-max-segment-size-bytes": 32 * MIB,
}
_DEAD_ARGUMENTS = {"x-queue-type": "quorum", "x-max-length": 1000, "x-max-length-bytes": 16 * MIB}


class _Arrival(NamedTuple):
    tag: int
    offset: int
    body: bytes


class _Reader:
    """One consumer of the journal, on a channel of its own."""

    def __init__(self, channel: Any) -> None:
        self.arrived: deque[_Arrival] = deque()
        self.wake: Callable[[Any], None] = lambda _: None
        self._channel = channel

    def on_message(self, _: Any, method: Any, properties: Any, body: bytes) -> None:
        self.arrived.append(_Arrival(method.delivery_tag, properties.headers["x-stream-offset"], body))
        self.wake(None)

    def take(self) -> tuple[int, bytes]:
        tag, offset, body = self.arrived.popleft()
        if self._channel.is_open and tag % (_READ_AHEAD // 2) == 0:
            self._channel.basic_ack(tag, multiple=True)
        return offset, body

    def close(self) -> None:
        if self._channel.is_open:
            self._channel.close()


class RabbitBus(QueueHolder):
    def __init__(self, address: BrokerAddress) -> None:
        super().__init__(address)
        self.account = address.account
        self.on_returned: Callable[[Message], None] = lambda _: None
        self._journal_channel: Any = None
        self._opening_journal = asyncio.Lock()
        self._appended = 0
        self._unconfirmed: dict[int, Callable[[Any], None]] = {}
        self._plain = pika.BasicProperties(user_id=self.account)

    @classmethod
    async def connect(
        cls, address: BrokerAddress, heartbeat: int = HEARTBEAT_SECONDS, timeout: float = CONNECT_SECONDS
    ) -> "RabbitBus":
        bus = cls(address)
        try:
            await bus._open(heartbeat, timeout)
        except BaseException:
            bus._fail(BusError("the connection was abandoned"))
            raise
        bus._channel.add_on_return_callback(
            lambda _, method, properties, body: bus.on_returned(_message(method, properties, body))
        )
        return bus

    @classmethod
    async def connect_any(cls, rotation: Rotation, heartbeat: int = HEARTBEAT_SECONDS) -> "RabbitBus":
        failures: dict[BrokerAddress, Exception] = {}
        for address, timeout in rotation.attempts():
            try:
                bus = await cls.connect(address, heartbeat, timeout)
            except BusError as error:
                failures[address] = error
            else:
                rotation.stay_with(address)
                bus.on_fault = partial(rotation.move_past, address)
                return bus
        refused = any(isinstance(error, AccessRefused) for error in failures.values())
        raise (AccessRefused if refused else BusError)(rotation.explain(failures, refused))

    async def declare(self) -> None:
        channel = self._channel
        for exchange in routes.EXCHANGES:
            await self._ask(channel.exchange_declare, exchange, "topic", durable=True)
        await self._ask(channel.queue_declare, routes.JOURNAL, durable=True, arguments=_JOURNAL_ARGUMENTS)
        await self._ask(channel.queue_bind, routes.JOURNAL, routes.JOURNAL, "#")
        await self._ask(channel.queue_declare, routes.DEAD, durable=True, arguments=_DEAD_ARGUMENTS)
        await self._ask(channel.queue_bind, routes.DEAD, routes.DEAD, "#")

    async def claim(self, queue: str) -> bool:
        return await self._hold(queue, is_lock=True)

    async def consume(
        self, queue: str, bindings: Sequence[tuple[str, str]], deliver: Callable[[Message], None]
    ) -> None:
        if not await self._hold(queue, is_lock=False):
            self._fail(QueueTaken(f"another connection holds {queue}"))
            raise await self.wait_closed()
        channel, queue = self._channel, self._held[queue]
        for exchange, pattern in bindings:
            await self._ask(channel.queue_bind, queue, exchange, pattern)
        await self._ask(
            channel.basic_consume,
            queue,
            lambda _, method, properties, body: deliver(_message(method, properties, body)),
            auto_ack=True,
        )

    def publish(self, exchange: str, keys: Sequence[str], body: bytes, reply_to: str | None = None) -> None:
        if not self._channel.is_open:
            return
        for start in range(0, len(keys), _KEYS_A_MESSAGE):
            key, *copies = keys[start : start + _KEYS_A_MESSAGE]
            properties = self._plain
            if copies or reply_to:
                headers = {"BCC": copies} if copies else None
                properties = pika.BasicProperties(user_id=self.account, reply_to=reply_to, headers=headers)
            self._channel.basic_publish(exchange, key, body, properties, mandatory=reply_to is not None)

    async def append(self, body: bytes) -> None:
        async with self._opening_journal:
            if self._journal_channel is None:
                channel = await self._open_channel()
                channel.add_on_return_callback(lambda *_: self._fail(BusError("the journal is missing")))
                await self._ask(channel.confirm_delivery, self._on_confirm)
                self._journal_channel = channel

        def start(done: Callable[[Any], None]) -> None:
            self._journal_channel.basic_publish(routes.JOURNAL, routes.MANAGER_KEY, body, self._plain, mandatory=True)
            self._appended += 1
            self._unconfirmed[self._appended] = done

        await self._call(start)

    def _on_confirm(self, frame: Any) -> None:
        """By tag, or the confirm of an append that was cancelled would pass for the next one's."""
        method = frame.method
        if not isinstance(method, pika.spec.Basic.Ack):
            self._fail(BusError("the broker refused a journal entry"))
        for tag in list(self._unconfirmed):
            if tag == method.delivery_tag or (method.multiple and tag < method.delivery_tag):
                self._unconfirmed.pop(tag)(None)

    async def read(self, offset: int) -> AsyncGenerator[tuple[int, bytes], None]:
        # Asked for an offset past its end, a stream withholds all that is appended until it has grown that far.
        # Only a second reader, which starts at the end, can tell.
        at_end = await self._subscribe("next") if offset else None
        return self._follow(await self._subscribe(offset), offset, at_end)

    async def _subscribe(self, start: int | str) -> _Reader:
        channel = await self._open_channel()
        reader = _Reader(channel)
        await self._ask(channel.basic_qos, prefetch_count=_READ_AHEAD)
        await self._ask(channel.basic_consume, routes.JOURNAL, reader.on_message, arguments={"x-stream-offset": start})
        return reader

    async def _follow(
        self, reader: _Reader, offset: int, at_end: _Reader | None
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        try:
            if at_end:
                await self._until_arrival(reader, at_end)
                if at_end.arrived and at_end.arrived[0].offset < offset:
                    reader, at_end = at_end, reader
                at_end.close()
            while True:
                await self._until_arrival(reader)
                yield reader.take()
        finally:
            reader.close()
            if at_end:
                at_end.close()

    async def _until_arrival(self, *readers: _Reader) -> None:
        def wait(done: Callable[[Any], None]) -> None:
            for reader in readers:
                reader.wake = done

        if not any(reader.arrived for reader in readers):
            await self._call(wait, math.inf)


def _message(method: Any, properties: Any, body: bytes) -> Message:
    account = properties.user_id
    return Message(
        method.exchange, method.routing_key, account if isinstance(account, str) else None, properties.reply_to, body
    )
