"""Bounds on what a definition may expand to, charged before the work is done."""

from controlplane.errors import UsageError
from controlplane_schemas import limits

MAX_EXPANDED_BYTES = 64 * limits.MIB


class Budget:
    def __init__(self) -> None:
        self._devices = self._sockets = self._text = 0

    def charge(self, where: str, devices: int = 0, sockets: int = 0, text: int = 0) -> None:
        self._devices += devices
        self._sockets += sockets
        self._text += text
        if self._devices > limits.MAX_DEVICES:
            excess = f"at least {self._devices:,} devices; the limit is {limits.MAX_DEVICES:,}"
        elif self._sockets > limits.MAX_SOCKETS:
            excess = f"at least {self._sockets:,} sockets and connections; the limit is {limits.MAX_SOCKETS:,}"
        elif self._text > MAX_EXPANDED_BYTES:
            excess = f"more text than the limit of {MAX_EXPANDED_BYTES // limits.MIB} MiB"
        else:
            return
        raise UsageError(f"{where}: the topology expands to {excess}")
