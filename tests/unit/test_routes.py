from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane.bus.memory import topic_matches
from controlplane_schemas import routes
from controlplane_schemas.names import escape
from controlplane_schemas.validation import declarations


@pytest.mark.parametrize(
    ("event", "key"),
    [
        ({"type": "job.submit"}, "manager"),
        ({"type": "node.remove", "node": "n1"}, "manager"),
        ({"type": "output.read", "node": "n1"}, "node.n1"),
        ({"type": "node.hello", "node": "n1.example"}, "node.n1%2Eexample"),
        ({"type": "job.ended", "job": 7}, "job.7"),
    ],
)
def test_an_events_key_follows_from_its_contents(event, key):
    assert routes.key_of(event) == key


def test_an_event_for_a_named_receiver_has_no_key_of_its_own():
    with pytest.raises(ValueError, match="named receiver"):
        routes.key_of({"type": "node.orders"})


def test_users_send_commands_and_nothing_else():
    assert {route.exchange for route in routes.ROUTES.values() if "user" in route.senders} == {routes.COMMANDS}


def test_every_command_has_an_id_for_its_reply():
    commands = [kind for kind, route in routes.ROUTES.items() if route.exchange == routes.COMMANDS]
    assert [kind for kind in commands if "id" not in declarations()[kind].__required_keys__] == []


def test_public_events_have_no_field_for_private_data():
    public = [kind for kind, route in routes.ROUTES.items() if route.exchange == routes.EVENTS]
    fields = {name for kind in public for name in declarations()[kind].__annotations__}
    assert not fields & {"spec", "env", "argv", "data", "message"}


@given(st.text("ab.*#%/2E é", min_size=1))
def test_an_escaped_name_is_one_literal_word_that_no_other_name_gives(name):
    assert not set(escape(name)) & set(".*#/")
    assert unquote(escape(name)) == name
    assert topic_matches(["node", "*"], routes.node_key(name).split("."))


def test_a_reply_address_cannot_reach_into_another_account():
    assert routes.reply_key("a", "b.token") != routes.reply_key("a.b", "token")
