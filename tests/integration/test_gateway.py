"""The gateway's socket, on both buses."""

import json

import pytest

from controlplane_agents.runtime.sockets import connect_to
from controlplane_schemas import wire
from support.broker import wait_until
from support.messages import BAD_MESSAGES


@pytest.mark.parametrize("code", BAD_MESSAGES)
def test_bad_events_at_a_gateway_are_answered(cluster, code):
    if cluster.broker and "gateway" not in cluster.daemons:
        cluster.start("gateway", "serve", "gateway")
    path = cluster.home / ("" if cluster.broker else "embedded") / "gateway.sock"
    wait_until(lambda: not cluster.cplane("status", "--broker", f"unix:{path}").returncode, "the gateway to connect")
    body = BAD_MESSAGES[code]
    with connect_to(str(path)) as connection, connection.makefile("rb") as replies:
        connection.sendall(wire.FRAME_LENGTH.pack(len(body)) + body[:1000])  # A long one is refused by its length.
        reply = json.loads(replies.read(*wire.FRAME_LENGTH.unpack(replies.read(4))))
    assert reply["events"][0]["code"] == code
    assert len(json.loads(cluster.ok("nodes", "--json", "--broker", f"unix:{path}"))) == 2
