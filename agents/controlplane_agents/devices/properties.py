"""What `topo get` shows of a device's properties. The device may have put anything there."""

from collections.abc import Mapping
from typing import Any

from controlplane_schemas.limits import MAX_COMMAND_BYTES, MAX_KEY_LENGTH
from controlplane_schemas.wire import to_json

_LONGEST_VALUE = 4096
_ROW_OVERHEAD = 16


def row_bytes(key: str, value: str) -> int:
    return len(to_json(key)) + len(to_json(value)) + _ROW_OVERHEAD


def shown(properties: Mapping[Any, Any], wanted: str | None) -> dict[str, str]:
    """The key `wanted` and those under it, or all. Raises ValueError if they would not fit in a message."""
    found, size = {}, 0
    for name, value in properties.items():
        key = str(name)[:MAX_KEY_LENGTH]
        if wanted in (None, key) or key.startswith(f"{wanted}."):
            found[key] = str(value)[:_LONGEST_VALUE]
            size += row_bytes(key, found[key])
            if size > MAX_COMMAND_BYTES:
                raise ValueError(f"its properties take more than {MAX_COMMAND_BYTES:,} bytes; name a narrower key")
    return found
