"""Requests and their replies, many at once. Each is repeated under its one id until it is answered or expires."""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from controlplane.bus.line import ALARM, Line, LineDown, readable
from controlplane.errors import ControlPlaneError, Refused, Unreachable
from controlplane_schemas.timing import HOLD_SECONDS

FOREVER = float("inf")
_CHECK_WITH = {
    "job.submit": "cplane jobs --all",
    "job.submit_many": "cplane jobs --all",
    "job.cancel": "cplane show",
    "job.signal": "cplane logs",
    "job.hold": "cplane show",
    "job.release": "cplane show",
    "job.rerun": "cplane jobs --all",
    "node.remove": "cplane nodes",
    "node.drain": "cplane nodes",
    "node.resume": "cplane nodes",
    "reservation.create": "cplane reservation list",
    "reservation.delete": "cplane reservation list",
    "topology.create": "cplane topo list",
    "topo.drive": "cplane topo state",
}
"""The requests that change something, and how to see whether they did."""
_MAY_BE_HELD = (
    "job.wait",
    "output.locate",
    "output.read",
    "input.write",
    "events.read",
    "topo.drive",
    "topo.watch",
    "topo.state",
    "workload.add",
    "workload.poll",
)
_ANSWER_SECONDS = 2.0
_NOTICE_SECONDS = 1.0
_ALARM_SECONDS = 0.5
"""For how long an alarm is waited out, in case it is a passing one."""
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
_DEAD_LINE_SECONDS = 12.0
_ROUND_TRIP_SECONDS = 0.1
_WINDOW = 750
"""Three of the manager's turns, so that it, a gateway and the client can all be at work."""


class Call:
    def __init__(self, request: dict[str, Any], patience: float, outlasts_alarm: bool) -> None:
        self.request = request
        self.outlasts_alarm = outlasts_alarm
        self.alarm_since: float | None = None
        self.hindered = 0.0
        self.reply: dict[str, Any] | None = None
        self.error: ControlPlaneError | None = None
        self.began = time.monotonic()
        self.hold = HOLD_SECONDS if request["type"] in _MAY_BE_HELD else 0.0
        self.give_up = self.began + patience
        self.send_at = 0.0
        self.unanswered = 0
        """Copies that went out and were not returned."""
        self.pause = _SHORTEST_PAUSE
        self.obstacle: str | None = None
        self.was_told = False

    @property
    def done(self) -> bool:
        return self.reply is not None or self.error is not None

    @property
    def deadline(self) -> float:
        if self.alarm_since is None or self.give_up == FOREVER:
            return self.give_up + (0.0 if self.obstacle else self.hold)
        if self.outlasts_alarm:
            return FOREVER
        # A copy that is out could be applied until it expires, so nobody is told no before then.
        return self.give_up if self.may_be_applied else min(self.give_up, self.alarm_since + _ALARM_SECONDS)

    @property
    def may_be_applied(self) -> bool:
        return self.unanswered > 0 and self.request["type"] in _CHECK_WITH

    def result(self) -> dict[str, Any]:
        if self.reply is None:
            raise self.error or AssertionError("the call is still open")
        return self.reply

    def postpone(self, seconds: float) -> None:
        self.began += seconds
        self.give_up += seconds

    def hinder(self, obstacle: str, now: float, jitter: float) -> None:
        self.note(obstacle, now)
        self.hindered, self.send_at = now, now + self.pause * jitter
        self.pause = min(2 * self.pause, _LONGEST_PAUSE)

    def note(self, obstacle: str | None, now: float) -> None:
        if obstacle and obstacle.startswith(ALARM):
            self.alarm_since = self.alarm_since or now
        elif self.alarm_since is not None:
            if self.outlasts_alarm:
                self.postpone(now - max(self.began, self.alarm_since))
            self.alarm_since = None
        self.obstacle = obstacle

    def trouble(self) -> str:
        return self.obstacle or _silence(self.request)


def _jitter() -> float:
    """From a half to one. Importing `random` would slow every command."""
    return 0.5 + os.urandom(1)[0] / 510


def _silence(request: dict[str, Any]) -> str:
    if request["type"] in ("output.read", "input.write"):
        return f"node {request['node']} does not answer"
    return f"no {'device controller' if request['type'].startswith('topo.') else 'manager'} answers"


class Session:
    def __init__(self, open_line: Callable[[], Line], patience: float, notify: Callable[[str], None]) -> None:
        self.patience = patience
        self.notify = notify
        self._open_line = open_line
        self._line: Line | None = None
        self._has_connected = False
        self._heard = self._reviewed = 0.0
        self._calls: dict[str, Call] = {}
        self._clock_offset = 0.0
        self._told: set[str] = set()

    def connect(self) -> None:
        """Otherwise the first request does this."""
        try:
            self._line, self._has_connected = self._line or self._open_line(), True
        except LineDown as error:
            raise Unreachable(str(error)) from None

    def start(self, request: dict[str, Any], patience: float | None = None, outlasts_alarm: bool = False) -> Call:
        """A broker's alarm soon ends a call that has a limit, unless it `outlasts_alarm`: then its clock stops."""
        if not self._calls:
            self._discard_stale()
        patience = self.patience if patience is None else patience
        call = Call({**request, "id": os.urandom(12).hex()}, patience, outlasts_alarm or request["type"] == "job.wait")
        self._calls[call.request["id"]] = call
        return call

    def _discard_stale(self) -> None:
        """Notice now if the line has broken while idle, so that nothing is sent into it."""
        self._heard = time.monotonic()
        try:
            while self._line and self._line.receive():
                pass
        except LineDown:
            self.close()

    def drop(self, call: Call) -> None:
        self._calls.pop(call.request["id"], None)

    def call(self, request: dict[str, Any], patience: float | None = None) -> dict[str, Any]:
        (reply,) = self.call_many([request], patience)
        return reply

    def call_many(
        self, requests: Iterable[dict[str, Any]], patience: float | None = None, until: float = FOREVER
    ) -> Iterator[dict[str, Any]]:
        with contextlib.closing(self.complete(requests, patience, until)) as calls:
            yield from (call.result() for call in calls)

    def pages(
        self, first: dict[str, Any], request: dict[str, Any], patience: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """The replies to `first`, and then to `request` after each in turn, for as long as there are `more`.

        A caller that goes on past the first will want them all, so each later one is fetched during the one before.
        """
        page = self.call(first)
        yield page
        if not page["more"]:
            return
        page = self.call({**request, "after": page["after"]}, patience)
        while page["more"]:
            call = self.start({**request, "after": page["after"]}, patience)
            try:
                self.pump(0)
                yield page
                while not call.done:
                    self.pump()
            finally:
                self.drop(call)
            page = call.result()
        yield page

    def complete(
        self,
        requests: Iterable[dict[str, Any]],
        patience: float | None = None,
        until: float = FOREVER,
        at_once: int = _WINDOW,
    ) -> Generator[Call, None, None]:
        """Keep many in flight, and yield each in order once it is done. `until` is on the monotonic clock."""
        requests, window = iter(requests), deque[Call]()
        try:
            while True:
                window.extend(self.start(each, patience) for each in itertools.islice(requests, at_once - len(window)))
                if not window:
                    return
                while not window[0].done:
                    # Even a timeout of zero allows for one round trip.
                    left = max(until, max(window[0].began, self._heard) + _ROUND_TRIP_SECONDS) - time.monotonic()
                    if left <= 0:
                        raise TimeoutError("the time to wait has run out")
                    self.pump(min(left, _NOTICE_SECONDS))
                while window and window[0].done:
                    yield window.popleft()
        finally:
            for call in window:
                self.drop(call)

    def pump(self, timeout: float = _NOTICE_SECONDS, watch: Iterable[int] = ()) -> set[int]:
        """Send what is due, and take what has arrived. Returns those of `watch` that are readable."""
        ready: set[int] = set()
        try:
            self._send_due()
            if not self._receive():
                wake = min((min(call.send_at, call.deadline) for call in self._calls.values()), default=FOREVER)
                timeout = min(timeout, wake - time.monotonic())
            else:
                timeout = 0
            ready = readable([*watch, *([self._line.fileno()] if self._line else ())], timeout)
            if self._line and self._line.fileno() in ready:
                self._receive()
        except LineDown as error:
            self.close()
            if not self._has_connected:
                raise Unreachable(str(error)) from None
            jitter = _jitter()
            for call in self._calls.values():
                call.hinder(str(error), time.monotonic(), jitter)
        self._review(time.monotonic())
        return ready

    def _send_due(self) -> None:
        now = time.monotonic()
        due = [call for call in self._calls.values() if call.send_at <= now]
        # Time in which the caller did other things, and nothing was sent or read, is no sign of an outage.
        for call in self._calls.values() if (away := now - self._reviewed) > _ANSWER_SECONDS else ():
            call.postpone(min(away, now - call.began))
        if not due:
            return
        if self._line and now - self._heard > _DEAD_LINE_SECONDS:
            self._line.abandon()  # A connection can die without a word, as when the broker's machine loses power.
            self.close()
        if self._line is None:
            self._line, self._has_connected = self._reopen(), True
            now = self._heard = time.monotonic()
        for call in due:
            call.unanswered += 1
            call.send_at = now + call.hold + _ANSWER_SECONDS
            if call.request["type"] in _CHECK_WITH and call.give_up < FOREVER:
                call.request["expires"] = time.time() + self._clock_offset + call.give_up - now
        self._line.send([call.request for call in due])

    def _reopen(self) -> Line:
        try:
            return self._open_line()
        except Refused as refusal:
            if not self._has_connected:
                raise
            raise LineDown(str(refusal)) from None  # A broker that is being rebuilt lacks its accounts for a while.

    def _receive(self) -> bool:
        replies = self._line.receive() if self._line else []
        jitter = _jitter() if replies else 1.0  # One for all, so that those sent together are repeated together.
        for reply in replies:
            self._heard = time.monotonic()
            if reply["to"] is None:
                for each in list(self._calls.values()):
                    self._take(each, reply, jitter)
            elif call := self._calls.get(reply["to"]):
                self._take(call, reply, jitter)
        return bool(replies)

    def _take(self, call: Call, reply: dict[str, Any], jitter: float) -> None:
        code = reply.get("code")
        if code == "working":
            call.note(None, time.monotonic())
            call.postpone(time.monotonic() - call.began)
            call.send_at = 0.0
            return
        if code in ("unroutable", "unavailable", "expired"):
            call.unanswered = max(0, call.unanswered - 1)
            obstacle = reply["message"] if code == "unavailable" else _silence(call.request)
            call.hinder(obstacle, time.monotonic(), jitter)
            if "time" in reply:
                self._clock_offset = reply["time"] - time.time()
            return
        if code is None:
            call.reply = reply
        else:
            call.error = Refused(code, reply["message"])
        for trouble in self._told & {call.obstacle, _silence(call.request)}:
            self._told.remove(trouble)
            for other in self._calls.values():  # They only wait for their next turn to be sent.
                other.was_told |= other.trouble() == trouble
        self.drop(call)

    def _review(self, now: float) -> None:
        self._reviewed = now
        for call in list(self._calls.values()):
            if call.alarm_since is not None and now - call.hindered > _LONGEST_PAUSE + _ANSWER_SECONDS:
                call.note(None, now)  # The last copy was not turned back, so the alarm is over.
            if now >= call.deadline:
                call.error = self.unreachable(call)
                self.drop(call)
            elif now - call.began > _NOTICE_SECONDS + (0.0 if call.obstacle else call.hold + _NOTICE_SECONDS):
                trouble = call.trouble()
                if trouble not in self._told and not call.was_told:
                    self._told.add(trouble)
                    left = "" if call.deadline == FOREVER else f" for {call.give_up - now:.0f} s"
                    self.notify(f"{trouble}; trying again{left}")

    @staticmethod
    def unreachable(call: Call) -> Unreachable:
        message = call.trouble()
        if message.startswith("no ") and message.endswith(" answers"):
            message += "; start one with `cplane serve`"
        elif message.startswith(ALARM):
            message += "; it takes nothing in until more of that is free on its machine"
        check = _CHECK_WITH.get(call.request["type"])
        if call.may_be_applied:
            return Unreachable(f"{message}\nthe command may have been applied; check with `{check}`", True)
        return Unreachable(f"{message}\nthe command was not applied" if check else message)

    def close(self) -> None:
        line, self._line = self._line, None
        if line:
            line.close()
