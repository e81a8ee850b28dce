"""What a leader has counted in its term. None of it is recorded, and nothing is decided by it."""

import bisect
from collections import Counter


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """Up to each bound and above the one before it, and then above them all."""
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, seconds)] += 1
        self.total += max(seconds, 0.0)


class Meters:
    def __init__(self) -> None:
        self.tasks_started = 0
        self.tasks_ended: Counter[str] = Counter()
        """By the state in which their attempt ended."""
        self.start_delays = Histogram(0.01, 0.1, 1, 10, 60, 600, 3600, 4 * 3600, 86400)
        self.commit_times = Histogram(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
