"""Draws a Gantt chart, and the use of the nodes beside the queue."""

import os
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from controlplane.errors import UsageError
from controlplane.workloads.numbering import numbered
from controlplane.workloads.results import Results

try:
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError:
    raise UsageError("plots need matplotlib; in the clone, run `pip install '.[plot]'`") from None

_MOST_JOBS_LABELLED = 60
_LONGEST_LABEL = 12
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


def write_plots(results: Results, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    makespan = results.summary.makespan
    unit, seconds = next((each for each in _UNITS if makespan >= 5 * each[1]), ("seconds", 1))
    for name, draw in (("gantt", _gantt), ("utilisation", _utilisation)):
        figure = Figure(figsize=(12, 6), layout="constrained")
        figure.suptitle(f"{results.policy} on {results.nodes:,} nodes", parse_math=False)
        draw(figure, results, seconds).set_xlabel(f"time ({unit})")
        figure.savefig(os.path.join(folder, f"{name}.png"), dpi=120)


def _gantt(figure: Figure, results: Results, unit: float) -> Any:
    axes, palette = figure.subplots(), colormaps["tab20"]
    is_small = len(results.ran) <= _MOST_JOBS_LABELLED
    boxes, shades = [], []
    for at, (outcome, ranges) in enumerate(numbered(results.ran, results.nodes)):
        left, right = outcome.started / unit, outcome.finished / unit
        boxes += [((left, low), (left, high), (right, high), (right, low)) for low, high in ranges]
        shades += [at % palette.N] * len(ranges)
        if is_small:
            label = ascii(outcome.job.id[:_LONGEST_LABEL])[1:-1]
            axes.text((left + right) / 2, sum(ranges[0]) / 2, label, ha="center", va="center", parse_math=False)
    axes.add_collection(PolyCollection(boxes, facecolors=palette(shades), edgecolors="black" if is_small else "none"))
    axes.autoscale_view()
    axes.set(ylim=(0, results.nodes), ylabel="node")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _utilisation(figure: Figure, results: Results, unit: float) -> Any:
    used, queued = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    share = 100 / results.nodes
    held = ((each.started, each.finished, share * min(each.job.size, results.nodes)) for each in results.ran)
    _draw_level(used, held, unit)
    used.axhline(100 * results.summary.utilisation, color="black", linestyle="--", label="mean")
    used.set(ylim=(0, 105), ylabel="nodes in use (%)")
    used.legend(loc="lower right")
    _draw_level(queued, ((each.submitted, each.started, 1) for each in results.ran), unit)
    queued.set(ylim=(0, None), ylabel="jobs waiting")
    queued.yaxis.set_major_locator(MaxNLocator(integer=True))
    return queued


def _draw_level(axes: Any, spans: Iterable[tuple[float, float, float]], unit: float) -> None:
    """The sum of the heights of the spans that cover each moment."""
    changes: dict[float, float] = {}
    for start, end, height in spans:
        changes[start] = changes.get(start, 0) + height
        changes[end] = changes.get(end, 0) - height
    times = sorted(changes)
    axes.step([time / unit for time in times], [*accumulate(map(changes.__getitem__, times))], where="post", lw=0.8)
