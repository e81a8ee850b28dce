"""The synchronous client's own connection to RabbitMQ, through kombu."""

import contextlib
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import amqp
import kombu
from kombu.transport import pyamqp

from controlplane.bus.address import BrokerAddress
from controlplane.bus.bounce import bounces, by_key
from controlplane.bus.line import ALARM, LineDown, readable
from controlplane.bus.rotation import CONNECT_SECONDS, Rotation
from controlplane.errors import Refused
from controlplane_schemas import routes, wire
from controlplane_schemas.wire import Event

_SEND_SECONDS = 10
_ANSWER_SECONDS = 5
_PROBE_KEY = "probe"  # No queue is bound to it.
_PROBE_LASTS_SECONDS = 0.1
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 2}  # Nothing else tests a line that is blocked.
_REST_OF_MESSAGE_SECONDS = 0.05
_NOT_ALLOWED = 530


class _Blocked(Exception):
    """Ends the wait for an answer that an alarm holds back."""


class _Connection(pyamqp.Connection):  # type: ignore[misc]
    """py-amqp's own callback leaves out which alarm it is."""

    alarm: str | None = None
    is_probing = False

    def on_inbound_method(self, channel: int, method: tuple[int, int], payload: bytes, content: Any) -> Any:
        if method == amqp.spec.Connection.Unblocked:
            self.alarm = None
        elif method == amqp.spec.Connection.Blocked:
            (self.alarm,), _ = amqp.serialization.loads("s", payload, 4)
            if self.is_probing:
                raise _Blocked
        return super().on_inbound_method(channel, method, payload, content)


class KombuLine:
    """It has no heartbeat, so that an idle Client keeps its connection. Silence is noticed by the session instead."""

    def __init__(self, address: BrokerAddress, timeout: float = CONNECT_SECONDS) -> None:
        self.on_fault: Callable[[], None] = lambda: None
        self._address = address
        self._probe_due = 0.0
        self._failed = False
        self._token = os.urandom(8).hex()
        self._replies: list[dict[str, Any]] = []
        self._producer: Any = None
        tls: dict[str, Any] | bool = False
        if address.tls:
            address.tls_context()
            # Without server_hostname, kombu accepts a trusted certificate for any host.
            tls = {"server_hostname": address.host, "cert_reqs": ssl.CERT_REQUIRED, "ca_certs": address.ca_file}
        self._connection = kombu.Connection(
            hostname=f"[{address.host}]" if ":" in address.host else address.host,
            port=address.port,
            userid=address.account,
            password=address.password,
            virtual_host=address.vhost,
            transport="pyamqp",
            ssl=tls,
            connect_timeout=timeout,
            transport_options={"socket_settings": _KEEPALIVE},
        )
        self._connection.transport.Connection = _Connection
        with self._translated():
            self._amqp = self._connection.transport.establish_connection()
        # Kept, because asking a dead py-amqp connection for its socket makes it connect again.
        self._socket = self._amqp.sock
        self._socket.settimeout(_ANSWER_SECONDS)  # py-amqp's calls have no deadline of their own.
        self._descriptor: int = self._socket.fileno()

    @classmethod
    def open_any(cls, rotation: Rotation) -> "KombuLine":
        failures: dict[BrokerAddress, Exception] = {}
        for address, timeout in rotation.attempts():
            try:
                line = cls(address, timeout)
            except (LineDown, Refused) as error:
                failures[address] = error
            else:
                rotation.stay_with(address)
                line.on_fault = partial(rotation.move_past, address)
                return line
        if any(isinstance(error, Refused) for error in failures.values()):
            raise Refused("access_refused", rotation.explain(failures, refused=True))
        raise LineDown(rotation.explain(failures, refused=False))

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        address = self._address
        try:
            yield
        except amqp.AccessRefused as error:
            login = "Login was refused" in str(error)
            raise Refused(
                "access_refused", address.refused_login() if login else f"the broker refused: {error}"
            ) from None
        except (OSError, amqp.AMQPError) as error:
            if getattr(error, "reply_code", None) == _NOT_ALLOWED:
                raise Refused("access_refused", address.refused_vhost()) from None
            raise self._down(getattr(error, "strerror", None) or error) from None

    def _down(self, cause: object) -> LineDown:
        self.abandon()
        return LineDown(self._address.unreachable(cause))

    def abandon(self) -> None:
        self._failed = True
        self.on_fault()

    def _subscribe(self) -> bool:
        account = self._address.account
        channel = self._amqp.channel()
        queue = kombu.Queue(routes.reply_queue(account, self._token), exclusive=True, durable=False, channel=channel)
        try:
            queue.queue_declare()
            queue.bind_to(routes.REPLIES, routes.reply_key(account, self._token))
        except amqp.NotFound:
            channel.close()
            return False  # No manager has declared the exchanges yet.
        channel.basic_consume(queue.name, no_ack=True, callback=self._on_message)
        self._producer = kombu.Producer(channel, auto_declare=False, on_return=self._on_return)
        return True

    def _on_message(self, message: Any) -> None:
        from controlplane.bus.replies import valid_replies  # The cluster works on the request while this loads.

        body = bytes(message.body or b"")  # py-amqp gives an empty body as a str.
        self._replies += valid_replies(message.properties.get("user_id"), body)

    def _on_return(self, error: Exception, exchange: str, key: str, message: Any) -> None:
        self._replies += bounces(wire.decode(bytes(message.body))["events"])

    def fileno(self) -> int:
        return self._descriptor

    def _check_open(self) -> None:
        if not self._amqp.connected or self._socket.fileno() < 0:
            raise self._down("the connection was closed")

    def send(self, requests: Sequence[Event]) -> None:
        """Publishing also reads, so call `receive` before waiting on `fileno`."""
        self._check_open()
        with self._translated():
            if self._producer is None and not self._subscribe():
                self._replies += bounces(list(requests))
                return
            if not self._amqp.alarm and time.monotonic() >= self._probe_due:
                self._probe()
            if alarm := self._amqp.alarm:
                why = f"{ALARM} ({alarm})"
                self._replies += (dict(wire.error_reply(each["id"], "unavailable", why)) for each in requests)
                return
            for key, group in by_key(list(requests)).items():
                for body in wire.encode(group):
                    self._publish(key, body, mandatory=True, reply_to=self._token)

    def _probe(self) -> None:
        """Only a publisher is told of an alarm, and a request would by then be in the broker's socket, past recall."""
        self._amqp.is_probing = True
        try:
            with contextlib.suppress(_Blocked):
                self._publish(_PROBE_KEY, wire.PROBE)
                self._producer.channel.basic_qos(0, 0, False)  # It changes nothing, but has an answer.
                self._probe_due = time.monotonic() + _PROBE_LASTS_SECONDS
        finally:
            self._amqp.is_probing = False

    def _publish(self, key: str, body: bytes, **options: Any) -> None:
        self._producer.publish(
            body,
            exchange=routes.COMMANDS,
            routing_key=key,
            delivery_mode="transient",
            content_type="application/octet-stream",
            user_id=self._address.account,
            timeout=_SEND_SECONDS,
            **options,
        )

    def _has_input(self) -> bool:
        sock = self._socket
        return (isinstance(sock, ssl.SSLSocket) and sock.pending() > 0) or bool(readable([sock.fileno()], 0))

    def receive(self) -> list[dict[str, Any]]:
        self._check_open()
        with self._translated(), contextlib.suppress(TimeoutError):
            # With a zero timeout, py-amqp would spin on a frame that is only partly there.
            while self._has_input():
                self._amqp.drain_events(timeout=_REST_OF_MESSAGE_SECONDS)
        replies, self._replies = self._replies, []
        return replies

    def close(self) -> None:
        with contextlib.suppress(OSError, amqp.AMQPError, LineDown):
            self._check_open()
            if not (self._failed or self._amqp.alarm):
                self._socket.settimeout(1)
                self._amqp.close()
        self._amqp.collect()
