"""The calls that one part's processes have made, as its reports list them."""

import itertools
from collections.abc import Callable, Container

from controlplane_agents.bootstrap.host import Later
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.steps.console import Command, Console
from controlplane_agents.steps.invocation import Plan
from controlplane_schemas.events.calls import Call, CallAnswer
from controlplane_schemas.limits import KIB
from controlplane_schemas.wire import to_json

_REQUEST_BYTES_A_REPORT = 256 * KIB
_numbers = itertools.count()


class Calls:
    def __init__(self, later: Later, has_news: Callable[[], None]) -> None:
        self._later = later
        self._has_news = has_news
        self._consoles: dict[int, Console] = {}
        self._held_back = False

    def open(self, plan: Plan, command: Command, hub: Hub) -> Console:
        number = next(_numbers)
        console = self._consoles[number] = Console(number, plan, command, hub, self._later, self._has_news)
        self._has_news()
        return console

    def take_answer(self, answer: CallAnswer) -> None:
        if console := self._consoles.get(answer["number"]):
            console.take_answer(answer)
        if self._held_back:
            self._has_news()

    def news(self) -> list[Call]:
        self._consoles = {number: each for number, each in self._consoles.items() if not each.is_over}
        calls: list[Call] = []
        room, self._held_back = _REQUEST_BYTES_A_REPORT, False
        for call in (console.call for console in self._consoles.values()):
            if "request" in call and room <= 0:
                self._held_back = True
                continue
            room -= len(to_json(call["request"])) if "request" in call else 0
            calls.append(call.copy())
        return calls

    def expect_signal(self, number: int, groups: Container[int]) -> None:
        for console in self._consoles.values():
            console.expect_signal(number, groups)

    def close(self) -> list[Call]:
        """The last news. Only what has finished matters now: the manager ends the rest with the part."""
        finished = [call for call in self.news() if call["state"] == "finished"]
        while self._consoles:
            self._consoles.popitem()[1].close()
        return finished
