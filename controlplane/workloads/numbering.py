"""Gives each job that ran the lowest node numbers that were free at its start, as Batsim's schedulers do."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from sys import maxsize

from controlplane.workloads.outcomes import Outcome

Ranges = list[tuple[int, int]]
"""Each from its first node to one past its last."""


def numbered(ran: Iterable[Outcome], nodes: int) -> Iterator[tuple[Outcome, Ranges]]:
    """By start. On a cluster that overcommits, a job wider than `nodes` has them all."""
    free: Ranges = [(0, maxsize)]
    held: list[tuple[float, int, Ranges]] = []
    for at, outcome in enumerate(sorted(ran, key=lambda each: (each.started, each.run_time > 0))):
        while held and held[0][0] <= outcome.started:
            for first, end in heappop(held)[2]:
                _give_back(free, first, end)
        ranges = _take(free, min(outcome.job.size, nodes))
        heappush(held, (outcome.finished, at, ranges))
        yield outcome, ranges


def _take(free: Ranges, wanted: int) -> Ranges:
    whole = 0
    for first, end in free:
        if end - first > wanted:
            break
        wanted -= end - first
        whole += 1
    taken = free[:whole]
    del free[:whole]
    if wanted:
        taken.append((first, first + wanted))
        free[0] = (first + wanted, end)
    return taken


def _give_back(free: Ranges, first: int, end: int) -> None:
    low = high = bisect_left(free, (first, end))
    if free[high][0] == end:
        end = free[high][1]
        high += 1
    if low and free[low - 1][1] == first:
        low -= 1
        first = free[low][0]
    free[low:high] = [(first, end)]
