"""Answers the upcalls that the PMIx server passes on for one step."""

import hashlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from controlplane_agents.bootstrap.names import Done
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.bootstrap.stepmap import user_name
from controlplane_agents.collective.gather import Gather
from controlplane_schemas import limits, wire

PROTOCOL = "pmix"
Reply = Callable[..., None]
_FIRST_NEW_FORMAT = 6


class PmixSession:
    def __init__(self, bootstrap: Bootstrap, complain: Callable[[int, bytes], None]) -> None:
        """`complain` writes to a rank's stderr."""
        self._complain = complain
        self.connected = False
        self._bootstrap = bootstrap
        self._layout = bootstrap.layout
        self._fences: dict[str, deque[Callable[[], None]]] = {}

    def take(self, upcall: dict[str, Any], reply: Reply) -> None:
        getattr(self, f"_on_{upcall['op']}")(upcall, reply)

    def _on_connected(self, upcall: dict[str, Any], reply: Reply) -> None:
        bootstrap = self._bootstrap
        assert bootstrap.map
        versions = {
            place["pmix"]: node for node, place in zip(self._layout.nodes, bootstrap.map["places"], strict=True)
        }
        if len({version >= _FIRST_NEW_FORMAT for version in versions if version}) > 1:
            which = " and ".join(f"{node} has {version}" for version, node in versions.items() if version)
            bootstrap.fail_rank(upcall["rank"], "no_pmix", f"needs one kind of libpmix on all nodes, but {which}", 125)
        self.connected = True
        bootstrap.initialize(upcall["rank"], PROTOCOL)
        # libpmix tells of a fence only once all ranks here are in it, so connecting must count as entering the first.
        bootstrap.attendance.enter(upcall["rank"])
        reply("ok")

    def _on_finalized(self, upcall: dict[str, Any], reply: Reply) -> None:
        self._bootstrap.attendance.release()
        self._bootstrap.finalize(upcall["rank"], PROTOCOL)
        reply("ok")

    def _on_abort(self, upcall: dict[str, Any], reply: Reply) -> None:
        text = upcall["text"].strip()[:1000]
        self._bootstrap.abort(upcall["rank"], upcall["code"], "" if text == "N/A" else text)
        reply("ok")

    def _on_log(self, upcall: dict[str, Any], reply: Reply) -> None:
        """Open MPI 5 leaves it to its launcher to print its error messages."""
        if upcall["rank"] in self._layout.ranks and upcall["data"]:
            self._complain(upcall["rank"], upcall["data"][: limits.MAX_CHUNK_BYTES].removesuffix(b"\n") + b"\n")
        reply("ok")

    def _on_fence(self, upcall: dict[str, Any], reply: Reply) -> None:
        ranks = upcall["ranks"]
        if ranks and ranks[-1] >= self._layout.size:
            reply("missing")
            return
        members = ranks and sorted({self._layout.positions[rank] for rank in ranks})
        name = f"{upcall['op']}-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"
        queue = self._fences.setdefault(name, deque())

        def done(pieces: list[bytes]) -> None:
            reply("ok", b"".join(pieces))
            queue.popleft()
            if queue:
                queue[0]()

        queue.append(partial(self._bootstrap.exchange, name, members, upcall.get("data", b""), done))
        if len(queue) == 1:
            queue[0]()

    _on_connect = _on_disconnect = _on_fence

    def _on_modex(self, upcall: dict[str, Any], reply: Reply) -> None:
        layout, rank = self._layout, upcall["rank"]
        if rank >= layout.size:
            reply("missing")
        else:
            question = {"type": "rank.modex", "step": layout.step, "rank": rank}
            self._bootstrap.hub.ask(layout.nodes[layout.positions[rank]], question, reply)

    def _on_publish(self, upcall: dict[str, Any], reply: Reply) -> None:
        if max(upcall["sizes"], default=0) > limits.MAX_LETTER_BYTES:
            reply("full")
            return
        items = dict(zip(upcall["names"], wire.split(upcall["data"], upcall["sizes"]), strict=True))
        hub, mode = self._bootstrap.hub, "once" if upcall["once"] else "new"
        _for_each(upcall, lambda name, done: hub.publish(user_name(name), items[name], done, mode), _worst(reply))

    def _on_unpublish(self, upcall: dict[str, Any], reply: Reply) -> None:
        _for_each(upcall, lambda name, done: self._bootstrap.hub.unpublish(user_name(name), done), _worst(reply))

    def _on_lookup(self, upcall: dict[str, Any], reply: Reply) -> None:
        timeout = upcall["timeout"] if 0 < upcall["timeout"] < limits.MAX_SECONDS else limits.MAX_SECONDS
        wait = timeout if upcall["waits"] else 0

        def finish(answers: dict[str, tuple[str, bytes]]) -> None:
            found = {name: value for name in upcall["names"] if (value := answers[name][1])}
            outcome = "ok" if found else "timeout" if wait else "missing"
            reply(outcome, b"".join(found.values()), names=[*found], sizes=[*map(len, found.values())])

        _for_each(upcall, lambda name, done: self._bootstrap.hub.lookup(user_name(name), wait, done), finish)


Answers = dict[str, tuple[str, bytes]]


def _for_each(upcall: dict[str, Any], ask: Callable[[str, Done], None], finish: Callable[[Answers], None]) -> None:
    gather: Gather[str, tuple[str, bytes]] = Gather(upcall["names"])

    def take(name: str, outcome: str, value: bytes) -> None:
        if gather.add(name, (outcome, value)) and gather.complete:
            finish(gather.answers)

    if gather.complete:
        finish({})
    for name in gather.missing:
        ask(name, partial(take, name))


def _worst(reply: Reply) -> Callable[[Answers], None]:
    return lambda answers: reply(next((outcome for outcome, _ in answers.values() if outcome != "ok"), "ok"))
