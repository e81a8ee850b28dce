from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from marshmallow import Schema, ValidationError

from controlplane_schemas import routes, wire
from controlplane_schemas.events.nodes import PartReport
from controlplane_schemas.validation import declarations, request_id, schema_for, validated
from controlplane_schemas.wire import InvalidEvent
from support.simulated import job_spec

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def submit(**options):
    return {"type": "job.submit", "id": "c1", "spec": job_spec(**options)}


def fault_in(event):
    with pytest.raises(InvalidEvent) as raised:
        validated(event, routes.COMMANDS)
    return raised.value


def test_every_routed_event_has_a_schema_and_every_schema_a_route():
    assert declarations().keys() == routes.ROUTES.keys()
    assert all(schema_for(declaration).fields["type"].required for declaration in declarations().values())


def test_a_valid_event_is_unchanged():
    event = submit(env={"A": "\udcff"}, nodelist=["n1"], time_limit=1.5, exclusive=True, distribution="cyclic")
    assert validated(event, routes.COMMANDS) == event


def test_unknown_fields_are_dropped_at_every_depth():
    assert validated({**submit(newer=1), "newer": 2}, routes.COMMANDS) == submit()


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tasks": 0}, "programs.0.tasks"),
        ({"tasks": True}, "programs.0.tasks"),
        ({"tasks": 1.5}, "programs.0.tasks"),
        ({"tasks": "1"}, "programs.0.tasks"),
        ({"programs": []}, "programs"),
        ({"programs": [{"argv": [], "tasks": 1}]}, "programs.0.argv"),
        ({"programs": [{"argv": "ls", "tasks": 1}]}, "programs.0.argv"),
        ({"programs": [{"argv": [1], "tasks": 1}]}, "programs.0.argv"),
        ({"programs": [{"tasks": 1}]}, "programs.0.argv"),
        ({"cwd": None}, "cwd"),
        ({"cwd": "/a\0"}, "cwd"),
        ({"env": {"A": 1}}, "env"),
        ({"nodelist": ["n1\n"]}, "nodelist.0"),
        ({"nodelist": ["#"]}, "nodelist.0"),
        ({"time_limit": float("nan")}, "time_limit"),
        ({"time_limit": 10**400}, "time_limit"),
        ({"time_limit": -1}, "time_limit"),
        ({"time_limit": -0.5}, "time_limit"),
        ({"time_limit": None}, "time_limit"),
        ({"time_limit": float("inf")}, "time_limit"),
        ({"memory_limit": None}, "memory_limit"),
        ({"memory_limit": {"mib": 2**53 + 1, "per": "node"}}, "memory_limit.mib"),
        ({"distribution": "plane"}, "distribution"),
    ],
)
def test_a_bad_field_is_named(options, field):
    fault = fault_in(submit(**options))
    assert fault.code == "invalid"
    assert str(fault).startswith(f"invalid job.submit: spec.{field}: ")


@pytest.mark.parametrize("number", [2**63, -(2**63) - 1])
def test_a_list_may_not_hold_an_integer_that_the_store_cannot(number):
    assert "open: " in str(fault_in({"type": "output.locate", "id": "q", "job": 1, "open": [1, number]}))


def test_null_is_allowed_only_where_it_is_declared():
    event = {"type": "job.show", "id": "q", "job": 1, "index": None}
    assert validated(event, routes.COMMANDS) == event
    assert "job: " in str(fault_in({**event, "job": None}))


def test_an_error_stays_short_and_quotes_no_value():
    message = str(fault_in(submit(nodelist=["secret!"] * 5000)))
    assert len(message) < 500
    assert "secret" not in message


@pytest.mark.parametrize("kind", ["job.teleport", None, ["job.submit"], pytest.param("x" * 10_000, id="long")])
def test_an_unknown_type_is_refused(kind):
    fault = fault_in({"type": kind})
    assert fault.code == "unknown_event"
    assert len(str(fault)) < 200


def test_an_event_on_the_wrong_exchange_is_refused():
    assert fault_in({"type": "node.resync", "cluster": "c", "epoch": 1}).code == "misrouted"


@given(st.data())
def test_any_json_is_either_refused_or_fit_to_be_sent_on(data):
    for kind in data.draw(st.lists(st.sampled_from(sorted(routes.ROUTES)), min_size=3, max_size=3)):
        names = st.sampled_from(sorted(declarations()[kind].__annotations__))
        event = {**data.draw(st.dictionaries(names, json_values)), "type": kind}
        try:
            loaded = validated(event, routes.ROUTES[kind].exchange)
        except InvalidEvent as fault:
            assert fault.code == "invalid"
        else:
            assert wire.decode(next(wire.encode([loaded])))["events"] == [loaded]


@pytest.mark.parametrize(("given_id", "found"), [("a-1", "a-1"), ("a.b", None), ("", None), (7, None)])
def test_only_a_well_formed_id_is_echoed(given_id, found):
    assert request_id({"id": given_id}) == found


@given(st.data())
def test_the_short_cut_gives_marshmallows_own_verdict(data):
    def verdict(load, event):
        try:
            return load(event)
        except ValidationError as error:
            return error.messages

    schema = schema_for(PartReport)
    odd = data.draw(st.dictionaries(st.sampled_from([*schema.fields, "newer"]), json_values, max_size=2))
    for event in ({"launch": 1, "state": "ended", "elapsed": 1.0, **odd}, {"launch": True, "state": "ended"}, odd):
        assert verdict(schema.load, event) == verdict(partial(Schema.load, schema), event)
