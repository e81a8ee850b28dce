import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane.bus.replies import valid_messages
from controlplane_schemas import wire
from controlplane_schemas.limits import BATCH_BYTES

texts = st.text() | st.binary().map(lambda raw: raw.decode(errors="surrogateescape"))
events = st.fixed_dictionaries({"text": texts, "number": st.integers()}, optional={"data": st.binary()})


def fault_in(body, *limit):
    with pytest.raises(wire.InvalidEvent) as raised:
        wire.decode(body, *limit)
    return raised.value


@given(st.lists(events, min_size=1))
def test_any_text_and_bytes_survive_the_round_trip(sent):
    (body,) = wire.encode(sent)
    assert wire.decode(body)["events"] == sent


def test_the_format_is_json_then_a_nul_then_raw_bytes():
    bodies = wire.encode([{"data": b"\0\xff"}, {"data": b"z"}], **{"as": "alice"})
    assert list(bodies) == [b'{"v":1,"as":"alice","events":[{"data":2},{"data":1}]}\0\0\xffz']


def test_no_events_make_no_message():
    assert list(wire.encode([])) == []


def test_batches_are_capped_and_a_large_event_travels_alone():
    sizes = [BATCH_BYTES // 3, BATCH_BYTES // 3, BATCH_BYTES // 2, 2 * BATCH_BYTES, 1]
    envelopes = [wire.decode(body) for body in wire.encode(({"data": bytes(size)} for size in sizes), to="x")]
    batches = [[len(event["data"]) for event in envelope["events"]] for envelope in envelopes]
    assert batches == [sizes[:2], [sizes[2]], [sizes[3]], [1]]
    assert {envelope["to"] for envelope in envelopes} == {"x"}


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\0",
        b"\xff",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"events":[]}',
        b'{"v":true,"events":[]}',
        b'{"v":1}',
        b'{"v":1,"events":[1]}',
        b'{"v":1,"events":[{"data":1}]}',
        b'{"v":1,"events":[{"data":-1}]}\0a',
        b'{"v":1,"events":[{"data":"a"}]}\0a',
        b'{"v":1,"events":[{"data":1},{"data":1}]}\0a',
    ],
)
def test_a_damaged_message_is_malformed(body):
    assert fault_in(body).code == "malformed"


def test_a_newer_version_is_refused_before_its_contents_are_judged():
    fault = fault_in(b'{"v":2,"batch":{}}')
    assert fault.code == "version"
    assert "version 2" in str(fault)


def test_an_oversized_message_is_refused_with_the_numbers():
    body = b'{"v":1,"events":[]}'.ljust(1000)
    assert wire.decode(body, 1000)["events"] == []
    fault = fault_in(body, 999)
    assert (fault.code, str(fault)) == ("too_large", "the message is 1,000 bytes, and the limit is 999")


@given(st.lists(events, min_size=1), st.data())
def test_a_message_that_is_cut_short_never_yields_other_events(sent, data):
    (body,) = wire.encode(sent)
    cut = body[: data.draw(st.integers(0, len(body)))]
    with contextlib.suppress(wire.InvalidEvent):
        assert wire.decode(cut)["events"] == sent


ACCEPTED = {"type": "reply.accepted", "to": "c1"}


def passed_on(account, event):
    return [
        each for body in valid_messages(account, next(wire.encode([event]))) for each in wire.decode(body)["events"]
    ]


def test_a_gateway_passes_on_only_what_is_valid_and_allowed():
    assert passed_on("head", ACCEPTED) == passed_on("head", {**ACCEPTED, "code": "smuggled"}) == [ACCEPTED]
    assert [each["code"] for each in passed_on("head", {**ACCEPTED, "job": -1})] == ["invalid"]
    assert passed_on("node.n1", ACCEPTED) == []
