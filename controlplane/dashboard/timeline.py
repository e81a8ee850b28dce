"""A job's life as phases, from its public events."""

from collections.abc import Sequence
from typing import NamedTuple

from controlplane.client.results import ClusterEvent, Job

_BEGINS = {"job.submitted": "pending", "job.requeued": "pending", "job.started": "running"}
_HOLDS = {"job.held": True, "job.released": False}


class Phase(NamedTuple):
    state: str
    start: float
    end: float | None


def phases(job: Job, events: Sequence[ClusterEvent]) -> list[Phase]:
    """The job's own times stand in for events that have been forgotten, and for an element, which has none."""
    marks = [(job.submitted, "job.submitted"), *([] if job.started is None else [(job.started, "job.started")])]
    if job.element is None:
        marks += ((event.time, event.type) for event in events if "index" not in event.details)
    found: list[Phase] = []
    first_hold = next((event.type for event in events if event.type in _HOLDS), None)
    # One that is submitted held has no event for that.
    state, is_held = "pending", first_hold == "job.released" if first_hold else job.reason == "held"
    for time, kind in sorted(marks, key=lambda mark: (mark[0], mark[1] != "job.submitted", mark[1] == "job.started")):
        state, is_held = _BEGINS.get(kind, state), _HOLDS.get(kind, is_held)
        shown = "held" if is_held and state == "pending" else state
        if not found or found[-1].state != shown:
            found[-1:] = [*(last._replace(end=time) for last in found[-1:]), Phase(shown, time, job.ended)]
    return [phase for phase in found if phase.end != phase.start] or found[-1:]
