"""Tells a sender that its requests reached nobody."""

from typing import Any

from controlplane_schemas import routes, wire


def by_key(requests: list[Any]) -> dict[str, list[wire.Event]]:
    groups: dict[str, list[wire.Event]] = {}
    for request in requests:
        groups.setdefault(routes.key_of(request), []).append(request)
    return groups


def bounces(requests: list[Any]) -> list[Any]:
    return [wire.error_reply(request["id"], "unroutable", "nobody is there to answer") for request in requests]
