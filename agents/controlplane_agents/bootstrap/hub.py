"""What all the steps of one job share on a node: its names, its ranks' mail, and its letters to other nodes."""

import itertools
from collections.abc import Callable
from typing import Any

from controlplane_agents.bootstrap.host import Host, Repeater
from controlplane_agents.bootstrap.mail import MAX_UNREAD_BYTES, Address, Mail
from controlplane_agents.bootstrap.names import Done, Names
from controlplane_agents.collective import routing
from controlplane_agents.collective.courier import Courier
from controlplane_agents.collective.fence import Outgoing
from controlplane_schemas import causes
from controlplane_schemas.limits import MAX_LETTER_BYTES

_WINDOW_BYTES = MAX_LETTER_BYTES


class Hub:
    def __init__(self, nodes: list[str], node: str, forced_routing: str | None, host: Host) -> None:
        self.mail = Mail(self.overflow)
        self.modex: dict[int, Callable[[int, Done], None]] = {}
        """By step: how to get what a rank here has given PMIx."""
        self.callers: dict[int, Callable[[str, Any], None]] = {}
        """By call: who takes the letters from its step's nodes."""
        self.called: dict[int, Callable[[Any], None]] = {}
        """By step: who takes those from its caller."""
        self._nodes = nodes
        self._positions = {name: position for position, name in enumerate(nodes)}
        self._node = node
        self._host = host
        self._names = Names(host.later)
        self._courier = Courier(self._positions[node], routing.for_letters(forced_routing, len(nodes)))
        self._repeater = Repeater(host.later, self._repeat)
        self._requests = itertools.count()
        self._asked: dict[int, Done] = {}
        self._blocked: list[Callable[[], None]] = []
        self._used = False

    @property
    def answers_for_others(self) -> bool:
        return len(self._nodes) > 1 and (self._used or self._node == self._nodes[0])

    def publish(self, name: str, value: bytes, done: Done, mode: str = "new") -> None:
        self.ask(self._nodes[0], {"type": "name.publish", "name": name, "mode": mode, "data": value}, done)

    def lookup(self, name: str, wait: float, done: Done) -> None:
        self.ask(self._nodes[0], {"type": "name.lookup", "name": name, "wait": wait}, done)

    def unpublish(self, name: str, done: Done) -> None:
        self.ask(self._nodes[0], {"type": "name.unpublish", "name": name}, done)

    def ask(self, node: str, question: dict[str, Any], done: Done) -> None:
        request = next(self._requests)
        self._asked[request] = done
        self.send(node, {**question, "request": request})

    def send(self, node: str, contents: dict[str, Any]) -> None:
        if node == self._node:
            self._read({**contents, "source": self._positions[node]})
            return
        self._transmit([self._courier.send(self._positions[node], contents)])
        if not self._repeater.running:
            self._repeater.restart()

    def when_room(self, proceed: Callable[[], None]) -> None:
        """Holds a sender back while much of what it sent has no receipt."""
        if self._courier.unconfirmed_bytes <= _WINDOW_BYTES:
            proceed()
        else:
            self._blocked.append(proceed)

    def receive(self, event: Any) -> None:
        if event["node"] not in self._positions:
            return
        if event["type"] == "letter.receipt":
            self._courier.take_receipt(self._positions[event["node"]], event["seq"])
            blocked, self._blocked = self._blocked, []
            for proceed in blocked:
                self.when_room(proceed)
            if not self._courier.unconfirmed_bytes:
                self._repeater.stop()
            return
        letters, outgoing = self._courier.take_letter(event)
        self._transmit(outgoing)
        for letter in letters:
            self._read(letter)

    def _read(self, letter: dict[str, Any]) -> None:
        def answer(outcome: str, data: bytes = b"") -> None:
            contents = {"type": "letter.answer", "request": letter["request"], "outcome": outcome, "data": data}
            self.send(self._nodes[letter["source"]], contents)

        match letter["type"]:
            case "letter.answer" if letter["request"] in self._asked:
                self._asked.pop(letter["request"])(letter["outcome"], letter["data"])
            case "rank.message":
                self.mail.deliver(letter)
            case "rank.watch":
                self.mail.watch((letter["step"], letter["rank"]), lambda: answer("ok"))
            case "rank.modex" if letter["step"] in self.modex:
                self.modex[letter["step"]](letter["rank"], answer)
            case "rank.modex":
                answer("missing")
            case "name.publish":
                answer(self._names.publish(letter["name"], letter["data"], letter["mode"]))
            case "name.lookup":
                self._names.lookup(letter["name"], letter["wait"], answer)
            case "name.unpublish":
                answer(self._names.unpublish(letter["name"]))
            case kind if kind.startswith("call.") and "number" in letter:
                if letter["number"] in self.callers:
                    self.callers[letter["number"]](self._nodes[letter["source"]], letter)
            case kind if kind.startswith("call.") and letter["step"] in self.called:
                self.called[letter["step"]](letter)

    def _transmit(self, messages: list[Outgoing]) -> None:
        self._used = True
        for event, positions in messages:
            self._host.transmit(event, [self._nodes[position] for position in positions])

    def _repeat(self, _: float) -> bool:
        self._transmit(self._courier.repeat())
        return self._courier.unconfirmed_bytes > 0

    def overflow(self, address: Address) -> None:
        what = f"left more than {MAX_UNREAD_BYTES:,} bytes of messages unread"
        self._host.fail(causes.rank_failure("bootstrap_limit", 1, address[1], self._node, what, address[0]))

    def close(self) -> None:
        self._repeater.stop()
        self._names.close()
