"""Which of a broker's addresses to try next, and for how long."""

import time
from collections.abc import Iterator, Sequence

from controlplane.bus.address import BrokerAddress

CONNECT_SECONDS = 10.0
_QUICK_SECONDS = 1.0
_SECOND_CHANCE_SECONDS = 5.0


class Rotation:
    def __init__(self, addresses: Sequence[BrokerAddress]) -> None:
        self._addresses = list(addresses)
        self._first = 0

    def attempts(self) -> Iterator[tuple[BrokerAddress, float]]:
        """One round of addresses, each with its timeout. Asking for the next means that the last has failed."""
        if len(self._addresses) == 1:
            yield self._addresses[0], CONNECT_SECONDS
            return
        slow = []
        for address in self._addresses[self._first :] + self._addresses[: self._first]:
            began = time.monotonic()
            yield address, _QUICK_SECONDS
            if time.monotonic() - began > _QUICK_SECONDS / 2:
                slow.append(address)
        # A node that is only busy must not be shut out for good.
        yield from ((address, _SECOND_CHANCE_SECONDS) for address in slow)

    def stay_with(self, address: BrokerAddress) -> None:
        self._first = self._addresses.index(address)

    def move_past(self, address: BrokerAddress) -> None:
        self._first = (self._addresses.index(address) + 1) % len(self._addresses)

    def explain(self, failures: dict[BrokerAddress, Exception], refused: bool) -> str:
        """In the order given, so that the same trouble reads the same each time."""
        causes = "; ".join(str(failures[address]) for address in self._addresses)
        return causes if refused else f"{causes}; check that RabbitMQ is running and the address is right"
