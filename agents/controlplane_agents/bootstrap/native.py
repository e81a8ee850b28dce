"""The keeper's side of `controlplane.bootstrap()`: numbered requests, each answered when it can be."""

import base64
from collections.abc import Callable
from typing import Any

from controlplane_agents.bootstrap.host import RankError, Timer
from controlplane_agents.bootstrap.mail import Address, Item, Reader
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.bootstrap.stepmap import map_name, user_name
from controlplane_schemas import limits

PROTOCOL = "python"
_WATCH_AFTER_SECONDS = 0.1
Reply = Callable[..., None]


def _checked(request: dict[str, Any], name: str, kind: Any, highest: float) -> Any:
    """What goes into an event must be valid: the agent would drop it, and it would be repeated for ever."""
    value = request[name]
    size = len(value) if isinstance(value, str | bytes) else value
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 <= size <= highest:
        raise ValueError(f"the {name} is not valid, or past the limit of {highest:,}")
    return value


def _key(request: dict[str, Any]) -> str:
    return str(_checked(request, "key", str, limits.MAX_KEY_LENGTH))


def _value(request: dict[str, Any]) -> bytes:
    return bytes(_checked({"value": request["data"]}, "value", bytes, limits.MAX_LETTER_BYTES + 1))


def _number(request: dict[str, Any], name: str) -> int:
    return int(_checked(request, name, int, limits.MAX_INTEGER))


class NativeSession:
    """One connection. A rank may have several, at once or in turn, so nothing that is the rank's is kept here."""

    def __init__(self, bootstrap: Bootstrap, rank: int, send: Callable[[dict[str, Any]], None]) -> None:
        self._bootstrap = bootstrap
        self._hub = bootstrap.hub
        self._layout = bootstrap.layout
        self._rank = rank
        self._address = (bootstrap.layout.step, rank)
        self._send = send
        self._is_helper = False
        self._receives: dict[int, tuple[Reader, list[Timer]]] = {}
        """Those that wait, by request."""

    def take(self, request: dict[str, Any]) -> None:
        def reply(outcome: str = "ok", data: bytes = b"", **fields: Any) -> None:
            self._send({"id": request.get("id"), "outcome": outcome, "data": data, **fields})

        try:
            getattr(self, f"_on_{request['op']}")(request, reply)
        except ValueError as error:
            reply("invalid", message=str(error))
        except (AttributeError, KeyError, TypeError):
            self._bootstrap.reject(self._rank, RankError("sent a malformed bootstrap request"))
        except RankError as error:
            self._bootstrap.reject(self._rank, error)

    def close(self) -> None:
        for number in list(self._receives):
            self._end_receive(number)

    def _on_init(self, request: dict[str, Any], reply: Reply) -> None:
        origin = self._layout.origin
        self._is_helper = bool(request.get("helper"))
        if not self._is_helper:
            self._bootstrap.initialize(self._rank, PROTOCOL)
        reply(job=self._layout.job, map=self._bootstrap.map, parent=origin and [origin["step"], origin["rank"]])

    def _on_finalize(self, _: dict[str, Any], reply: Reply) -> None:
        self.close()
        if not self._is_helper:
            self._bootstrap.finalize(self._rank, PROTOCOL)
        reply()

    def _on_abort(self, request: dict[str, Any], reply: Reply) -> None:
        self._bootstrap.abort(self._rank, int(request["code"]), str(request["message"])[:1000])
        reply()

    # PMI-1's keys have no spaces, so these are apart from them.
    def _on_put(self, request: dict[str, Any], reply: Reply) -> None:
        self._bootstrap.put(f"{self._rank} {_key(request)}", base64.b64encode(_value(request)).decode())
        reply()

    def _on_get(self, request: dict[str, Any], reply: Reply) -> None:
        key, keys = _key(request), self._bootstrap.keys
        ranks = range(self._layout.size) if request["rank"] is None else [_number(request, "rank")]
        value = next((keys[f"{rank} {key}"] for rank in ranks if f"{rank} {key}" in keys), None)
        reply("missing") if value is None else reply("ok", base64.b64decode(value))

    def _on_fence(self, _: dict[str, Any], reply: Reply) -> None:
        self._bootstrap.barrier(self._rank, reply)

    def _on_allgather(self, request: dict[str, Any], reply: Reply) -> None:
        turn, keys = f"{self._bootstrap.barriers_passed} ", self._bootstrap.keys

        def collect() -> None:
            found = [keys.get(f" {rank}", "") for rank in range(self._layout.size)]
            absent = next((rank for rank, value in enumerate(found) if not value.startswith(turn)), None)
            if absent is not None:
                reply("invalid", message=f"rank {absent} called fence where this rank called allgather")
                return
            values = [base64.b64decode(value[len(turn) :]) for value in found]
            reply("ok", b"".join(values), sizes=[*map(len, values)])

        self._bootstrap.put(f" {self._rank}", turn + base64.b64encode(_value(request)).decode())
        self._bootstrap.barrier(self._rank, collect)

    def _on_publish(self, request: dict[str, Any], reply: Reply) -> None:
        self._hub.publish(user_name(_key(request)), _value(request), reply, "replace" if request["replace"] else "new")

    def _on_lookup(self, request: dict[str, Any], reply: Reply) -> None:
        self._hub.lookup(user_name(_key(request)), _checked(request, "wait", int | float, limits.MAX_SECONDS), reply)

    def _on_unpublish(self, request: dict[str, Any], reply: Reply) -> None:
        self._hub.unpublish(user_name(_key(request)), reply)

    def _on_map(self, request: dict[str, Any], reply: Reply) -> None:
        wait = _checked(request, "wait", int | float, limits.MAX_SECONDS)
        self._hub.lookup(map_name(_number(request, "step")), wait, reply)

    def _on_spawn(self, request: dict[str, Any], reply: Reply) -> None:
        if self._layout.step and not (self._layout.origin or self._layout.caller):
            raise ValueError("a device cannot spawn; add to its topology instead")
        argv, cwd = [str(word) for word in request["argv"]], request["cwd"] and str(request["cwd"])
        tasks = _number(request, "ntasks")
        self._bootstrap.spawn(self._rank, [{"argv": argv, "tasks": tasks}], cwd, {}, lambda step: reply(step=step))

    def _peer(self, request: dict[str, Any]) -> tuple[str, dict[str, int]]:
        if request["node"] not in self._layout.job_nodes:
            raise ValueError("the job has no such node")
        return request["node"], {"step": _number(request, "step"), "rank": _number(request, "rank")}

    def _on_send(self, request: dict[str, Any], reply: Reply) -> None:
        node, peer = self._peer(request)
        sender = {"from_step": self._layout.step, "from_rank": self._rank, "tag": _number(request, "tag")}
        self._hub.send(node, {"type": "rank.message", **peer, **sender, "data": _value(request)})
        self._hub.when_room(reply)

    def _on_receive(self, request: dict[str, Any], reply: Reply) -> None:
        number, wait = _number(request, "id"), _checked(request, "wait", int | float, limits.MAX_SECONDS)
        node, peer = self._peer(request) if "node" in request else ("", {})
        source = (peer["step"], peer["rank"]) if peer else None

        def take(item: Item | None) -> None:
            self._end_receive(number)
            if item is None:
                reply("ended")
            else:
                reply("ok", item.data, place=item.place, step=item.source[0], rank=item.source[1], tag=item.tag)

        def give_up() -> None:
            self._end_receive(number)
            reply("missing")

        reader = Reader(source, None if request["tag"] is None else _number(request, "tag"), take)
        if self._hub.mail.read(self._address, reader):
            return
        timers = [self._bootstrap.later(wait, give_up)]
        if source:
            timers.append(self._bootstrap.later(_WATCH_AFTER_SECONDS, lambda: self._follow(node, source)))
        self._receives[number] = (reader, timers)

    def _follow(self, node: str, source: Address) -> None:
        mail = self._hub.mail
        if mail.follow(source):
            question = {"type": "rank.watch", "step": source[0], "rank": source[1]}
            self._hub.ask(node, question, lambda *_: mail.source_ended(source))

    def _end_receive(self, number: int) -> None:
        if number in self._receives:
            reader, timers = self._receives.pop(number)
            self._hub.mail.withdraw(self._address, reader)
            for timer in timers:
                timer.cancel()

    def _on_cancel(self, request: dict[str, Any], reply: Reply) -> None:
        self._end_receive(_number(request, "request"))
        reply()

    def _on_give_back(self, request: dict[str, Any], reply: Reply) -> None:
        place, step, rank, tag = (_number(request, name) for name in ("place", "step", "rank", "tag"))
        self._hub.mail.offer(self._address, Item(place, (step, rank), tag, _value(request)))
        reply()
