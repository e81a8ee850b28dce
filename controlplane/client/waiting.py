"""Waits for jobs to end."""

from typing import Any

from controlplane.client.results import Job, build
from controlplane.client.session import FOREVER, Session


def wait_for(session: Session, targets: list[dict[str, Any]], known: bool, until: float = FOREVER) -> list[Job]:
    """Once the cluster is `known` to answer, no outage is too long.

    The first question is not held, or leaders that change before each hold is over would look like none at all.
    """
    ended: dict[int, Job] = {}
    while waiting := [at for at in range(len(targets)) if at not in ended]:
        asked = waiting if known else waiting[:1]
        requests = ({"type": "job.wait", **targets[at], "hold": known} for at in asked)
        for at, reply in zip(asked, session.call_many(requests, FOREVER if known else None, until), strict=True):
            if reply["job"]["ended"] is not None:
                ended[at] = build(Job, reply["job"])
        known = True
    return [ended[at] for at in range(len(targets))]
