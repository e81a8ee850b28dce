"""Where one of our HTTP servers listens."""

import re
from typing import NamedTuple

from controlplane.errors import UsageError

LOOPBACK = "127.0.0.1"


class Endpoint(NamedTuple):
    host: str
    port: int
    """0 for any that is free."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(text: str) -> Endpoint:
    label = r"[A-Za-z0-9_-]{1,63}"
    match = re.fullmatch(rf"(?:({label}(?:\.{label})*):|\[([0-9A-Fa-f:.]+)\]:)?([0-9]{{1,5}})", text.strip())
    if not match or int(match[3]) > 65535:
        raise UsageError(f"{text[:60]!r} is not PORT, for the loopback, or HOST:PORT, such as 0.0.0.0:9464")
    return Endpoint(match[1] or match[2] or LOOPBACK, int(match[3]))
