"""Waits for jobs, and on a terminal shows how far they are."""

from typing import Any

from controlplane.cli.terminal import is_capable
from controlplane.client.connecting import as_onlooker, new_session
from controlplane.client.results import Job, build
from controlplane.client.session import Session
from controlplane.client.waiting import wait_for
from controlplane.settings import Settings


def wait_with_progress(session: Session, settings: Settings, targets: list[dict[str, Any]], known: bool) -> list[Job]:
    if not is_capable(2):
        return wait_for(session, targets, known)
    from controlplane.cli import progress

    onlooker, seen = new_session(as_onlooker(settings), lambda _: None), dict[int, Job]()

    def look() -> str:
        open_ones = [at for at in range(len(targets)) if at not in seen or seen[at].ended is None]
        replies = onlooker.call_many({"type": "job.wait", **targets[at], "hold": False} for at in open_ones)
        seen.update((at, build(Job, reply["job"])) for at, reply in zip(open_ones, replies, strict=True))
        return progress.of_jobs(list(seen.values()))

    with progress.polling(look):
        return wait_for(session, targets, known)
