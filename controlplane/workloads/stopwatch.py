"""Real time, which the results report and nothing in a simulation depends on."""

from time import perf_counter


class Stopwatch:
    """Adds up the time spent in its `with` blocks."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += perf_counter()
