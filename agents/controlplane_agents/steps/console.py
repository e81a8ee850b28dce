"""One call, on its caller's node: it takes the step's output to the command, and input and signals back."""

import signal
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, Protocol

from controlplane_agents.bootstrap.host import Later, Timer
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.runtime.lines import PARTIAL_LINE_SECONDS, Lines
from controlplane_agents.steps import caller
from controlplane_agents.steps.invocation import Plan
from controlplane_schemas import causes
from controlplane_schemas.events.calls import Call, CallAnswer
from controlplane_schemas.events.jobs import Window
from controlplane_schemas.frames import STDOUT
from controlplane_schemas.limits import MIB

WINDOW_BYTES = MIB
"""How far a node's output may run ahead of the command."""
_NOTICE_SECONDS = 10.0
"""The notice lands in the job's output, so a short wait is not worth one."""
_LAST_OUTPUT_SECONDS = 300.0
"""A node that holds the rest of the output may be restarting."""
_RANKS_OWN_END = ("exit_code", "signal")


class Command(Protocol):
    """The process that made the call."""

    is_behind: bool
    group: int

    def tell(self, kind: bytes, contents: bytes = b"") -> None: ...

    def note(self, message: str) -> None: ...

    def finish(self, code: int, message: str = "") -> None: ...


class Console:
    def __init__(
        self, number: int, plan: Plan, command: Command, hub: Hub, later: Later, has_news: Callable[[], None]
    ) -> None:
        self.call: Call = {"number": number, "state": "new", "request": plan.request}
        self.is_over = False
        """The manager has had its last word, and the command has been answered."""
        self._plan = plan
        self._command: Command | None = command
        self._hub = hub
        self._later = later
        self._has_news = has_news
        self._lines: Lines | None = None
        self._step = self._parts = 0
        self._received: Counter[str] = Counter()
        self._credited: dict[str, int] = {}
        """For each node that has begun."""
        self._done: dict[str, Any] = {}
        self._readers = 0
        self._awaits_input = False
        self._hungry: set[str] = set()
        self._sated: set[str] = set()
        """The nodes that take no more input."""
        self._first_reader: str | None = None
        self._verdict: CallAnswer | None = None
        self._echoes: Counter[int] = Counter()
        self._timers: dict[str, Timer] = {"notice": later(_NOTICE_SECONDS, self._explain_wait)}
        hub.callers[number] = self._take_letter

    def _explain_wait(self) -> None:
        if self._command and not (self._plan.quiet or self._credited) and self.call["state"] in ("new", "waiting"):
            why = "no manager has answered yet" if self.call["state"] == "new" else "other steps hold what it needs"
            self._command.note(f"{f'step {self._step}' if self._step else 'the step'} is waiting: {why}")

    def take_answer(self, answer: CallAnswer) -> None:
        self.call.pop("request", None)
        self._step, state = answer.get("step", 0), answer["state"]
        if state == "refused" or state == "ended":
            self._verdict = answer
            self._finish_if_over()
        elif self.call["state"] != "finished":
            self.call["state"] = state

    def _take_letter(self, node: str, letter: Any) -> None:
        match letter["type"]:
            case "call.begun":
                self._begin(node, letter)
            case "call.output":
                self._received[node] += len(letter["data"])
                self._print(letter["rank"], "stdout" if letter["stream"] == STDOUT else "stderr", letter["data"])
                self._give_credit(node)
            case "call.hungry":
                self._first_reader = self._first_reader or node
                (self._sated if letter["closed"] else self._hungry).add(node)
                self._ask_for_input()
            case "call.done":
                self._done[node] = letter
                self._finish_if_over()

    def _begin(self, node: str, letter: Any) -> None:
        self._step, self._parts, self._credited[node] = letter["step"], letter["parts"], 0
        self._readers = letter["readers"]
        if self._lines is None:
            size, has_terminal = letter["size"], "terminal" in self._plan.request["spec"]
            width = len(str(size - 1)) if self._plan.worst_code else 0
            self._lines = Lines(self._write, self._plan.label, size == 1 or has_terminal, size > 1, label_width=width)
            if has_terminal and self._command:
                self._command.tell(caller.TERMINAL)

    def _write(self, stream: str, data: bytes) -> None:
        if self._command:
            self._command.tell(caller.STDOUT if stream == "stdout" else caller.STDERR, data)

    def _print(self, rank: int, stream: str, data: bytes) -> None:
        if self._lines:
            self._lines.feed((None, 0, rank, stream, data), 0.0)
            if self._lines.next_due < float("inf") and "partial" not in self._timers:
                self._timers["partial"] = self._later(PARTIAL_LINE_SECONDS, self._age_partial_lines)

    def _age_partial_lines(self) -> None:
        """Those that have outlasted one whole period are shown at the end of the next."""
        assert self._lines
        del self._timers["partial"]
        if not (self._command and self._command.is_behind):
            self._lines.flush(0.0)
        self._lines.postpone(-PARTIAL_LINE_SECONDS)
        if self._lines.next_due < float("inf"):
            self._timers["partial"] = self._later(PARTIAL_LINE_SECONDS, self._age_partial_lines)

    def _give_credit(self, node: str) -> None:
        is_due = self._received[node] - self._credited.get(node, 0) >= WINDOW_BYTES // 2
        if is_due and not (self._command and self._command.is_behind):
            self._credited[node] = self._received[node]
            self._send(node, "call.credit", offset=self._received[node])

    def catch_up(self) -> None:
        """The command has read what it was behind with."""
        for node in list(self._credited):
            self._give_credit(node)

    def _send(self, node: str, kind: str, **contents: object) -> None:
        self._hub.send(node, {"type": kind, "step": self._step, **contents})

    def _ask_for_input(self) -> None:
        self._hungry -= self._sated
        all_are_ready = self._hungry and len(self._hungry) + len(self._sated) == self._readers
        if self._command and all_are_ready and not self._awaits_input:
            self._awaits_input = True
            self._command.tell(caller.HUNGRY)

    def take_input(self, data: bytes) -> None:
        hungry, self._hungry, self._awaits_input = self._hungry, set(), False
        for node in hungry:
            self._send(node, "call.input", data=data)

    def resize(self, window: Window) -> None:
        if self._first_reader:
            self._send(self._first_reader, "call.resize", window=window)

    def expect_signal(self, number: int, groups: Container[int]) -> None:
        """The step gets this one directly, so the command's copy must not be passed on as well."""
        if self._command and self._command.group in groups:
            self._echoes[number] += 1

    def take_signal(self, number: int) -> None:
        if self._echoes[number]:
            self._echoes[number] -= 1
        elif number in (*caller.STOPPING, signal.SIGPIPE):
            first = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            self._stop(signal.SIGKILL if "stop" in self.call else first)
        else:
            for node in self._credited.keys() - self._done.keys():
                self._send(node, "call.signal", signal=number)

    def _stop(self, number: int) -> None:
        self.call["stop"] = int(number)
        self._has_news()

    def hang_up(self) -> None:
        """The command is gone."""
        if self._command:
            self._command = None
            self._stop(self.call.get("stop", signal.SIGTERM))
            self.catch_up()
            self._finish_if_over()

    def _finish_if_over(self) -> None:
        verdict, done = self._verdict, self._done
        went_well = len(done) == self._parts > 0 and all(letter["went_well"] for letter in done.values())
        if went_well and "stop" not in self.call and not verdict:
            self.call["state"] = "finished"
            self.call.pop("request", None)
            self._finish(0)
        elif verdict and self._command and (missing := [node for node in verdict.get("nodes", ()) if node not in done]):
            if "last" not in self._timers:
                self._timers["last"] = self._later(_LAST_OUTPUT_SECONDS, lambda: self._give_up(missing[0]))
        elif verdict:
            self._finish(*self._outcome(verdict))
            self.close()

    def _give_up(self, node: str) -> None:
        self._finish(causes.CLUSTER_FAULT, f"the output on node {node} is incomplete: it does not answer")
        self.close()

    def _outcome(self, verdict: CallAnswer) -> tuple[int, str]:
        if "cause" not in verdict:
            return 1, verdict.get("message", "")
        cause = verdict["cause"]
        code = cause["exit_code"]
        if self._plan.worst_code and cause["reason"] in _RANKS_OWN_END:
            code = max([code, *(letter["worst"] for letter in self._done.values())])
        step = f"step {self._step}"
        return code, causes.outcome(
            step, cause["state"], cause["message"].replace(f" of {step}", "", 1)
        ) if code else ""

    def _finish(self, code: int, message: str = "") -> None:
        if self._lines:
            self._lines.flush()
        command, self._command = self._command, None
        if command:
            command.finish(code, message)

    def close(self) -> None:
        self._finish(causes.CLUSTER_FAULT, "the task that started the step has ended")
        while self._timers:
            self._timers.popitem()[1].cancel()
        self._hub.callers.pop(self.call["number"], None)
        self.is_over = True
