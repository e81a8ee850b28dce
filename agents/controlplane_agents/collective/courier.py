"""Letters between the nodes of a job: each arrives once and in order, whatever is lost on the way."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from controlplane_agents.collective.fence import Outgoing
from controlplane_agents.collective.routing import Direct, Routing

_MOST_HOPS = 64
_LETTER_OVERHEAD = 1024


def _weight(letter: dict[str, Any]) -> int:
    return len(letter.get("data", b"")) + _LETTER_OVERHEAD


@dataclass(slots=True)
class _Sent:
    next_seq: int = 0
    unconfirmed: deque[dict[str, Any]] = field(default_factory=deque)
    stale: bool = False
    """No receipt has come since the last call of `repeat`."""


@dataclass(slots=True)
class _Received:
    next_seq: int = 0
    early: dict[int, dict[str, Any]] = field(default_factory=dict)


class Courier:
    def __init__(self, position: int, routing: Routing) -> None:
        self.routing = routing
        self.unconfirmed_bytes = 0
        self._position = position
        self._sent: dict[int, _Sent] = {}
        self._received: dict[int, _Received] = {}

    def send(self, target: int, contents: dict[str, Any]) -> Outgoing:
        sent = self._sent.setdefault(target, _Sent())
        letter = {**contents, "source": self._position, "target": target, "seq": sent.next_seq, "hops": _MOST_HOPS}
        sent.next_seq += 1
        sent.unconfirmed.append(letter)
        self.unconfirmed_bytes += _weight(letter)
        return Outgoing(letter, [self.routing.next_hop(self._position, target)])

    def take_letter(self, letter: dict[str, Any]) -> tuple[list[dict[str, Any]], list[Outgoing]]:
        """The letters that can now be read here, and what to send on."""
        source, target = letter["source"], letter["target"]
        if max(source, target) >= self.routing.size:
            return [], []
        if target != self._position:
            onward = Outgoing({**letter, "hops": letter["hops"] - 1}, [self.routing.next_hop(self._position, target)])
            return [], [onward] if letter["hops"] > 1 else []
        received, ready = self._received.setdefault(source, _Received()), []
        if letter["seq"] >= received.next_seq:
            received.early[letter["seq"]] = letter
        while received.next_seq in received.early:
            ready.append(received.early.pop(received.next_seq))
            received.next_seq += 1
        return ready, [Outgoing({"type": "letter.receipt", "seq": received.next_seq}, [source])]

    def take_receipt(self, sender: int, seq: int) -> None:
        sent = self._sent.get(sender)
        while sent and sent.unconfirmed and sent.unconfirmed[0]["seq"] < seq:
            self.unconfirmed_bytes -= _weight(sent.unconfirmed.popleft())
            sent.stale = False

    def repeat(self) -> list[Outgoing]:
        """Call now and then. What has had no receipt since the last call goes again."""
        again = []
        for target, sent in self._sent.items():
            if sent.stale:
                self._route_lost(target)
                again += [Outgoing(letter, [target]) for letter in sent.unconfirmed]
            sent.stale = bool(sent.unconfirmed)
        return again

    def _route_lost(self, target: int) -> None:
        """Every edge of the overlay depends on its size, so it cannot be mended. This node goes direct from now on."""
        if self.routing.next_hop(self._position, target) != target:
            self.routing = Direct(self.routing.size)
