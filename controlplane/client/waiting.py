"""Waits for jobs to end."""

from typing import Any

from controlplane.client.results import Job, build
from controlplane.client.session import FOREVER, Session


def wait_for(session: Session, targets: list[dict[str, Any]], known: bool, until: float = FOREVER) -> list[Job]:
    """Once the jobs are `known` to exist, as they are after a first answer, no outage is too long."""
    ended: dict[int, Job] = {}
    while waiting := [at for at in range(len(targets)) if at not in ended]:
        requests = ({"type": "job.wait", **targets[at]} for at in waiting)
        for at, reply in zip(waiting, session.call_many(requests, FOREVER if known else None, until), strict=True):
            if reply["job"]["ended"] is not None:
                ended[at] = build(Job, reply["job"])
        known = True
    return [ended[at] for at in range(len(targets))]
