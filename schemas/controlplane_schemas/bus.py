"""What a component needs of a broker. RabbitMQ and the in-process bus both provide it."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol


class Message(NamedTuple):
    exchange: str
    key: str
    """The first, if it was published under several."""
    account: str | None
    """The sender, as the broker validated it."""
    reply_to: str | None
    body: bytes


class BusError(Exception):
    """The connection failed or was lost. Another try may succeed."""


class AccessRefused(BusError):
    """The broker refused the account, or something that the account asked for."""


class QueueTaken(BusError):
    """Another connection holds this queue."""


class NotDeclared(BusError):
    """The exchanges do not exist yet, because no manager has run on this broker."""


class Bus(Protocol):
    """One connection. Messages between two live connections arrive once and in order; any other may be lost."""

    account: str
    blocked: str | None
    """The broker's alarm, while one stops publishers."""
    on_returned: Callable[[Message], None]
    """Gets each message with a `reply_to` that reached no queue."""

    async def declare(self) -> None:
        """Create the exchanges, the journal and the dead-letter queue."""

    async def claim(self, queue: str) -> bool:
        """Take `queue` if no other connection holds it. Unlike in `consume`, a failure leaves this one open."""

    async def consume(
        self, queue: str, bindings: Sequence[tuple[str, str]], deliver: Callable[[Message], None]
    ) -> None:
        """Hold `queue` alone until the connection ends, bound to each (exchange, topic pattern)."""

    def publish(self, exchange: str, keys: Sequence[str], body: bytes, reply_to: str | None = None) -> None:
        """Send one copy to each queue that any of `keys` matches."""

    async def append(self, body: bytes) -> None:
        """Add to the journal, and return once the broker has confirmed it."""

    async def read(self, offset: int) -> AsyncGenerator[tuple[int, bytes], None]:
        """Follow the journal from `offset`, or from the nearest offset that exists."""

    async def wait_closed(self) -> BusError:
        """Wait until the connection has ended, and say why it did."""

    async def close(self) -> None: ...


Connect = Callable[[], Awaitable[Bus]]
