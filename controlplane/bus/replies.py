"""What a client is given of a message on its reply key."""

from collections.abc import Iterable
from typing import Any

from controlplane_schemas import routes, wire
from controlplane_schemas.validation import request_id, validated


def _sent_and_valid(account: str | None, body: bytes) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    sent: list[dict[str, Any]] = []
    replies: list[dict[str, Any]] = []
    try:
        sent = wire.decode(body)["events"]
    except wire.InvalidEvent as fault:
        replies.append(dict(wire.error_reply(None, fault.code, str(fault))))
    for event in sent:
        try:
            replies.append(validated(event, routes.REPLIES))
        except wire.InvalidEvent as fault:
            replies.append(dict(wire.error_reply(request_id({"id": event.get("to")}), fault.code, str(fault))))
    return sent, [reply for reply in replies if routes.may_answer(account, reply)]


def valid_replies(account: str | None, body: bytes) -> list[dict[str, Any]]:
    """An invalid one becomes an error for its request, or for all of them if it names none."""
    return _sent_and_valid(account, body)[1]


def valid_messages(account: str | None, body: bytes) -> Iterable[bytes]:
    """The same, to be passed on. A message in which nothing had to change need not be encoded again."""
    sent, replies = _sent_and_valid(account, body)
    return [body] if replies and replies == sent else wire.encode(replies)
