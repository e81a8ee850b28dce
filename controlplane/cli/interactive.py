"""This end of `run --pty`: the user's terminal passes every key on, and is as it was afterwards."""

import re
import signal
from collections.abc import Callable

from controlplane.client.results import Output
from controlplane.client.sender import InputSender
from controlplane_agents.steps.caller import RawTerminal, window_size

_ESCAPE = re.compile(rb"[\r\n]~\.")


def window() -> dict[str, int]:
    return dict(zip(("rows", "columns"), window_size(), strict=True))


class Interactive(RawTerminal):
    def __init__(self, hang_up: Callable[[], None]) -> None:
        super().__init__()
        self._hang_up = hang_up
        self._window: dict[str, int] | None = None
        self._last_keys = b"\r"
        self._has_hung_up = False
        signal.signal(signal.SIGWINCH, lambda *_: None)  # That wakes the loop.

    def follow(self, sender: InputSender) -> None:
        """Once the job is running. Until then, Ctrl-C cancels it."""
        if not self._has_hung_up:
            self.enter()
        if self._window != (now := window()):
            self._window = now
            sender.resize(now)

    def watch_keys(self, data: bytes) -> None:
        """As with ssh, `~.` at the start of a line is the way out when nothing else answers."""
        keys = self._last_keys + data
        self._last_keys = keys[-2:]
        if self.is_raw and _ESCAPE.search(keys):
            self._has_hung_up = True
            self.leave()
            self._hang_up()

    def shown(self, output: Output) -> Output:
        """Only rank 0 has a terminal to begin its lines for it."""
        return output._replace(data=output.data.replace(b"\n", b"\r\n")) if output.rank and self.is_raw else output
