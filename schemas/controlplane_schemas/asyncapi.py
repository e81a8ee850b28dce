"""The protocol as an AsyncAPI document: `python -m controlplane_schemas.asyncapi > docs/asyncapi.json`."""

import json
import re
from typing import Any

from controlplane_schemas import routes, wire
from controlplane_schemas.json_schemas import Json, JsonSchemas
from controlplane_schemas.validation import declarations

_LINE_WIDTH = 280
_NAMED_RECEIVERS = {
    routes.REPLIES: routes.reply_key("ACCOUNT", "TOKEN"),
    routes.ORDERS: routes.node_key("NODE"),
    routes.TRAFFIC: routes.node_key("NODE"),
}
_PARAMETERS = {
    "account": "The broker account that sent the request, percent-escaped.",
    "token": "The request's reply_to property.",
    "node": "The node's name, percent-escaped.",
    "job": "The job's id.",
}
_HEADERS = {
    "v": {"const": wire.VERSION},
    "as": {"type": "string", "description": "The user for whom a gateway's account acts."},
}
_DESCRIPTION = (
    "Each operation is what one kind of account may send. A message is a batch: it may hold any of its channel's "
    "events together, and its user_id property must name its sender's account. Receivers ignore unknown fields. "
    f"Orders for every node have the key `{routes.ALL_NODES_KEY}`. docs/protocol.md has the rules."
)


def _reference(*path: str) -> Json:
    return {"$ref": "/".join(["#", *path])}


def _channel(route: routes.Route) -> tuple[str, Json]:
    key = route.key({"node": "NODE", "job": "JOB"}) if route.key else _NAMED_RECEIVERS[route.exchange]
    address = re.sub(r"[A-Z]+", lambda word: f"{{{word[0].lower()}}}", key)
    exchange = {"name": route.exchange, "type": "topic"}
    channel: Json = {"address": address, "bindings": {"amqp": {"is": "routingKey", "exchange": exchange}}}
    if names := re.findall(r"{(\w+)}", address):
        channel["parameters"] = {name: {"description": _PARAMETERS[name]} for name in names}
    return f"{route.exchange.removeprefix('cplane.')}.{key.partition('.')[0].lower()}", {**channel, "messages": {}}


def _message(kind: str, event: Json) -> Json:
    events = {"type": "array", "items": {"allOf": [event, {"properties": {"type": {"const": kind}}}]}}
    envelope = _reference("components", "schemas", "envelope")
    return {"payload": {"allOf": [envelope, {"properties": {"events": events}}]}}


def document() -> Json:
    schemas = JsonSchemas("#/components/schemas/")
    channels: Json = {}
    operations: Json = {}
    messages: Json = {}
    for kind, route in sorted(routes.ROUTES.items()):
        if route.exchange not in routes.EXCHANGES:
            continue
        name, channel = _channel(route)
        messages[kind] = _message(kind, schemas.of(declarations()[kind]))
        channels.setdefault(name, channel)["messages"][kind] = _reference("components", "messages", kind)
        for role in route.senders:
            operation = {"action": "send", "tags": [{"name": role}], "channel": _reference("channels", name)}
            if route.exchange == routes.COMMANDS:
                operation["reply"] = {"channel": _reference("channels", "replies.account")}
            sent = operations.setdefault(f"{role}.to.{name}", {**operation, "messages": []})["messages"]
            sent.append(_reference("channels", name, "messages", kind))
    envelope = {"type": "object", "required": ["v", "events"], "properties": _HEADERS}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "controlplane", "version": str(wire.VERSION), "description": _DESCRIPTION},
        "defaultContentType": "application/json",
        "servers": {"broker": {"host": "localhost:5672", "protocol": "amqp", "protocolVersion": "0.9.1"}},
        "channels": dict(sorted(channels.items())),
        "operations": dict(sorted(operations.items())),
        "components": {"messages": messages, "schemas": {"envelope": envelope, **dict(sorted(schemas.named.items()))}},
    }


def _folded(value: Any, indent: str = "") -> str:
    """Whatever fits stays on one line, so that the change of one field is the change of one line."""
    line, inner = json.dumps(value), f"{indent}  "
    if len(line) <= _LINE_WIDTH or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        items = [_folded(item, inner) for item in value]
    else:
        items = [f"{json.dumps(key)}: {_folded(item, inner)}" for key, item in value.items()]
    return "\n".join([line[0], ",\n".join(inner + item for item in items), indent + line[-1]])


def text() -> str:
    return _folded(document()) + "\n"


if __name__ == "__main__":
    print(text(), end="")
