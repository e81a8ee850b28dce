"""One term of office. Each turn feeds the core all that has arrived, records the result, and only then sends."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import structlog

from controlplane.journal.copies import Copies
from controlplane.journal.election import Election, Term
from controlplane.journal.replay import last_entry
from controlplane.journal.seat import Seat
from controlplane.journal.writer import Journal
from controlplane.manager import relay
from controlplane.manager.core import COMMANDS, PASSING, ManagerCore
from controlplane.manager.ledger import Send
from controlplane.manager.policy import Policy
from controlplane.manager.queries import Queries, Question
from controlplane.manager.state import State
from controlplane_agents.runtime import log
from controlplane_agents.runtime.concurrency import in_thread
from controlplane_agents.runtime.files import disk_trouble
from controlplane_agents.runtime.heap import collector_paused, promote_survivors
from controlplane_agents.runtime.port import Delivery, Port
from controlplane_agents.runtime.presence import Presence
from controlplane_schemas import routes
from controlplane_schemas.bus import Bus
from controlplane_schemas.trust import Forbidden, caller, is_admin, speaks_for_node
from controlplane_schemas.wire import PROBE, error_reply

TICK_SECONDS = 0.25
_TICKS_A_CHECK = 4
_EVENTS_A_TURN = 250
_SLOW_SECONDS = 1.0
_BINDINGS = [(routes.COMMANDS, routes.MANAGER_KEY), (routes.REPORTS, "node.*")]
_NEWS = ("reports", "leaving", "closing", "log_level")
_QUIET_NOTICES = ("job.", "step.")


class Leader:
    def __init__(self, bus: Bus, seat: Seat, policy: Policy, presence: Presence, clock: Callable[[], float]) -> None:
        self.state: State | None = None
        self._port = Port(bus, "manager", self._count_invalid)
        self._seat = seat
        self._policy = policy
        self._presence = presence
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._log = structlog.get_logger(component="manager")
        self._election = Election(self._port, seat)
        self._journal: Journal | None = None
        self._copies = Copies(seat)
        self._readers: set[asyncio.Task[None]] = set()
        self._inbox: deque[Delivery] = deque()
        self._interventions: list[Callable[[State], None]] = []
        self._wake = asyncio.Event()
        self._retiring = False
        self.invalid_events = 0

    def retire(self) -> None:
        self._retiring = True
        self._wake.set()

    def intervene(self, change: Callable[[State], None]) -> None:
        self._interventions.append(change)
        self._wake.set()

    def close(self) -> None:
        for task in self._readers:
            task.cancel()
        self._copies.close()

    def _count_invalid(self) -> None:
        self.invalid_events += 1

    def _receive(self, delivery: Delivery) -> None:
        event, account, trust = delivery.event, delivery.account, self._policy.trust
        if event["type"] == "journal.progress":  # A turn may be waiting for it.
            self._hear_standby(delivery)
            return
        if self._journal is None and event["type"] == "node.hello" and speaks_for_node(trust, account, event["node"]):
            self._election.hear(event)
        self._inbox.append(delivery)
        if not (event["type"] == "node.report" and event.keys().isdisjoint(_NEWS)):  # A heartbeat can wait for a tick.
            self._wake.set()

    def _hear_standby(self, delivery: Delivery) -> None:
        event = delivery.event
        if delivery.account != self._policy.trust["manager"] or delivery.acting_for:
            self._port.reply(delivery, error_reply(event["id"], "forbidden", "a standby needs the leader's account"))
        elif self._journal is None:
            self._election.hear(event)
        else:
            self._journal.hear(event)
            if self.state:
                last = last_entry(self._journal.position)
                self._port.reply(delivery, {"type": "reply.progress", "to": event["id"], "last": last})

    def _turn_away(self, why: str) -> None:
        while self._inbox:
            delivery = self._inbox.popleft()
            if "id" in delivery.event:
                self._port.reply(delivery, error_reply(delivery.event["id"], "unavailable", why))

    async def run(self, leading: asyncio.Event) -> None:
        await self._port.listen(routes.MANAGER_QUEUE, _BINDINGS, self._receive)
        term = await self._election.run(self._clock(), self._turn_away)
        journal = self._journal = term.journal
        # In a thread, or a long queue would keep the connection's heartbeats from going out.
        core = await in_thread(self._recover, term)
        changes, sends = core.settle()
        await journal.record(changes)
        self.state, self._seat.take_over, self._presence.has_led = core.state, False, True
        queries = Queries(core.state, self._seat.store, self._seat.host, lambda: self.invalid_events)
        self._send(sends)
        leading.set()
        next_tick, ticks, taken = 0.0, 0, 0.0
        while True:
            self._wake.clear()
            retiring = self._retiring
            core.set_time(self._clock())
            if tick := self._loop.time() >= next_tick:
                next_tick, ticks = self._loop.time() + TICK_SECONDS, ticks + 1
                self._loop.call_at(next_tick + 0.001, self._wake.set)
                if ticks % _TICKS_A_CHECK == 1:
                    self._check_surroundings(core.state)
            replies, questions = self._feed(core)
            if tick:
                core.tick(0.0 if self._port.bus.blocked else TICK_SECONDS)
            if retiring:
                core.shut_down(self._seat.host)
            changes, sends = core.settle()
            began = self._loop.time()
            await journal.record(changes, retiring)
            if changes:
                taken = self._loop.time() - began
                core.state.meters.commit_times.observe(taken)
            slow = f"its last commit took {taken:.1f} s" if taken >= _SLOW_SECONDS else None
            queries.leader["health"] = core.state.disk_trouble or slow or "ok"
            log.set_level("manager", core.state.log_level)
            replies += queries.answer(questions, changes, self._loop.time(), tick)
            self._send([*sends, *(relay.wrap(core.state, reply) for reply in replies)])
            if retiring:
                return
            await (asyncio.sleep(0) if self._inbox else self._wake.wait())

    def _recover(self, term: Term) -> ManagerCore:
        position = term.journal.position
        with collector_paused():
            core = ManagerCore(self._seat.store, self._policy, position.cluster, position.epoch)
            core.set_time(self._clock())
            core.state.log_level = log.level_of("manager")
            job_floor = self._seat.skip_job_ids() if term.has_gap else None
            core.boot(self._seat.host, self._presence.process, term.predecessor, job_floor)
            promote_survivors()
        return core

    def _check_surroundings(self, state: State) -> None:
        state.disk_trouble = disk_trouble(self._seat.folder)
        # The broker tells of an alarm only those who publish, and the nodes' silence means nothing under one.
        self._port.bus.publish(routes.COMMANDS, [routes.MANAGER_KEY], PROBE)

    def _send(self, sends: list[Send]) -> None:
        for event, key in sends:
            self._port.send(event, *([key] if key else ()))
            if not key and not event["type"].startswith(_QUIET_NOTICES):
                self._log.info(event["type"], **{k: v for k, v in event.items() if k not in ("type", "time")})
        self._port.flush()

    def _feed(self, core: ManagerCore) -> tuple[list[Send], list[Question]]:
        replies: list[Send] = []
        questions: list[Question] = []

        def serve(user: str, event: Any, reply_key: str | None) -> None:
            if event["type"] in COMMANDS or event["type"] in PASSING:
                reply = core.command(user, event)
                replies.extend([Send(reply, reply_key)] if reply_key else ())
            elif reply_key:
                questions.append(Queries.question(user, event, reply_key, self._loop.time()))

        while self._interventions:
            self._interventions.pop(0)(core.state)
        room = _EVENTS_A_TURN
        while self._inbox and room > 0:
            event, account, acting_for, reply_key = delivery = self._inbox.popleft()
            room -= len(event["specs"]) if "specs" in event else 1
            if event["type"] == "node.request":
                if relayed := relay.unwrap(core.state, account, event):
                    replies += [Send(refusal, relayed.key) for refusal in relayed.refusals]
                    for request in relayed.requests:
                        serve(relayed.owner, request, relayed.key)
                continue
            if routes.ROUTES[event["type"]].exchange == routes.REPORTS:
                if not core.report(account, event):
                    self._count_invalid()
                    self._log.warning("an account spoke for a node that is not its own", sender=account)
                continue
            try:
                user = caller(self._policy.trust, account, acting_for)
                if routes.key_of(event) != routes.MANAGER_KEY:
                    raise Forbidden(f"{event['type']} is not for the manager")
                if event["type"] == "store.read":
                    self._read_store(user, delivery)
                else:
                    serve(user, event, reply_key)
            except Forbidden as error:
                if reply_key:
                    replies.append(Send(error_reply(event["id"], "forbidden", str(error)), reply_key))
        return replies, questions

    def _read_store(self, user: str, delivery: Delivery) -> None:
        async def answer() -> None:
            self._port.reply(delivery, await self._copies.read(delivery.event))

        if not is_admin(self._policy.trust, user):
            raise Forbidden(f"only an admin may copy the store, and {user} is not one")
        task = asyncio.create_task(answer())
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)
