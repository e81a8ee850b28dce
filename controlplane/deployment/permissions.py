"""The least that each kind of broker account needs, as RabbitMQ definitions. Writes follow from the route table."""

import base64
import hashlib
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypedDict

from controlplane_schemas import routes
from controlplane_schemas.names import node_of_account

VHOST = "cplane"
_NOTHING, _ANY = "^$", ".*"
Kind = Literal["manager", "controller", "gateway", "user", "node"]


class Account(TypedDict):
    kind: Kind
    password: str | None
    """None once it has been revoked."""
    salt: str


class _Rights(NamedTuple):
    queues: str
    writes: dict[str, str]
    reads: dict[str, str]
    """Both by exchange: a pattern for the keys."""


def _exactly(*names: str) -> str:
    return f"^({'|'.join(map(re.escape, names))})$"


def _queue(name: str) -> str:
    return _exactly(*routes.with_spares(name))


def _sent_by(role: routes.Role) -> dict[str, str]:
    return {
        route.exchange: _ANY
        for route in routes.ROUTES.values()
        if role in route.senders and route.exchange in routes.EXCHANGES
    }


def _rights(name: str, kind: Kind) -> _Rights:
    replies = {routes.REPLIES: f"^{re.escape(routes.reply_key(name, ''))}"}
    if kind == "node":
        node, reads = node_of_account(name), dict[str, list[str]]()
        for exchange, key in routes.node_bindings(node):
            reads.setdefault(exchange, []).append(key)
        writes = {**_sent_by("node"), routes.REPORTS: _exactly(routes.node_key(node)), routes.DEAD: _ANY}
        return _Rights(_queue(routes.node_queue(node)), writes, {at: _exactly(*keys) for at, keys in reads.items()})
    if kind == "controller":
        reads_of_controller = {**replies, routes.COMMANDS: _exactly(routes.CONTROLLER_KEY)}
        return _Rights(_queue(routes.CONTROLLER_QUEUE), {**_sent_by(kind), routes.DEAD: _ANY}, reads_of_controller)
    return _Rights(f"^{re.escape(routes.reply_queue(name, ''))}", _sent_by("user"), {**replies, routes.EVENTS: _ANY})


def _password_hash(account: Account) -> str:
    """An empty one matches no password."""
    if account["password"] is None:
        return ""
    salt = bytes.fromhex(account["salt"])
    return base64.b64encode(salt + hashlib.sha256(salt + account["password"].encode()).digest()).decode()


def definitions(accounts: Mapping[str, Account]) -> dict[str, Any]:
    """Importing them only adds and changes, so a revoked account stays in them, with no password and no rights."""
    users, permissions, topics = [], [], []
    for name, account in accounts.items():
        hashed = {"password_hash": _password_hash(account), "hashing_algorithm": "rabbit_password_hashing_sha256"}
        users.append({"name": name, **hashed, "tags": ""})
        whose = {"user": name, "vhost": VHOST}
        if account["password"] is None or account["kind"] == "manager":
            pattern = _NOTHING if account["password"] is None else r"^cplane\."
            permissions.append({**whose, "configure": pattern, "write": pattern, "read": pattern})
            continue
        queues, writes, reads = _rights(name, account["kind"])
        write, read = f"{queues}|{_exactly(*writes)}", f"{queues}|{_exactly(*reads)}"
        permissions.append({**whose, "configure": queues, "write": write, "read": read})
        topics += [
            {**whose, "exchange": at, "write": writes.get(at, _NOTHING), "read": reads.get(at, _NOTHING)}
            for at in writes | reads
        ]
    return {"vhosts": [{"name": VHOST}], "users": users, "permissions": permissions, "topic_permissions": topics}
