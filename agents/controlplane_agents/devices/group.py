"""The devices that one topology has on this node. It answers the command set for them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from controlplane_agents.bootstrap.host import Later, Timer
from controlplane_agents.collective.gather import Gather
from controlplane_agents.devices.addresses import Addresses
from controlplane_agents.devices.properties import row_bytes, shown
from controlplane_agents.devices.proxy import Processes, Proxy
from controlplane_agents.devices.subscribers import Subscribers
from controlplane_schemas import limits
from controlplane_schemas.events.devices import UNIT_FAILED
from controlplane_schemas.events.members import RECEIVING, SENDING, Assignment, Placed
from controlplane_schemas.states import ERROR, ERROR_FOUND, FINAL, IDLE, RUNNING, TRANSITIONS, UNDEFINED
from controlplane_schemas.wire import Event, error_reply

_ANSWER_SECONDS = 1.0
Reply = Callable[[Event], None]


class _Held(NamedTuple):
    order: Any
    outcomes: dict[int, str]
    waiting: set[int]
    reply: Reply
    timer: Timer


def _definition(member: Placed) -> dict[str, Any]:
    return {**member, "peer_nodes": None}


class DeviceGroup:
    def __init__(self, processes: Processes, addresses: Addresses, later: Later) -> None:
        self.proxies: dict[int, Proxy] = {}
        self._processes = processes
        self._addresses = addresses
        self._later = later
        self._revision = 0
        self._epoch = 0
        self._subscribers = Subscribers(later)
        self._held: dict[str, _Held] = {}
        self._stirred: set[int] = set()

    def assign(self, assignment: Assignment, ports_failed: type[Exception]) -> None:
        """Start what is new, restart what has changed, end what has gone, and leave the rest alone."""
        if assignment["revision"] <= self._revision:
            return
        self._revision = assignment["revision"]
        members = {member["number"]: member for member in assignment["members"]}
        for number in self.proxies.keys() - members.keys():
            self._addresses.release(self.proxies[number].member, None)
            self._on_change(self.proxies[number], False)
            self.proxies.pop(number).remove()
        for number, member in members.items():
            proxy = self.proxies.get(number)
            if proxy and _definition(proxy.member) == _definition(member):
                if proxy.member != member and proxy.state not in (IDLE, UNDEFINED, *FINAL):
                    proxy.unwired.add("*")
                proxy.member = member
                continue
            if proxy:
                self._addresses.withdraw(proxy.member)
                self._addresses.release(proxy.member, member)
            else:
                proxy = Proxy(member, self._processes, self._addresses, self._later, self._on_change)
            self.proxies[number] = proxy
            try:
                self._addresses.publish(member, bound=False)
            except ports_failed as error:
                proxy.member = member
                proxy.fail(str(error))
            else:
                proxy.launch(member)

    def _on_change(self, proxy: Proxy, state_changed: bool) -> None:
        if state_changed:
            self._subscribers.note(proxy)
        if self._held:
            if not self._stirred:
                self._later(0, self._review)
            self._stirred.add(proxy.number)
        if state_changed and proxy.state == ERROR and proxy.reason != UNIT_FAILED:
            self._end_unit(proxy.member)

    def _end_unit(self, failed: Placed) -> None:
        """A unit is all on one node, so this needs no controller."""
        if failed["minimum"] is not None and not failed["expendable"] and failed["unit"] != failed["path"]:
            for proxy in self.proxies.values():
                if proxy.member["unit"] == failed["unit"]:
                    proxy.fail(UNIT_FAILED)

    def serve(self, request: Any, sender: str, reply: Reply) -> None:
        """`sender` is the request's reply key."""
        kind = request["type"].removeprefix("device.")
        if request.get("epoch", self._epoch) < self._epoch:
            reply(error_reply(request["id"], "deposed", "a newer device controller has taken over"))
        elif request.get("revision", 1) > self._revision:
            reply(error_reply(request["id"], "not_ready", "it has not been given its devices yet"))
        elif request.get("transition", ERROR_FOUND) not in (*TRANSITIONS, ERROR_FOUND):
            reply(error_reply(request["id"], "invalid", f"there is no transition {request['transition']!r}"))
        else:
            self._epoch = request.get("epoch", self._epoch)
            numbers = request.get("devices", self.proxies)
            proxies = [self.proxies[number] for number in numbers if number in self.proxies]
            getattr(self, f"_{kind}")(request, proxies, sender, lambda event: reply({**event, "to": request["id"]}))

    def _check_state(self, _: Any, proxies: list[Proxy], __: str, reply: Reply) -> None:
        reply(_status(proxies, []))

    def _change_state(self, order: Any, proxies: list[Proxy], sender: str, reply: Reply) -> None:
        for earlier in [key for key, held in self._held.items() if held.order["operation"] != order["operation"]]:
            self._answer(earlier)
        if order["id"] in self._held:
            self._held.pop(order["id"]).timer.cancel()
        outcomes = {}
        for proxy in proxies:
            outcome = outcomes[proxy.number] = proxy.request(order)
            proxy.driver = proxy.driver if outcome == "refused" else sender
        waiting = {number for number, outcome in outcomes.items() if outcome == "pending"}
        timer = self._later(order["hold"], partial(self._answer, order["id"]))
        self._held[order["id"]] = _Held(order, outcomes, waiting, reply, timer)
        if not waiting:
            self._answer(order["id"])

    _launch = _change_state

    def _review(self) -> None:
        stirred, self._stirred = self._stirred, set()
        for key, held in list(self._held.items()):
            for number in stirred & held.waiting:
                held.outcomes[number] = (
                    self.proxies[number].request(held.order) if number in self.proxies else "removed"
                )
                if held.outcomes[number] != "pending":
                    held.waiting.remove(number)
            if not held.waiting or any(held.outcomes.get(number) == "failed" for number in stirred):
                self._answer(key)

    def _answer(self, key: str) -> None:
        held = self._held.pop(key)
        held.timer.cancel()
        self._subscribers.flush()  # So that no controller hears of an outcome before its subscribers hear of the state.
        present = [number for number in held.outcomes if number in self.proxies]
        held.reply(_status([self.proxies[number] for number in present], [held.outcomes[number] for number in present]))

    def _exiting_received(self, _: Any, proxies: list[Proxy], sender: str, reply: Reply) -> None:
        for proxy in proxies:
            if proxy.driver == sender:
                proxy.release()
        reply({"type": "device.done"})

    def _subscribe(self, request: Any, proxies: list[Proxy], sender: str, reply: Reply) -> None:
        self._subscribers.add(sender, request["interval"], reply, proxies)

    def _unsubscribe(self, _: Any, __: list[Proxy], sender: str, reply: Reply) -> None:
        self._subscribers.remove(sender)
        reply({"type": "device.done"})

    def _ask_all(
        self,
        proxies: Iterable[Proxy],
        question: Callable[[Proxy], dict[str, Any]],
        then: Callable[[dict[int, Any]], None],
    ) -> None:
        """`then` gets the answers that came in time."""
        asked = {proxy.number: proxy for proxy in proxies}
        gather: Gather[int, dict[str, Any]] = Gather(asked)
        finished = False

        def finish() -> None:
            nonlocal finished
            if not finished:
                finished = True
                timer.cancel()
                then(dict(gather.answers))

        def take(number: int, answer: dict[str, Any]) -> None:
            if gather.add(number, answer) and gather.complete:
                finish()

        timer = self._later(_ANSWER_SECONDS if asked else 0, finish)
        for number, proxy in asked.items():
            proxy.ask(question(proxy), partial(take, number))

    def _get_properties(self, request: Any, proxies: list[Proxy], _: str, reply: Reply) -> None:
        wanted = request.get("key")

        def finish(answers: dict[int, Any]) -> None:
            rows, refusals = [], _refusals(proxies, answers)
            for proxy in proxies:
                proxy.properties.update(answers.get(proxy.number, {}).get("properties", {}))
                try:
                    rows += [(proxy.number, *pair) for pair in sorted(shown(proxy.properties, wanted).items())]
                except ValueError as error:
                    refusals[str(proxy.number)] = str(error)
            if sum(row_bytes(key, value) for _, key, value in rows) > limits.MAX_COMMAND_BYTES:
                reply(error_reply(None, "too_large", "there are too many properties; name a key, or fewer devices"))
            else:
                reply(_properties(rows, refusals))

        self._ask_all(proxies, lambda _: {"do": "get", "key": wanted}, finish)

    _dump_config = _get_properties

    def _set_properties(self, request: Any, proxies: list[Proxy], _: str, reply: Reply) -> None:
        def finish(answers: dict[int, Any]) -> None:
            refusals = _refusals(proxies, answers)
            refusals.update(
                (str(each.number), "a plain process has no properties") for each in proxies if each.is_passive
            )
            reply(_properties([], refusals))

        self._ask_all(proxies, lambda _: {"do": "set", "properties": request["properties"]}, finish)

    def _count(self, request: Any, proxies: list[Proxy], _: str, reply: Reply) -> None:
        links = set(request["links"])
        involved = [proxy for proxy in proxies if any(socket["link"] in links for socket in proxy.member["sockets"])]
        running = [proxy for proxy in involved if proxy.state == RUNNING]

        def ends(proxy: Proxy, types: tuple[str, ...]) -> list[int]:
            sockets = proxy.member["sockets"]
            return [at for at, socket in enumerate(sockets) if socket["link"] in links and socket["type"] in types]

        def question(proxy: Proxy) -> dict[str, Any]:
            pause = {"pause": request["pause"], "sockets": ends(proxy, SENDING)} if "pause" in request else {}
            return {"do": "count", **pause}

        def finish(answers: dict[int, Any]) -> None:
            sent, received, since = dict.fromkeys(links, 0), dict.fromkeys(links, 0), dict[str, str]()
            for proxy in involved:
                own = (
                    proxy.counted_since if proxy.counts and proxy.counted_since.startswith(f"{self._revision}/") else ""
                )
                for at, socket in enumerate(proxy.member["sockets"]):
                    if (link := socket["link"]) in links:
                        since[link] = own if since.get(link, own) == own else ""
                        if own and proxy.counts:
                            sent[link] += proxy.counts["sent"][at]
                            received[link] += proxy.counts["received"][at]
            idle = all(proxy.number in answers and (proxy.counts or {}).get("idle") for proxy in running)
            inputs = [(p.number, p.counts, at) for p in running if p.counts for at in ends(p, RECEIVING)]
            taken = sum(counts["received"][at] for _, counts, at in inputs)
            dry = all(number in answers and counts["dry"][at] for number, counts, at in inputs)
            totals = {"sent": sent, "received": received, "since": since}
            reply({"type": "device.counts", **totals, "idle": idle, "taken": taken, "dry": dry})

        self._ask_all(involved if "pause" in request else running, question, finish)

    def close(self) -> None:
        for key in list(self._held):
            self._answer(key)
        self._subscribers.close()


def _status(proxies: list[Proxy], outcomes: list[str]) -> Event:
    return {
        "type": "device.status",
        "devices": [proxy.number for proxy in proxies],
        "states": [proxy.state for proxy in proxies],
        "outcomes": outcomes,
        "reasons": {str(proxy.number): proxy.reason for proxy in proxies if proxy.reason},
        "failed_in": {str(proxy.number): proxy.failed_in for proxy in proxies if proxy.state == ERROR},
        "unwired": {str(proxy.number): " ".join(proxy.unwired) for proxy in proxies if proxy.unwired},
    }


def _refusals(proxies: list[Proxy], answers: dict[int, Any]) -> dict[str, str]:
    given = {proxy.number: answers.get(proxy.number, {"refusal": "it has not answered yet"}) for proxy in proxies}
    return {str(number): str(answer["refusal"]) for number, answer in given.items() if "refusal" in answer}


def _properties(rows: list[tuple[int, str, str]], refusals: dict[str, str]) -> Event:
    columns = {name: [row[at] for row in rows] for at, name in enumerate(("devices", "keys", "values"))}
    return {"type": "device.properties", **columns, "refusals": refusals}
