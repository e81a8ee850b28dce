"""Equal nodes, each with a full-duplex link to one backbone."""

import re
from dataclasses import dataclass
from math import inf

from controlplane.errors import UsageError
from controlplane.workloads.model import MAX_NODES, MAX_TIME

_DECIMAL = {prefix: 1000.0**power for power, prefix in enumerate(("", "k", "M", "G", "T", "P", "E", "Z", "Y"))}
_BINARY = {f"{prefix.upper()}i": 1024.0**power for power, prefix in enumerate(_DECIMAL) if prefix}
_WORDS = ("", "kilo", "mega", "giga", "tera", "peta", "exa", "zeta", "yotta")
_FLOPS = {
    **{f"{prefix}f": scale for prefix, scale in _DECIMAL.items()},
    **{f"{word}flops": 1000.0**power for power, word in enumerate(_WORDS)},
}
_BYTES_A_SECOND = {
    prefix + unit: scale * size
    for prefix, scale in {**_DECIMAL, **_BINARY, "K": 1000.0}.items()
    for unit, size in (("Bps", 1), ("bps", 0.125))
}
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12}


def _quantity(text: str, units: dict[str, float], example: str) -> float:
    match = re.fullmatch(r"((?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,3})?)\s*(\w*)", text.strip())
    if not match or (match[2] and match[2] not in units):
        raise UsageError(f"{text[:40]!r} is not an amount such as {example}")
    return float(match[1]) * units.get(match[2], 1)


def parse_flops(text: str) -> float:
    return _quantity(text, _FLOPS, "1Gf or 500Mf")


def parse_bandwidth(text: str) -> float:
    return inf if text.strip().lower() == "inf" else _quantity(text, _BYTES_A_SECOND, "125MBps or 10Gbps")


def parse_latency(text: str) -> float:
    return _quantity(text, _SECONDS, "50us or 1ms")


@dataclass(frozen=True, slots=True)
class Platform:
    nodes: int | None = None
    """By default, as many as the workloads say."""
    flops: float = 1e9
    bandwidth: float = 125e6
    backbone: float = 2.25e9
    """Both in bytes a second."""
    latency: float = 600e-6
    """From one node to another."""

    def __post_init__(self) -> None:
        if self.nodes is not None and not (isinstance(self.nodes, int) and 1 <= self.nodes <= MAX_NODES):
            raise UsageError(f"a platform has from 1 to {MAX_NODES:,} nodes, not {self.nodes}")
        for name in ("flops", "bandwidth", "backbone"):
            if not getattr(self, name) >= 1:
                raise UsageError(f"a platform's {name} must be at least 1, not {getattr(self, name)}")
        if not 0 <= self.latency <= MAX_TIME:
            raise UsageError(f"a platform's latency must be from 0 to {MAX_TIME:g}, not {self.latency}")

    def seconds_for(self, most_flops: float, most_bytes: float, all_bytes: float) -> float:
        """Computing and traffic overlap, so the slowest of a node, a link and the backbone sets the pace."""
        slowest = max(most_flops / self.flops, most_bytes / self.bandwidth, all_bytes / self.backbone)
        return slowest + self.latency if all_bytes else slowest
