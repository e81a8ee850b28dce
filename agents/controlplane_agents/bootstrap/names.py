"""The names that a job's ranks have published. The job's first node keeps them, for all of its steps."""

from collections.abc import Callable

from controlplane_agents.bootstrap.host import Later, Timer
from controlplane_schemas.events.bootstrap import Outcome
from controlplane_schemas.limits import MIB

MAX_NAMES_BYTES = 256 * MIB
_ENTRY_OVERHEAD = 100

Done = Callable[[Outcome, bytes], None]


class Names:
    def __init__(self, later: Later) -> None:
        self._later = later
        self._values: dict[str, bytes] = {}
        self._single_use: set[str] = set()
        self._bytes = 0
        self._waiting: dict[str, dict[Done, Timer]] = {}

    def publish(self, name: str, value: bytes, mode: str) -> Outcome:
        if name in self._values and mode != "replace":
            return "exists"
        if self._bytes + len(name) + len(value) > MAX_NAMES_BYTES:
            return "full"
        self.unpublish(name)
        self._values[name] = value
        self._bytes += len(name) + len(value) + _ENTRY_OVERHEAD
        if mode == "once":
            self._single_use.add(name)
        for done in list(self._waiting.get(name, ())):
            if name in self._values:
                self._answer(name, done)
        return "ok"

    def unpublish(self, name: str) -> Outcome:
        if name not in self._values:
            return "missing"
        self._bytes -= len(name) + len(self._values.pop(name)) + _ENTRY_OVERHEAD
        self._single_use.discard(name)
        return "ok"

    def lookup(self, name: str, wait: float, done: Done) -> None:
        if name in self._values or not wait:
            self._answer(name, done)
        else:
            self._waiting.setdefault(name, {})[done] = self._later(wait, lambda: self._answer(name, done))

    def _answer(self, name: str, done: Done) -> None:
        waiting = self._waiting.get(name, {})
        if done in waiting:
            waiting.pop(done).cancel()
            if not waiting:
                del self._waiting[name]
        value = self._values.get(name)
        if name in self._single_use:
            self.unpublish(name)
        done("missing" if value is None else "ok", value or b"")

    def close(self) -> None:
        for waiting in self._waiting.values():
            for timer in waiting.values():
                timer.cancel()
