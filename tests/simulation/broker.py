"""A broker that loses, repeats and delays messages, loses its stream's tail, and can give one lock out twice."""

import asyncio
import contextvars
from collections import deque
from functools import partial

from controlplane.bus.memory import topic_matches
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import BusError, Message, QueueTaken

NOTICED_AFTER = 6.0


class FaultyBroker:
    def __init__(self, world):
        self.world, self.context = world, contextvars.Context()
        self.is_up, self.mishap_rate = True, 0.0
        self.buses, self.holders, self.bindings, self.readers = [], {}, [], []
        self.stream, self.first_offset, self._synced = [], 0, None
        self.delayed, self._routes = [], {}

    async def connect(self, process, account):
        await asyncio.sleep(0.002)
        if not (self.is_up and process.alive) or process.machine.is_cut_off:
            raise BusError("cannot reach the broker")
        bus = FaultyBus(self, process, account)
        self.buses.append(bus)
        process.buses.append(bus)
        return bus

    def release(self, bus):
        if bus in self.buses:
            self.buses.remove(bus)
            self.holders = {queue: holder for queue, holder in self.holders.items() if holder is not bus}
            self.bindings = [binding for binding in self.bindings if binding[0] is not bus]
            self.readers = [reader for reader in self.readers if reader[0] is not bus]
            self._routes.clear()

    def drop(self, bus):
        bus.down(bus.fail, BusError("lost the connection"), despite_cut=True)
        self.release(bus)

    def bind(self, bus, queue, bindings, deliver):
        if self.holders.setdefault(queue, bus) is bus:
            self.bindings += [(bus, deliver, exchange, pattern.split(".")) for exchange, pattern in bindings]
            self._routes.clear()
        return self.holders[queue] is bus

    def route(self, sender, message):
        address = (message.exchange, message.key)
        if address not in self._routes:
            words = message.key.split(".")
            bound = (each for each in self.bindings if each[2] == message.exchange and topic_matches(each[3], words))
            self._routes[address] = [each[:2] for each in bound]
        found = self._routes[address]
        for bus, deliver in found:
            bus.down(deliver, message)
        if message.reply_to and not found:
            sender.down(lambda: sender.on_returned(message))

    def append(self, body):
        self.stream.append(body)
        for bus, deliver in self.readers:
            bus.down(deliver, (self.first_offset + len(self.stream) - 1, body))

    def subscribe(self, reader, offset):
        self.readers.append(reader)
        for at in range(max(0, offset - self.first_offset), len(self.stream)):
            reader[0].down(reader[1], (self.first_offset + at, self.stream[at]))

    def go_down(self):
        self.is_up = False
        while self.delayed:
            self.delayed.pop().cancel()
        for bus in list(self.buses):
            self.drop(bus)

    def lose_tail(self, most):
        """It stops at a change of the roster: losing that is outside the promises."""
        for _ in range(most):
            if self.stream and b'["roster"]' not in self.stream[-1] and self.stream[-1] is not self._synced:
                self.stream.pop()

    def expire(self, count):
        """Retention goes by size, so it never takes the newest messages, or the last entry that is not void."""
        valid, term = [(0, 0)], None
        for at, body in enumerate(self.stream):
            (event,) = wire.decode(body)["events"]
            if event["type"] == "journal.marker":
                term = event["term"]
            elif term in (None, event["term"]):
                valid.append((event["epoch"], at))
        _, newest = max(valid)
        count = max(0, min(count, newest, len(self.stream) - 4))
        if count:  # What it keeps is far more than a crash can lose.
            self._synced = self.stream[newest]
        self.first_offset += count
        del self.stream[:count]

    def split_lock(self):
        """As between the halves of a partitioned broker: the holder is not told, and still gets its messages."""
        if holder := self.holders.pop(routes.MANAGER_QUEUE, None):
            for bus in self.buses:
                if bus is not holder:
                    bus.down(
                        lambda bus=bus: bus.on_returned(Message(routes.COMMANDS, "", "", "", b'{"v":1,"events":[]}'))
                    )


class FaultyBus:
    def __init__(self, broker, process, account):
        self.account, self.blocked, self.on_returned = account, None, lambda _: None
        self.process, self.is_cut = process, False
        self._broker, self._loop, self._rng = broker, broker.world.loop, broker.world.rng
        self._last_up = self._last_down = 0.0
        self._failure, self._pending = None, []

    def _up(self, action, *arguments):
        if not self.is_cut:
            self._last_up = max(self._last_up, self._loop.now + self._rng.random() * 0.004)
            self._loop.call_at(self._last_up, self._at_broker, action, arguments, context=self._broker.context)

    def _at_broker(self, action, arguments):
        if self in self._broker.buses:
            action(*arguments)

    def down(self, action, *arguments, despite_cut=False):
        if despite_cut or not self.is_cut:
            self._last_down = max(self._last_down, self._loop.now + self._rng.random() * 0.004)
            self._loop.call_at(self._last_down, self._at_client, action, arguments, context=self.process.context)

    def _at_client(self, action, arguments):
        if not self._failure:
            action(*arguments)

    def cut(self):
        self.is_cut = True
        self._loop.call_later(NOTICED_AFTER, self._broker.drop, self, context=self._broker.context)

    def hang_up(self):
        self._up(self._broker.release, self)
        self.fail(BusError("the connection was closed"))

    def fail(self, failure):
        self._failure = self._failure or failure
        for future in self._pending:
            if not future.done():
                future.set_exception(self._failure)

    async def _wait(self, start):
        if self._failure:
            raise self._failure
        future = self._loop.create_future()
        self._pending.append(future)
        try:
            start(lambda result=None: future.done() or future.set_result(result))
            return await future
        finally:
            self._pending.remove(future)

    async def _ask(self, action, *arguments):
        self.process.may_act()
        return await self._wait(lambda done: self._up(lambda: self.down(done, action(*arguments))))

    async def declare(self):
        await self._ask(lambda: None)

    async def claim(self, queue):
        return await self._ask(self._broker.bind, self, queue, [], None)

    async def consume(self, queue, bindings, deliver):
        if not await self._ask(self._broker.bind, self, queue, bindings, deliver):
            self.hang_up()
            raise QueueTaken(queue)

    def publish(self, exchange, keys, body, reply_to=None):
        if not self.process.may_act() or self._failure or self.is_cut:
            return
        broker = self._broker
        (key,) = keys
        broker.world.promises.on_publish(self.process, exchange, body)
        send = partial(broker.route, self, Message(exchange, key, self.account, reply_to, body))
        mishap = self._rng.random() < broker.mishap_rate and self._rng.choice(["lose", "repeat", "delay"])
        if mishap in (False, "repeat"):
            self._up(send)
        if mishap in ("repeat", "delay"):
            delay = self._rng.choice([0.01, 0.5, 8]) * self._rng.random()
            broker.delayed.append(self._loop.call_later(delay, send, context=broker.context))

    async def append(self, body):
        await self._ask(self._broker.append, body)

    async def read(self, offset):
        arrived, waiting = deque(), []

        def deliver(message):
            arrived.append(message)
            while waiting:
                waiting.pop()()

        async def follow():
            try:
                while True:
                    if not arrived:
                        await self._wait(waiting.append)
                    yield arrived.popleft()
            finally:
                self._broker.readers = [each for each in self._broker.readers if each[1] is not deliver]

        await self._ask(self._broker.subscribe, (self, deliver), offset)
        return follow()

    async def wait_closed(self):
        try:
            await self._wait(lambda _: None)
        except BusError as failure:
            return failure

    async def close(self):
        if not self._failure:
            self.hang_up()
