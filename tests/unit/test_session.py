"""The client's patience, on a line and a clock of the test's own."""

import itertools
import types

import pytest

from controlplane.bus.line import LineDown
from controlplane.client import session as sessions
from controlplane.client.results import Job
from controlplane.client.waiting import wait_for
from controlplane.errors import Refused, Unreachable

ALARM = {"code": "unavailable", "message": "the broker has an alarm (low on disk)"}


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

    def abandon(self):
        self.abandoned = self.now

    def close(self):
        pass

    def wait(self, _, timeout):
        self.now += max(timeout, 0)
        return set()


@pytest.fixture
def connect(monkeypatch):
    def make(answer, open_line=lambda line: line):
        line = Line(answer)
        monkeypatch.setattr(sessions, "time", types.SimpleNamespace(monotonic=lambda: line.now, time=lambda: line.now))
        monkeypatch.setattr(sessions, "readable", line.wait)
        return sessions.Session(lambda: open_line(line), 30, lambda _: None), line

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


@pytest.mark.parametrize("kind", ["job.submit", "cluster.status"])
def test_an_alarm_soon_ends_a_call_of_which_no_copy_is_out(connect, kind):
    session, line = connect(lambda *_: ALARM)
    with pytest.raises(Unreachable, match="low on disk") as raised:
        session.call({"type": kind})
    assert not raised.value.maybe_applied
    assert line.now < 1001


def test_a_command_that_an_alarm_caught_on_its_way_is_given_up_only_once_it_has_expired(connect):
    session, line = connect(lambda line, _: len(line.sent) > 1 and ALARM)
    with pytest.raises(Unreachable, match=r"(?s)low on disk.*may have been applied"):
        session.call({"type": "job.submit"})
    assert line.now >= line.sent[0]["expires"]


def test_a_wait_outlasts_an_alarm_and_keeps_its_patience_for_afterwards(connect):
    session, line = connect(lambda line, _: line.now < 1600 and ALARM)
    with pytest.raises(Unreachable, match="no manager answers"):
        session.call({"type": "job.wait"})
    assert 1630 <= line.now < 1640


def test_a_silent_line_is_left_for_another(connect):
    session, line = connect(lambda line, _: hasattr(line, "abandoned") and {"job": 1})
    assert session.call({"type": "job.submit"})["job"] == 1
    assert line.abandoned > 1010


@pytest.mark.parametrize("error", [LineDown("down"), Refused("access_refused", "no such account yet")])
def test_a_lost_line_is_opened_again_after_growing_and_uneven_pauses(connect, error):
    tries = []

    def open_line(line):
        tries.append(line.now)
        if len(tries) > 1 and line.now < 1020:
            raise error
        return line

    session, _ = connect(lambda *_: {"job": 1}, open_line)
    session.connect()
    session.close()
    assert session.call({"type": "job.submit"})["job"] == 1
    pauses = [round(later - earlier, 6) for earlier, later in itertools.pairwise(tries[1:])]
    assert pauses[0] < 0.05 < 0.25 <= min(pauses[6:]) < max(pauses[6:]) <= 0.5


def test_a_waiter_outlasts_leaders_that_each_go_before_a_held_question_is_answered(connect):
    def answer(line, request):
        is_over = line.now > 1100
        if is_over or not request["hold"]:
            return {"job": {**dict.fromkeys([*Job._fields, "index"]), "ended": line.now if is_over else None}}
        return None

    session, _ = connect(answer)
    (job,) = wait_for(session, [{"job": 1}], known=False)
    assert job.ended > 1100


def pages_of(line, request):
    after = request.get("after", 0) + 1
    return {"after": after, "more": after < 4}


def test_later_pages_are_fetched_ahead_but_the_second_only_when_it_is_wanted(connect):
    session, line = connect(pages_of)
    pages = session.pages({"type": "job.list"}, {"type": "job.list"})
    assert [(page["after"], len(line.sent)) for page in pages] == [(1, 1), (2, 3), (3, 4), (4, 4)]


def test_a_page_that_was_fetched_in_vain_is_not_asked_for_again(connect):
    session, line = connect(lambda line, request: request.get("after") != 2 and pages_of(line, request))
    pages = session.pages({"type": "job.list"}, {"type": "job.list"})
    assert [next(pages)["after"], next(pages)["after"]] == [1, 2]
    pages.close()
    for _ in range(10):
        session.pump()
    assert len(line.sent) == 3
