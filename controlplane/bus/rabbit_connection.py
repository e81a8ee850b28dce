"""One pika connection to one node of RabbitMQ: its calls, their deadlines, and its end."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Any

import pika
from pika import exceptions
from pika.adapters.asyncio_connection import AsyncioConnection

from controlplane.bus.address import BrokerAddress
from controlplane_schemas import routes
from controlplane_schemas.bus import AccessRefused, BusError, NotDeclared, QueueTaken

ANSWER_SECONDS = 10.0
"""A node that waits for a lost peer still sends heartbeats, so only a deadline shows that it is stuck."""
_TICK_SECONDS = 0.5
_CLOSE_SECONDS = 2
_UNDECLARED = ("no exchange", f"no queue '{routes.JOURNAL}'")

Start = Callable[[Callable[[Any], None]], object]
"""Begins something in pika, and is given the callback for its result."""


class RabbitConnection:
    """Any channel's failure ends the whole connection, and with it every queue and lock that it held."""

    def __init__(self, address: BrokerAddress) -> None:
        self.blocked: str | None = None
        self.on_fault: Callable[[], None] = lambda: None
        """Called if it ends in a way that another node might not have."""
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._failure: BusError | None = None
        self._closed = asyncio.Event()
        self._pending: dict[asyncio.Future[Any], float] = {}
        """The seconds that each call has left."""
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._connection: Any = None
        self._channel: Any = None

    async def _open(self, heartbeat: int, timeout: float) -> None:
        address = self._address
        parameters = pika.ConnectionParameters(
            host=address.host,
            port=address.port,
            virtual_host=address.vhost,
            credentials=pika.PlainCredentials(address.account, address.password),
            ssl_options=pika.SSLOptions(address.tls_context(), address.host) if address.tls else None,
            heartbeat=heartbeat,
            stack_timeout=timeout,
        )

        def start(done: Callable[[Any], None]) -> None:
            def opened(connection: Any) -> None:
                done(connection)
                self._close_if_failed()

            self._connection = AsyncioConnection(parameters, opened, self._on_open_error, self._on_closed, self._loop)

        self._timers["tick"] = self._loop.call_later(_TICK_SECONDS, self._tick)
        await self._call(start, timeout + _TICK_SECONDS)  # pika's own timeout leaves out the name's look-up.
        self._connection.add_on_connection_blocked_callback(self._on_alarm)
        self._connection.add_on_connection_unblocked_callback(self._on_alarm)
        self._channel = await self._open_channel()

    def _tick(self) -> None:
        """Ticks are counted, not the clock read: neither an alarm nor a stall of this process is the node's fault."""
        self._timers["tick"] = self._loop.call_later(_TICK_SECONDS, self._tick)
        if not self.blocked:
            self._pending = {future: left - _TICK_SECONDS for future, left in self._pending.items()}
            if any(left < 0 and not future.done() for future, left in self._pending.items()):
                self._fail(BusError(self._address.unreachable("timed out")))
                self._abort()

    async def _call(self, start: Start, seconds: float | None = None) -> Any:
        """Turn a pika callback into a result, or into the connection's failure."""
        if self._failure:
            raise self._failure
        future = self._loop.create_future()
        self._pending[future] = seconds or ANSWER_SECONDS
        try:
            start(lambda result: None if future.done() else future.set_result(result))
            return await future
        except exceptions.AMQPError as error:
            raise BusError(f"the connection to the broker at {self._address} is closing: {error!r}") from None
        finally:
            del self._pending[future]

    async def _ask(self, method: Callable[..., object], *arguments: Any, **options: Any) -> None:
        await self._call(lambda done: method(*arguments, **options, callback=done))

    async def _open_channel(self) -> Any:
        channel = await self._call(lambda done: self._connection.channel(on_open_callback=done))
        channel.add_on_close_callback(self._on_channel_closed)
        channel.add_on_cancel_callback(lambda _: self._fail(BusError("the broker removed a queue that was in use")))
        return channel

    async def _try_declare(self, queue: str, harmless: tuple[int, ...], **options: Any) -> int | None:
        """The code of a `harmless` refusal, if there is one. It has a channel of its own, which that closes."""
        channel = await self._call(lambda done: self._connection.channel(on_open_callback=done))

        def declare(done: Callable[[Any], None]) -> None:
            def closed(_: Any, error: BaseException) -> None:
                if (code := getattr(error, "reply_code", None)) in harmless:
                    done(code)
                else:
                    self._on_channel_closed(channel, error)

            def declared(_: Any) -> None:
                done(None)
                if channel.is_open:
                    channel.close()

            channel.add_on_close_callback(closed)
            channel.queue_declare(queue, **options, callback=declared)

        refusal: int | None = await self._call(declare)
        return refusal

    def _fail(self, failure: BusError, chosen: bool = False) -> None:
        if self._failure:
            return
        self._failure = failure
        for timer in self._timers.values():
            timer.cancel()
        if not (chosen or isinstance(failure, QueueTaken | NotDeclared)):
            self.on_fault()
        for future in self._pending:
            if not future.done():
                future.set_exception(failure)
        self._close_if_failed()

    def _close_if_failed(self) -> None:
        # Closing a connection that is still opening can trip pika's own assertions, so that one is left to finish.
        if self._failure and self._connection and self._connection.is_open:
            self._connection.close()

    def _abort(self) -> None:
        """A blocked or stuck node never answers a close, yet its heartbeats would keep the socket and its locks."""
        if self._connection and self._connection.is_closing:
            self._connection._terminate_stream(None)  # pika has no public way to drop a connection.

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

    async def wait_closed(self) -> BusError:
        try:
            await self._call(lambda _: None, math.inf)
        except BusError as failure:
            return failure
        raise AssertionError("only a failure ends this wait")

    async def close(self, at_once: bool = False) -> None:
        self._fail(BusError("the connection was closed"), chosen=True)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), 0 if at_once or self.blocked else _CLOSE_SECONDS)
        finally:
            self._abort()


def _root_cause(error: BaseException) -> str:
    """pika wraps the socket's error in several layers."""
    if "Timeout" in type(error).__name__:
        return "timed out"
    inner = getattr(error, "exception", None) or next(iter(getattr(error, "exceptions", error.args)), None)
    if isinstance(inner, BaseException):
        return _root_cause(inner)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
