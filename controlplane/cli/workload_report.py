"""What `workload` shows: results side by side."""

import time
from collections.abc import Callable, Mapping

from controlplane.cli.terminal import duration, print_table, say
from controlplane.workloads.results import Summary

_REPEAT_SECONDS = 30.0
_COUNT, _RATIO = "{:,}".format, "{:,.2f}".format
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "nodes": ("nodes", _COUNT),
    "jobs": ("jobs", _COUNT),
    "succeeded": ("succeeded", _COUNT),
    "failed": ("failed", _COUNT),
    "timed_out": ("timed out", _COUNT),
    "killed": ("killed", _COUNT),
    "rejected": ("rejected", _COUNT),
    "preemptions": ("preemptions", _COUNT),
    "makespan": ("last end", duration),
    "utilisation": ("utilisation", "{:.1%}".format),
    "mean_waiting_time": ("mean wait (s)", _RATIO),
    "median_waiting_time": ("median wait (s)", _RATIO),
    "p95_waiting_time": ("95% wait (s)", _RATIO),
    "max_waiting_time": ("longest wait (s)", _RATIO),
    "mean_bounded_slowdown": ("bounded slowdown", _RATIO),
    "longest_queue": ("longest queue", _COUNT),
}
_SHOWN_IF_ANY = ("failed", "timed_out", "killed", "rejected", "preemptions")


def dropped_lines(dropped: Mapping[str, int]) -> str:
    reasons = "; ".join(f"{reason}: {lines:,}" for reason, lines in dropped.items())
    return f"SWF lines dropped: {sum(dropped.values()):,} ({reasons})"


def print_summaries(summaries: list[Summary]) -> None:
    rows = []
    for field, (label, show) in _ROWS.items():
        values = [getattr(summary, field) for summary in summaries]
        if any(values) or field not in _SHOWN_IF_ANY:
            rows.append([label, *map(show, values)])
    print_table(["policy", *(summary.policy for summary in summaries)], rows)
    if summaries[0].dropped:
        print(dropped_lines(summaries[0].dropped))


def print_what_happened(waits: list[float]) -> None:
    """For an export: what a simulation is to be compared with."""
    if waits:
        mean, longest = _RATIO(sum(waits) / len(waits)), _RATIO(max(waits))
        print(f"On the real cluster the mean wait was {mean} s, and the longest {longest} s. A node here is one CPU.")


def say_seldom() -> Callable[[str], None]:
    """A replay has many requests open, and each of them notices the same outage."""
    quiet_until: dict[str, float] = {}

    def notify(message: str) -> None:
        if time.monotonic() >= quiet_until.get(message, 0.0):
            quiet_until[message] = time.monotonic() + _REPEAT_SECONDS
            say(message)

    return notify
