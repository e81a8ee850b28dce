"""The envelope: `{"v": 1, "events": [...]}`, then a NUL and raw bytes if any event has `data`.

On the wire an event's `data` is its length, and the bytes of all events follow the JSON in order.
"""

import itertools
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from controlplane_schemas.limits import BATCH_BYTES, MAX_MESSAGE_BYTES

VERSION = 1
PROBE = b'{"v":%d,"events":[]}' % VERSION
"""A message that asks nothing. The broker's reaction tells of an alarm, or that no queue is bound."""
FRAME_LENGTH = struct.Struct("!I")
"""Precedes each message on a Unix socket."""

Event = Mapping[str, Any]

# ASCII escapes carry the surrogates that stand for non-UTF-8 bytes in arguments and environments.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class InvalidEvent(ValueError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def error_reply(request_id: str | None, code: str, message: str) -> Event:
    return {"type": "reply.error", "to": request_id, "code": code, "message": message}


def _opening(header: Mapping[str, object]) -> str:
    return to_json({"v": VERSION, **header})[:-1] + ',"events":['


_PLAIN_OPENING = _opening({})


def encode(events: Iterable[Event], **header: str | list[str]) -> Iterator[bytes]:
    """Pack events in order into as few messages as the batch size allows."""
    opening = _opening(header) if header else _PLAIN_OPENING
    texts: list[str] = []
    blobs: list[bytes] = []
    size = 0
    for event in events:
        data = event.get("data")
        text = to_json(event if data is None else {**event, "data": len(data)})
        length = len(text) + len(data or b"")
        if texts and size + length > BATCH_BYTES:
            yield _join(opening, texts, blobs)
            texts, blobs, size = [], [], 0
        texts.append(text)
        if data:
            blobs.append(data)
        size += length
    if texts:
        yield _join(opening, texts, blobs)


def _join(opening: str, texts: list[str], blobs: list[bytes]) -> bytes:
    head = f"{opening}{','.join(texts)}]}}".encode()
    return b"".join([head, b"\0", *blobs]) if blobs else head


def split(data: bytes, sizes: Iterable[int]) -> list[bytes]:
    """The pieces that were joined into one event's `data`."""
    return [data[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InvalidEvent("too_large", f"the message is {size:,} bytes, and the limit is {limit:,}")


def decode(body: bytes, limit: int = MAX_MESSAGE_BYTES) -> dict[str, Any]:
    """The envelope, with each event's bytes back in place. The events themselves are not yet validated."""
    check_size(len(body), limit)
    offset = body.find(b"\0") + 1 or len(body) + 1
    try:
        envelope = json.loads(body[: offset - 1].decode())
    except (ValueError, RecursionError) as error:
        raise InvalidEvent("malformed", f"the message is not valid JSON: {error}") from None
    if not isinstance(envelope, dict) or type(envelope.get("v")) is not int:
        raise InvalidEvent("malformed", 'the message must be a JSON object with a version number in "v"')
    if envelope["v"] != VERSION:
        raise InvalidEvent(
            "version",
            f"the message has protocol version {envelope['v']}, and its receiver speaks {VERSION}; "
            "upgrade whichever side is older",
        )
    events = envelope.get("events")
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise InvalidEvent("malformed", '"events" must be a list of objects')
    for event in events:
        length = event.get("data")
        if length is not None:
            if type(length) is not int or not 0 <= length <= max(0, len(body) - offset):
                raise InvalidEvent("malformed", '"data" must give the length of bytes that follow the JSON')
            event["data"] = body[offset : offset + length]
            offset += length
    return envelope
