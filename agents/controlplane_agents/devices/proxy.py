"""The keeper's record of one device: its state, and the transition that it is in."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from controlplane_agents.bootstrap.host import Later, Timer
from controlplane_agents.devices.addresses import Addresses
from controlplane_schemas.events.members import Placed
from controlplane_schemas.sockets import binds
from controlplane_schemas.states import (
    ERROR,
    ERROR_FOUND,
    EXITING,
    IDLE,
    READY,
    RUNNING,
    TRANSITIONS,
    UNDEFINED,
    is_legal,
)

LAUNCH = "LAUNCH"
"""Stands for the way from UNDEFINED to IDLE."""
ACKNOWLEDGE_SECONDS = 1.0
_SETTLE_SECONDS = 0.02
"""A run that fails at once, as for want of a channel, must fail the start."""


class Processes(Protocol):
    def launch(self, member: Placed) -> None: ...

    def end(self, number: int) -> None: ...


class Proxy:
    def __init__(
        self, member: Placed, processes: Processes, addresses: Addresses, later: Later, on_change: "OnChange"
    ) -> None:
        self.member = member
        self.number = member["number"]
        self.state = self.last = UNDEFINED
        self.failed_in = UNDEFINED
        """Its state before ERROR, or the lower one that it has been told to go to since."""
        self.seq = 0
        self.reason = ""
        self.properties: dict[str, str] = {}
        """What it was last known to have."""
        self.counts: dict[str, Any] | None = None
        self.counted_since = ""
        self.unwired: set[str] = set()
        self.driver: str | None = None
        """The reply key of whoever last asked for a transition."""
        self._processes = processes
        self._addresses = addresses
        self._later = later
        self._on_change = on_change
        self._overrides: dict[str, str] = {}
        self._tell: Callable[[dict[str, Any]], None] | None = None
        self._alive = False
        self._relaunch = False
        self._pending: str | None = None
        self._operation = ""
        self._outcomes: dict[str, str] = {}
        self._timer: Timer | None = None
        self._questions: dict[int, Callable[[dict[str, Any]], None]] = {}
        self._asked = 0

    @property
    def is_passive(self) -> bool:
        """A plain process knows nothing of states, so it is wherever it is told to be."""
        return self.member["kind"] == "process"

    def _enter(self, state: str, reason: str = "") -> None:
        self.last, self.state, self.reason = self.state, state, reason
        self.seq += 1
        self._on_change(self, True)

    def launch(self, member: Placed | None = None) -> None:
        """Start it, once any process that it has has ended."""
        if member:
            self.member, self._overrides = member, {}
        self._let_go()
        self._pending, self._relaunch, self.counts = LAUNCH, True, None
        self._enter(UNDEFINED, "its process is starting, and has not called serve()")
        self._processes.end(self.number) if self._alive else self.exited("")

    def _let_go(self) -> None:
        self._tell, self.unwired, self.counted_since = None, set(), ""
        self._addresses.withdraw(self.member)
        if self._timer:
            self._timer.cancel()
        while self._questions:
            self._questions.popitem()[1]({})

    def exited(self, how: str) -> None:
        self._alive = False
        if self._relaunch:
            channels = {
                f"chans.{socket['channel']}.{socket['index']}.{field}": value
                for socket in self.member["sockets"]
                for field, value in (("type", socket["type"]), ("method", "bind" if binds(socket) else "connect"))
            }
            self.properties = {"id": self.member["path"], **channels, **self.member["properties"], **self._overrides}
            self._alive, self._relaunch = True, False
            self._processes.launch(self.member)
        elif self.state == EXITING:
            self._let_go()
        elif self._pending == LAUNCH and self.member["kind"] == "python" and " with code 0" in how:
            self.fail(f"{how}, before it called serve()")
        else:
            self.fail(how)

    def spawned(self) -> None:
        if self.is_passive and self._pending == LAUNCH and not self._relaunch:
            self._arrive(IDLE, settle=True)

    def attach(self, tell: Callable[[dict[str, Any]], None]) -> bool:
        if self._tell or self._relaunch or self._pending != LAUNCH or self.is_passive:
            return False
        self._tell = tell
        self.reason = "its process has not reached IDLE"
        tell({"do": "launch", "path": self.member["path"], "properties": self.properties})
        return True

    def hear(self, tell: Callable[[dict[str, Any]], None], message: dict[str, Any]) -> None:
        if tell != self._tell:
            return
        self.counts = message.get("counts", self.counts)
        match message.get("op"):
            case "done" if self._pending == LAUNCH:
                self._arrive(IDLE)
            case "done" if self._pending in TRANSITIONS:
                self._arrive(TRANSITIONS[self._pending].target, settle=self._pending == "RUN")
            case "finished" if is_legal(self.state, "STOP"):
                self._arrive(READY)
            case "error":
                self.fail(str(message.get("reason")), leaves_by_itself=True)
            case "answer" if message.get("id") in self._questions:
                self._questions.pop(message["id"])(message)

    def fail(self, reason: str, leaves_by_itself: bool = False) -> None:
        if not is_legal(self.state, ERROR_FOUND):
            return
        self._let_go()
        self._pending, self._relaunch = None, False
        self._outcomes = {name: "failed" if was == "pending" else was for name, was in self._outcomes.items()}
        if self._alive and not leaves_by_itself:
            self._processes.end(self.number)
        self.failed_in = self.state
        self._enter(ERROR, reason[:2000])

    def ask(self, question: dict[str, Any], then: Callable[[dict[str, Any]], None]) -> None:
        """`then` gets an empty answer if there is no process to give one."""

        def take(answer: dict[str, Any]) -> None:
            if question["do"] == "set" and "refusal" not in answer and not self.is_passive:
                self._overrides.update(question["properties"])  # What an operator has set outlives a restart.
                self.properties.update(question["properties"])
            then(answer)

        if self._tell is None:
            take({})
            return
        self._asked += 1
        self._questions[self._asked] = take
        self._tell({**question, "id": self._asked})

    def request(self, order: Any) -> str:
        """Begin what a `change_state` or `launch` event asks for, unless it has been. Gives the outcome so far."""
        name = order.get("transition", LAUNCH)
        if order["operation"] != self._operation:
            self._operation, self._outcomes = order["operation"], {}
        if name not in self._outcomes:
            if order.get("again"):
                self._outcomes[name] = "pending"
                self.launch()
            elif name == self._pending:
                self._outcomes[name] = "pending"
            elif name == LAUNCH:
                self._outcomes[name] = "failed" if self.state == ERROR else "reached"
            elif name == ERROR_FOUND:
                self._outcomes[name] = "reached" if is_legal(self.state, name) else "refused"
                self.fail(order.get("reason", "an operator said so"))
            elif self._pending:
                return "pending" if order.get("patient") else "refused"
            elif is_legal(self.state, name):
                self._begin(name, order)
            else:
                self._outcomes[name] = "refused"
                if name == "RESET DEVICE" or (name in ("STOP", "RESET TASK") and self.failed_in == RUNNING):
                    self.failed_in = TRANSITIONS[name].target
        if name == self._pending == "STOP" and self._tell:
            self._tell({"do": name, "mode": order.get("mode", "now")})  # A repeat may be more urgent.
        return self._outcomes[name]

    def _begin(self, name: str, order: Any) -> None:
        self._pending, self._outcomes[name] = name, "pending"
        transition = TRANSITIONS[name]
        if transition.working:
            self._enter(transition.working)
        if name == "RESET DEVICE":
            self._addresses.withdraw(self.member)
            self.unwired = set()
        if self.is_passive:
            self._arrive(transition.target)
        elif name == "CONNECT" or (name == "COMPLETE INIT" and self.member["kind"] == "fairmq"):
            self._look_up_peers(name, order)
        elif name != "STOP":
            self._order(name, order["timeout"], {})

    def _look_up_peers(self, name: str, order: Any) -> None:
        """A FairMQ program reads all its addresses early, so it is given those that are only reserved as yet."""
        seq, skip = self.seq, set(order.get("skip", ()))
        self.unwired |= skip & self.member["peer_nodes"].keys()
        self.counted_since = f"{order.get('revision')}/{order['operation']}"

        def proceed(found: dict[str, str], missing: list[str]) -> None:
            if self.seq == seq and missing:
                path, channel, _ = missing[0].split(" ")
                self.fail(f"{path} had not bound its channel {channel} within {order['timeout']:.1f} s")
            elif self.seq == seq:
                self._order(name, order["timeout"], found)

        self._addresses.find(self.member, skip, name == "CONNECT", order["timeout"], order["operation"], proceed)

    def _order(self, name: str, timeout: float, found: dict[str, str]) -> None:
        order: dict[str, Any] = {"do": name, "timeout": timeout}
        if name in ("COMPLETE INIT", "BIND", "CONNECT"):
            order["sockets"] = self._addresses.wired(self.member, found)
            for socket in order["sockets"]:
                key = f"chans.{socket['channel']}.{socket['index']}.address"
                self.properties[key] = ",".join(socket["bind"] + socket["connect"])
        if self._tell:
            self._tell(order)

    def _arrive(self, state: str, settle: bool = False) -> None:
        name, self._pending, outcomes = self._pending, None, self._outcomes
        if state == TRANSITIONS["BIND"].target:
            self._addresses.publish(self.member)
        if name and outcomes.get(name) == "pending":
            if settle:
                self._timer = self._later(_SETTLE_SECONDS, partial(self._settled, name, outcomes))
            else:
                outcomes[name] = "reached"
        if state == EXITING:
            self._timer = self._later(ACKNOWLEDGE_SECONDS, self.release)
        self._enter(state)

    def _settled(self, name: str, outcomes: dict[str, str]) -> None:
        outcomes[name] = "reached"
        self._on_change(self, False)

    def release(self) -> None:
        """Its controller has seen EXITING, or has had the time to."""
        if self.state == EXITING and self._alive:
            self._tell({"do": "exit"}) if self._tell else self._processes.end(self.number)
            self._let_go()

    def remove(self) -> None:
        self._let_go()
        self._relaunch = False
        if self._alive:
            self._processes.end(self.number)


OnChange = Callable[[Proxy, bool], None]
"""The flag says whether its state has changed, or only an outcome."""
