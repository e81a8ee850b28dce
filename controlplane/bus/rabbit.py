"""The Bus on RabbitMQ, through pika's asyncio connection."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

import pika
from pika import exceptions
from pika.adapters.asyncio_connection import AsyncioConnection

from controlplane.bus.address import BrokerAddress
from controlplane_schemas import routes
from controlplane_schemas.bus import AccessRefused, BusError, Message, NotDeclared, QueueTaken
from controlplane_schemas.limits import MIB

HEARTBEAT_SECONDS = 5
LEADER_HEARTBEAT_SECONDS = 2
"""The broker frees a frozen leader's lock after two to three times this."""
_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 2
_KEYS_A_MESSAGE = 400  # The CC header must fit in one 128 KiB frame.
_READ_AHEAD = 64
_UNDECLARED = ("no exchange", f"no queue '{routes.JOURNAL}'")
_JOURNAL_ARGUMENTS = {
    "x-queue-type": "stream",
    "x-max-length-bytes": 1024 * MIB,
    "x-stream-max-segment-size-bytes": 32 * MIB,
}
_DEAD_ARGUMENTS = {"x-max-length": 1000, "x-max-length-bytes": 16 * MIB}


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


class RabbitBus:
    """Any channel's failure ends the whole connection, and with it every queue and lock that it held."""

    def __init__(self, address: BrokerAddress, heartbeat: int) -> None:
        self.account = address.account
        self.blocked: str | None = None
        self.on_returned: Callable[[Message], None] = lambda _: None
        self._address = address
        self._heartbeat = heartbeat
        self._loop = asyncio.get_running_loop()
        self._failure: BusError | None = None
        self._closed = asyncio.Event()
        self._pending: set[asyncio.Future[Any]] = set()
        self._connection: Any = None
        self._channel: Any = None
        self._journal_channel: Any = None
        self._on_confirm: Callable[[Any], None] = lambda _: None
        self._plain = pika.BasicProperties(user_id=self.account)

    @classmethod
    async def connect(cls, address: BrokerAddress, heartbeat: int = HEARTBEAT_SECONDS) -> "RabbitBus":
        bus = cls(address, heartbeat)
        try:
            await bus._call(bus._open)
            bus._connection.add_on_connection_blocked_callback(bus._on_alarm)
            bus._connection.add_on_connection_unblocked_callback(bus._on_alarm)
            bus._channel = await bus._open_channel()
        except asyncio.CancelledError:
            bus._fail(BusError("the connection was abandoned"))
            raise
        bus._channel.add_on_return_callback(
            lambda _, method, properties, body: bus.on_returned(_message(method, properties, body))
        )
        return bus

    def _open(self, done: Callable[[Any], None]) -> None:
        def opened(connection: Any) -> None:
            done(connection)
            self._close_if_failed()

        address = self._address
        parameters = pika.ConnectionParameters(
            host=address.host,
            port=address.port,
            virtual_host=address.vhost,
            credentials=pika.PlainCredentials(address.account, address.password),
            ssl_options=pika.SSLOptions(address.tls_context(), address.host) if address.tls else None,
            heartbeat=self._heartbeat,
            stack_timeout=_CONNECT_SECONDS,
        )
        self._connection = AsyncioConnection(parameters, opened, self._on_open_error, self._on_closed, self._loop)

    async def _call(self, start: Callable[[Callable[[Any], None]], object]) -> Any:
        """Turn a pika callback into a result, or into the connection's failure."""
        if self._failure:
            raise self._failure
        future = self._loop.create_future()
        self._pending.add(future)
        try:
            start(lambda result: None if future.done() else future.set_result(result))
            return await future
        except exceptions.AMQPError as error:
            raise BusError(f"the connection to the broker at {self._address} is closing: {error!r}") from None
        finally:
            self._pending.discard(future)

    async def _ask(self, method: Callable[..., object], *arguments: Any, **options: Any) -> None:
        await self._call(lambda done: method(*arguments, **options, callback=done))

    async def _open_channel(self) -> Any:
        channel = await self._call(lambda done: self._connection.channel(on_open_callback=done))
        channel.add_on_close_callback(self._on_channel_closed)
        channel.add_on_cancel_callback(lambda _: self._fail(BusError("the broker removed a queue that was in use")))
        return channel

    def _fail(self, failure: BusError) -> None:
        if self._failure:
            return
        self._failure = failure
        for future in self._pending:
            if not future.done():
                future.set_exception(failure)
        self._close_if_failed()

    def _close_if_failed(self) -> None:
        # Closing a connection that is still opening can trip pika's own assertions, so that one is left to finish.
        if self._failure and self._connection.is_open:
            self._connection.close()

    def _on_open_error(self, _: Any, error: BaseException) -> None:
        address = self._address
        if isinstance(error, exceptions.ProbableAuthenticationError) and "403" in str(error):
            self._fail(AccessRefused(address.refused_login()))
        elif isinstance(error, exceptions.ProbableAccessDeniedError) and "530" in str(error):
            self._fail(AccessRefused(address.refused_vhost()))
        else:
            self._fail(BusError(address.unreachable(_root_cause(error))))
        self._closed.set()

    def _on_closed(self, _: Any, error: BaseException) -> None:
        self._fail(BusError(f"lost the connection to the broker at {self._address}: {error}"))
        self._closed.set()

    def _on_channel_closed(self, _: Any, error: BaseException) -> None:
        if not isinstance(error, exceptions.ChannelClosedByBroker):
            return
        if error.reply_code == pika.spec.NOT_FOUND and any(text in error.reply_text for text in _UNDECLARED):
            self._fail(NotDeclared("no manager has run on this broker yet; start one with `cplane serve`"))
        else:
            kinds = {pika.spec.ACCESS_REFUSED: AccessRefused, pika.spec.RESOURCE_LOCKED: QueueTaken}
            self._fail(kinds.get(error.reply_code, BusError)(f"the broker refused: {error.reply_text}"))

    def _on_alarm(self, _: Any, frame: Any) -> None:
        self.blocked = getattr(frame.method, "reason", None)

    async def declare(self) -> None:
        channel = self._channel
        for exchange in routes.EXCHANGES:
            await self._ask(channel.exchange_declare, exchange, "topic", durable=True)
        for name, arguments in ((routes.JOURNAL, _JOURNAL_ARGUMENTS), (routes.DEAD, _DEAD_ARGUMENTS)):
            await self._ask(channel.queue_declare, name, durable=True, arguments=arguments)
            await self._ask(channel.queue_bind, name, name, "#")

    async def claim(self, queue: str) -> bool:
        channel = await self._call(lambda done: self._connection.channel(on_open_callback=done))

        def declare(done: Callable[[Any], None]) -> None:
            def closed(_: Any, error: BaseException) -> None:
                if getattr(error, "reply_code", None) == pika.spec.RESOURCE_LOCKED:
                    done(False)
                else:
                    self._on_channel_closed(channel, error)

            channel.add_on_close_callback(closed)
            channel.queue_declare(queue, exclusive=True, callback=lambda _: (done(True), channel.close()))

        return bool(await self._call(declare))

    async def consume(
        self, queue: str, bindings: Sequence[tuple[str, str]], deliver: Callable[[Message], None]
    ) -> None:
        channel = self._channel
        await self._ask(channel.queue_declare, queue, exclusive=True)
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
        if self._journal_channel is None:
            self._journal_channel = await self._open_channel()
            self._journal_channel.add_on_return_callback(lambda *_: self._fail(BusError("the journal is missing")))
            await self._ask(self._journal_channel.confirm_delivery, lambda frame: self._on_confirm(frame))

        def start(done: Callable[[Any], None]) -> None:
            self._on_confirm = done
            self._journal_channel.basic_publish(routes.JOURNAL, routes.MANAGER_KEY, body, self._plain, mandatory=True)

        frame = await self._call(start)
        if not isinstance(frame.method, pika.spec.Basic.Ack):
            self._fail(BusError("the broker refused a journal entry"))
            raise await self.wait_closed()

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
            await self._call(wait)

    async def wait_closed(self) -> BusError:
        try:
            await self._call(lambda _: None)
        except BusError as failure:
            return failure
        raise AssertionError("only a failure ends this wait")

    async def close(self) -> None:
        self._fail(BusError("the connection was closed"))
        # A blocked or frozen broker never answers; pika's heartbeat check will drop the socket.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), _CLOSE_SECONDS)


def _message(method: Any, properties: Any, body: bytes) -> Message:
    account = properties.user_id
    return Message(
        method.exchange, method.routing_key, account if isinstance(account, str) else None, properties.reply_to, body
    )


def _root_cause(error: BaseException) -> str:
    """pika wraps the socket's error in several layers."""
    inner = getattr(error, "exception", None) or next(iter(getattr(error, "exceptions", error.args)), None)
    if isinstance(inner, BaseException):
        return _root_cause(inner)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
