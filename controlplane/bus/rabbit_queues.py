"""Exclusive queues that can be taken again when their holder was lost together with its node of the broker.

RabbitMQ 4.2 keeps such a queue locked until that node returns, and lets nobody delete it. So a queue has spare names.
"""

import asyncio
import enum

import pika

from controlplane.bus.address import BrokerAddress
from controlplane.bus.rabbit_connection import RabbitConnection
from controlplane.bus.rotation import CONNECT_SECONDS
from controlplane_schemas.bus import BusError
from controlplane_schemas.routes import with_spares

_STRANDED_SECONDS = 1.5
_ONLOOKER_HEARTBEAT_SECONDS = 5
_CHECK_SECONDS = 2.0


class _State(enum.Enum):
    FREE = enum.auto()
    HELD = enum.auto()
    STRANDED = enum.auto()


class _Onlooker(RabbitConnection):
    """A connection of its own, because a question about a stranded queue stalls its channel for a minute."""

    async def look(self, queues: list[str]) -> list[_State]:
        """A passive declare asks the queue's process before it minds the lock, so only a live queue is refused."""
        questions: list[asyncio.Task[_State]] = []
        try:
            await self._open(_ONLOOKER_HEARTBEAT_SECONDS, CONNECT_SECONDS)
            questions += (asyncio.create_task(self._state_of(queue)) for queue in queues)
            if (await asyncio.wait(questions, timeout=_STRANDED_SECONDS))[1]:
                await self._open_channel()  # The node itself answers, so the silence is the queue's.
            return [question.result() if question.done() else _State.STRANDED for question in questions]
        finally:
            is_stalled = not all(question.done() for question in questions)
            for question in questions:
                question.cancel()
            await asyncio.gather(*questions, return_exceptions=True)
            await self.close(at_once=is_stalled)

    async def _state_of(self, queue: str) -> _State:
        refusal = await self._try_declare(queue, (pika.spec.NOT_FOUND, pika.spec.RESOURCE_LOCKED), passive=True)
        return _State.FREE if refusal == pika.spec.NOT_FOUND else _State.HELD


class QueueHolder(RabbitConnection):
    def __init__(self, address: BrokerAddress) -> None:
        super().__init__(address)
        self._held: dict[str, str] = {}
        """The name that each queue has on the broker."""

    async def _hold(self, queue: str, is_lock: bool) -> bool:
        if self._failure:
            raise self._failure
        if queue in self._held:
            return True
        names = with_spares(queue)
        for name in names:
            if not await self._try_declare(name, (pika.spec.RESOURCE_LOCKED,), exclusive=True):
                break
            if await self._look([name]) != [_State.STRANDED]:
                return False
        else:
            return False
        # The lost node may be back. Each takes its own name before it looks at the others, so two never both go on.
        if (is_lock or name != queue) and _State.HELD in await self._look([each for each in names if each != name]):
            await self._ask(self._channel.queue_delete, name)
            return False
        self._held[queue] = name
        self._timers[name] = self._loop.call_later(_CHECK_SECONDS, self._check, name)
        return True

    def _check(self, name: str) -> None:
        """Clearing up after a lost node, RabbitMQ 3.10 may remove the successor of a queue, and tell nobody."""
        if self._channel.is_open:
            self._timers[name] = self._loop.call_later(_CHECK_SECONDS, self._check, name)
            if not self.blocked:
                self._channel.queue_declare(name, passive=True)  # With no callback, only a refusal is answered.

    async def _look(self, queues: list[str]) -> list[_State]:
        try:
            return await _Onlooker(self._address).look(queues)
        except BusError as error:
            self._fail(error)
            raise
