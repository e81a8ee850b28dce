"""Joins the pieces that tasks write into whole lines, so that those of different tasks are never mixed."""

from collections.abc import Callable

from controlplane_schemas.limits import MIB

PARTIAL_LINE_SECONDS = 0.2
_LONGEST_LINE = 4 * MIB
_STDIO_BLOCK = 4096

_Writer = tuple[int | None, int, int, str]
StepNamer = Callable[[int], str]
"""Gives the label for a step's lines, or nothing to leave them out."""


class Lines:
    def __init__(
        self,
        write: Callable[[str, bytes], None],
        label: bool,
        alone: bool,
        several_ranks: bool,
        name_step: StepNamer | None = None,
        label_width: int = 0,
    ) -> None:
        """`alone`: only one task writes, so its bytes can pass as they come."""
        self._write = write
        self._label = label
        self._name_step = name_step
        self._label_width = label_width
        self._alone = alone
        self._several_ranks = several_ranks
        self._partial: dict[_Writer, bytearray] = {}
        self._due: dict[_Writer, float] = {}
        self._within_line: dict[str, _Writer | None] = {}
        """For each stream, who wrote the unfinished line that it ends with."""

    @property
    def next_due(self) -> float:
        return min(self._due.values(), default=float("inf"))

    def feed(self, output: tuple[int | None, int, int, str, bytes], now: float) -> None:
        """`output` is an element, a step, a rank, a stream and what was written to it."""
        writer, step, data = output[:4], output[1], output[4]
        if self._name_step and not self._name_step(step):
            return
        if self._alone and not step:
            self._emit(writer, data)
            return
        cut = data.rfind(b"\n") + 1
        if cut:
            self._due.pop(writer, None)
            self._emit(writer, b"".join((self._partial.pop(writer, b""), memoryview(data)[:cut])))
        if cut < len(data):
            partial = self._partial.setdefault(writer, bytearray())
            partial += data[cut:]
            if len(partial) > _LONGEST_LINE:
                self._release(writer)
            elif len(data) % _STDIO_BLOCK:
                self._due.setdefault(writer, now + PARTIAL_LINE_SECONDS)
            else:  # A full stdio buffer: the rest of the line exists, and comes with the next one.
                self._due.pop(writer, None)

    def postpone(self, now: float) -> None:
        """The rest of a line cannot arrive while nothing is being read."""
        self._due = dict.fromkeys(self._due, now + PARTIAL_LINE_SECONDS)

    def flush(self, now: float | None = None) -> None:
        """Show the unfinished lines that have waited long enough, or with no time given all of them."""
        for writer in [each for each in self._partial if now is None or self._due.get(each, now + 1) <= now]:
            self._release(writer)

    def _release(self, writer: _Writer) -> None:
        self._due.pop(writer, None)
        self._emit(writer, bytes(self._partial.pop(writer)))

    def _emit(self, writer: _Writer, data: bytes) -> None:
        element, step, rank, stream = writer
        if self._label:
            parts = [element, step or None, rank if element is None or self._several_ranks else None]
            name = (
                self._name_step(step) if self._name_step else ".".join(str(each) for each in parts if each is not None)
            )
            prefix = f"{name:>{self._label_width}}: ".encode(errors="backslashreplace")
            interrupted = self._within_line.get(stream)
            self._within_line[stream] = None if data.endswith(b"\n") else writer
            opening = b"" if interrupted == writer else b"\n" + prefix if interrupted else prefix
            data = opening + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
        self._write(stream, data)
