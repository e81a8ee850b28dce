"""What a client is given of a message on its reply key."""

from typing import Any

from controlplane_schemas import routes, wire
from controlplane_schemas.validation import request_id, validated


def valid_replies(account: str | None, body: bytes) -> list[dict[str, Any]]:
    """An invalid one becomes an error for its request, or for all of them if it names none."""
    replies: list[dict[str, Any]] = []
    try:
        for event in wire.decode(body)["events"]:
            try:
                replies.append(validated(event, routes.REPLIES))
            except wire.InvalidEvent as fault:
                replies.append(dict(wire.error_reply(request_id({"id": event.get("to")}), fault.code, str(fault))))
    except wire.InvalidEvent as fault:
        replies.append(dict(wire.error_reply(None, fault.code, str(fault))))
    return [reply for reply in replies if routes.may_answer(account, reply)]
