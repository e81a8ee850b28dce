"""The client's patience, on a line and a clock of the test's own."""

import types

import pytest

from controlplane.client import session as sessions
from controlplane.errors import Unreachable


class Line:
    def __init__(self, answer):
        self.now, self.sent, self._answer, self._replies = 1000.0, [], answer, []

    def fileno(self):
        return -1

    def send(self, requests):
        self.sent += [dict(request) for request in requests]
        self._replies += [{**reply, "to": each["id"]} for each in requests if (reply := self._answer(self, each))]

    def receive(self):
        replies, self._replies = self._replies, []
        return replies

    def close(self):
        pass

    def wait(self, _, timeout):
        self.now += max(timeout, 0)
        return set()


@pytest.fixture
def connect(monkeypatch):
    def make(answer):
        line = Line(answer)
        monkeypatch.setattr(sessions, "time", types.SimpleNamespace(monotonic=lambda: line.now, time=lambda: line.now))
        monkeypatch.setattr(sessions, "readable", line.wait)
        return sessions.Session(lambda: line, 30, lambda _: None), line

    return make


@pytest.mark.parametrize(("reply", "maybe"), [(None, True), ({"code": "unroutable", "message": ""}, False)])
def test_a_command_is_repeated_under_one_id_and_then_says_whether_it_may_have_been_applied(connect, reply, maybe):
    session, line = connect(lambda *_: reply)
    with pytest.raises(Unreachable) as raised:
        session.call({"type": "job.submit"})
    assert (raised.value.maybe_applied, line.now) == (maybe, pytest.approx(1030))
    assert len(line.sent) > 10
    assert len({(each["id"], round(each["expires"])) for each in line.sent}) == 1


def test_a_clock_that_is_behind_the_managers_does_not_expire_commands(connect):
    def manager(line, request):
        late = request["expires"] < line.now + 3600
        return {"code": "expired", "message": "", "time": line.now + 3600} if late else {"job": 1}

    session, _ = connect(manager)
    assert session.call({"type": "job.submit"})["job"] == 1


def test_time_that_the_caller_spends_elsewhere_uses_up_no_patience(connect):
    session, line = connect(lambda line, _: len(line.sent) > 1 and {"data": b""})
    call = session.start({"type": "output.read", "node": "n1"})
    line.now += 600
    while not call.done:
        session.pump()
    assert call.error is None
