"""Values that ranks exchange, as bytes with a leading tag. They are data, and never code."""

import json
from typing import Any

TEXT, BYTES, JSON = b"s", b"b", b"j"


def encode(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return BYTES + bytes(value)
    # JSON can carry any surrogate, and UTF-8 only those that stand for bytes.
    if isinstance(value, str) and value.isprintable():
        return TEXT + value.encode()
    return JSON + json.dumps(value).encode()


def decode(data: bytes) -> Any:
    tag, body = data[:1], data[1:]
    if tag == TEXT:
        return body.decode(errors="surrogateescape")
    return json.loads(body) if tag == JSON else body
