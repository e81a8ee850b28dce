"""The manager's shell. Each turn it feeds the core all that has arrived, records the result, and only then sends."""

import asyncio
import socket
import sqlite3
import time
from collections import deque
from collections.abc import Callable

import structlog

from controlplane.manager.core import COMMANDS, PASSING, ManagerCore
from controlplane.manager.journal import Journal
from controlplane.manager.ledger import Send
from controlplane.manager.policy import Policy
from controlplane.manager.queries import Queries, Question
from controlplane.manager.state import State
from controlplane.store.sqlite import Store
from controlplane_agents.runtime import log
from controlplane_agents.runtime.connection import Fatal, first_of, lead_or_stand_by, until_lost
from controlplane_agents.runtime.port import Delivery, Port
from controlplane_agents.runtime.presence import Presence
from controlplane_schemas import routes
from controlplane_schemas.bus import Bus, BusError, Connect
from controlplane_schemas.trust import Forbidden, caller
from controlplane_schemas.wire import error_reply

TICK_SECONDS = 0.25
_EVENTS_A_TURN = 1000
_SLOW_SECONDS = 1.0
_BINDINGS = [(routes.COMMANDS, routes.MANAGER_KEY), (routes.REPORTS, "node.*")]
_QUIET_NOTICES = ("job.", "step.")


class Manager:
    def __init__(self, connect: Connect, store: Store, policy: Policy) -> None:
        self.leading = asyncio.Event()
        self.state: State | None = None
        self._connect = connect
        self._store = store
        self._policy = policy
        self._host = socket.gethostname()
        self._log = structlog.get_logger(component="manager")
        self._inbox: deque[Delivery] = deque()
        self._interventions: list[Callable[[State], None]] = []
        self._wake = asyncio.Event()
        self._stopping = asyncio.Event()
        self._invalid_events = 0
        self._presence = Presence("manager")

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def intervene(self, change: Callable[[State], None]) -> None:
        """Have `change` applied in the next turn. The embedded cluster, which owns its manager, uses this."""
        self._interventions.append(change)
        self._wake.set()

    async def run(self) -> None:
        await lead_or_stand_by(self._presence, self._connect, self._serve, self._stopping)

    async def _serve(self, bus: Bus) -> None:
        port = Port(bus, "manager", self._count_invalid)
        await bus.declare()
        await port.listen(routes.MANAGER_QUEUE, _BINDINGS, self._receive)
        try:
            await first_of(self._lead(port), until_lost(bus), self._abandon_after_stop())
        except sqlite3.Error as error:
            raise Fatal(f"the store failed: {error}; free some disk space or restore it, and start again") from None
        finally:
            self.leading.clear()
            self._inbox.clear()

    async def _abandon_after_stop(self) -> None:
        await self._stopping.wait()
        await asyncio.sleep(5)
        raise BusError("the broker did not confirm the last journal entry")

    def _count_invalid(self) -> None:
        self._invalid_events += 1

    def _receive(self, delivery: Delivery) -> None:
        self._inbox.append(delivery)
        self._wake.set()

    async def _lead(self, port: Port) -> None:
        journal = await Journal.take_over(port.bus, self._store)
        core = ManagerCore(self._store, self._policy, journal.position.cluster, journal.position.epoch)
        core.set_time(time.time())
        core.boot(self._host, self._presence.process)
        core.state.log_level = log.level_of("manager")
        self.state = core.state
        queries = Queries(core.state, self._store, self._host, lambda: self._invalid_events)
        loop, next_tick = asyncio.get_running_loop(), 0.0
        while True:
            self._wake.clear()
            stopping = self._stopping.is_set()
            core.set_time(time.time())
            replies, questions = self._feed(core)
            if tick := loop.time() >= next_tick:
                next_tick = loop.time() + TICK_SECONDS
                loop.call_at(next_tick + 0.001, self._wake.set)
                core.tick(0.0 if port.bus.blocked else TICK_SECONDS)
            if stopping:
                core.shut_down(self._host)
            changes, sends = core.settle()
            if changes:
                began = loop.time()
                await journal.record(changes)
                taken = loop.time() - began
                queries.leader["health"] = "ok" if taken < _SLOW_SECONDS else f"its last commit took {taken:.1f} s"
            log.set_level("manager", core.state.log_level)
            for event, key in (*sends, *replies, *queries.answer(questions, changes, time.monotonic(), tick)):
                port.send(event, *([key] if key else ()))
                if not key and not event["type"].startswith(_QUIET_NOTICES):
                    self._log.info(event["type"], **{k: v for k, v in event.items() if k not in ("type", "time")})
            port.flush()
            self.leading.set()
            if stopping:
                return
            await (asyncio.sleep(0) if self._inbox else self._wake.wait())

    def _feed(self, core: ManagerCore) -> tuple[list[Send], list[Question]]:
        replies: list[Send] = []
        questions: list[Question] = []
        while self._interventions:
            self._interventions.pop(0)(core.state)
        for _ in range(min(len(self._inbox), _EVENTS_A_TURN)):
            event, account, acting_for, reply_key = self._inbox.popleft()
            route = routes.ROUTES[event["type"]]
            if route.exchange == routes.REPORTS:
                if not core.report(account, event):
                    self._count_invalid()
                    self._log.warning("an account spoke for a node that is not its own", sender=account)
                continue
            try:
                user = caller(self._policy.trust, account, acting_for)
                if routes.key_of(event) != routes.MANAGER_KEY:
                    raise Forbidden(f"{event['type']} is not for the manager")
                reply = core.command(user, event) if event["type"] in COMMANDS or event["type"] in PASSING else None
            except Forbidden as error:
                reply = error_reply(event["id"], "forbidden", str(error))
            if reply_key and reply:
                replies.append(Send(reply, reply_key))
            elif reply_key:
                questions.append(Queries.question(user, event, reply_key, time.monotonic()))
        return replies, questions
