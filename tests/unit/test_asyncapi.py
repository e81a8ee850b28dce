"""The protocol reference says what the receivers check."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from controlplane_schemas import asyncapi, routes, wire
from controlplane_schemas.validation import validated
from support.simulated import job_spec

REFERENCE = Path(__file__).parents[2] / "docs" / "asyncapi.json"
DOCUMENT = asyncapi.document()


def test_the_reference_is_current():
    is_current = REFERENCE.read_text() == asyncapi.text()
    assert is_current, "run `python -m controlplane_schemas.asyncapi > docs/asyncapi.json`"


def test_the_text_is_the_document():
    assert json.loads(asyncapi.text()) == DOCUMENT


def test_every_event_on_the_broker_has_its_exchange_and_senders():
    found = {}
    for operation in DOCUMENT["operations"].values():
        channel = DOCUMENT["channels"][operation["channel"]["$ref"].rpartition("/")[2]]
        for message in operation["messages"]:
            key = (message["$ref"].rpartition("/")[2], channel["bindings"]["amqp"]["exchange"]["name"])
            found.setdefault(key, set()).add(operation["tags"][0]["name"])
    on_broker = {kind: route for kind, route in routes.ROUTES.items() if route.exchange != routes.KEEPER_LINK}
    assert found == {(kind, route.exchange): set(route.senders) for kind, route in on_broker.items()}


def test_fields_keep_their_docstrings_through_inheritance():
    properties = DOCUMENT["components"]["schemas"]["jobs.Cancel"]["properties"]
    assert all("description" in properties[name] for name in ("id", "expires", "index", "signal"))


def submit(**options):
    return {"type": "job.submit", "id": "c1", "spec": job_spec(**options)}


@pytest.mark.parametrize(
    ("event", "is_valid"),
    [
        (submit(), True),
        (submit(env={"A": "b"}, time_limit=1.5, nodelist=["n1"], newer=1), True),
        (submit(tasks=0), False),
        (submit(env={"A": 1}), False),
        (submit(programs=[]), False),
        (submit(nodelist=["a b"]), False),
        (submit(distribution="random"), False),
        ({"type": "job.cancel", "id": "c1", "job": 1, "index": None}, True),
        ({"type": "job.cancel", "id": "c1", "job": None}, False),
        ({"type": "job.cancel", "job": 1}, False),
        ({"type": "job.ended", "seq": 1, "time": 1.0, "job": 1, "state": "failed"}, True),
        ({"type": "job.ended", "seq": 1, "time": 1.0, "job": 1, "state": "over"}, False),
    ],
)
def test_the_reference_and_the_receiver_agree(event, is_valid):
    schema = {**DOCUMENT["components"]["messages"][event["type"]]["payload"], "components": DOCUMENT["components"]}
    assert Draft7Validator(schema).is_valid(json.loads(next(wire.encode([event])))) == is_valid
    try:
        accepted = bool(validated(event, *routes.EXCHANGES))
    except wire.InvalidEvent:
        accepted = False
    assert accepted == is_valid
