"""Requests from inside jobs. They come through the job's node, which speaks for the owner while the job runs there."""

from typing import Any, NamedTuple

from controlplane.manager.ledger import Send
from controlplane.manager.state import State
from controlplane_schemas import limits, routes, wire
from controlplane_schemas.events.nodes import NodeRequest
from controlplane_schemas.trust import speaks_for_node
from controlplane_schemas.validation import request_id, validated
from controlplane_schemas.wire import Event, InvalidEvent

_ALLOWED = ("job.", "node.list", "cluster.status", "events.read", "reservation.list")
_SEPARATOR = " "
"""No real reply key has one."""


class Unwrapped(NamedTuple):
    owner: str
    key: str
    """Stands in for a reply key, until `wrap`."""
    requests: list[Any]
    refusals: list[Event]


def unwrap(state: State, account: str, event: NodeRequest) -> Unwrapped | None:
    node = state.nodes.get(event["node"])
    step = node.steps.get(event["launch"]) if node else None
    if not (step and event["node"] in step.open and speaks_for_node(state.policy.trust, account, event["node"])):
        return None
    key = _SEPARATOR.join(map(str, (event["node"], event["launch"], event["connection"])))
    requests: list[Any] = []
    refusals: list[Event] = []
    try:
        sent = wire.decode(event["data"], limits.MAX_COMMAND_BYTES)["events"]
    except InvalidEvent as fault:
        sent, refusals = [], [wire.error_reply(None, fault.code, str(fault))]
    for request in sent:
        try:
            requests.append(_allowed(validated(request, routes.COMMANDS)))
        except InvalidEvent as fault:
            refusals.append(wire.error_reply(request_id(request), fault.code, str(fault)))
    return Unwrapped(step.allocation.job.row["owner"], key, requests, refusals)


def _allowed(request: dict[str, Any]) -> dict[str, Any]:
    if not request["type"].startswith(_ALLOWED):
        raise InvalidEvent(
            "forbidden", "inside a job, this needs a connection of its own; name the cluster with --broker"
        )
    if any(spec.get("attached") for spec in request.get("specs") or [request.get("spec", {})]):
        raise InvalidEvent("forbidden", "inside a job, start a step with `cplane run`, or submit a job and wait for it")
    return request


def wrap(state: State, send: Send) -> Send:
    """Any other reply passes as it is."""
    if not send.key or _SEPARATOR not in send.key:
        return send
    node, launch, connection = send.key.split(_SEPARATOR)
    answer = {"launch": int(launch), "connection": int(connection), "data": next(wire.encode([send.event]))}
    return Send({"type": "node.answer", **state.orders.stamp, **answer}, routes.node_key(node))
