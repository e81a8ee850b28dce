"""Follows the cluster's public events. Each one is a reason to look again, and the system's are kept to be shown."""

import asyncio
import threading
import time
from typing import Any

from controlplane.client.client import Client
from controlplane.client.results import ClusterEvent
from controlplane.errors import ControlPlaneError

_EVENTS_LOOKED_BACK = 20_000
_EVENTS_KEPT = 40
_RETRY_SECONDS = 0.5
_GATHER_SECONDS = 0.1
_OF_JOBS = ("job.", "step.")


class Feed:
    def __init__(self, client: Client) -> None:
        self.system_events: list[ClusterEvent] = []
        """Newest first."""
        self.news = asyncio.Event()
        """Set at the next event, and then replaced."""
        self._client = client
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        """After an outage it looks back again, because a restored cluster numbers its events anew."""
        position = {"last": _EVENTS_LOOKED_BACK}
        while True:
            try:
                page = self._client.session.call({"type": "events.read", **position, "hold": True})
            except ControlPlaneError:
                position = {"last": _EVENTS_LOOKED_BACK}
                time.sleep(_RETRY_SECONDS)
                continue
            position = {"after": page["after"]}
            try:
                self._loop.call_soon_threadsafe(self._take, page["events"])
            except RuntimeError:  # The server has ended.
                return
            if not page["more"]:
                time.sleep(_GATHER_SECONDS)  # Or a busy manager would answer this in each of its turns.

    def _take(self, notices: list[dict[str, Any]]) -> None:
        new = (ClusterEvent.of(notice) for notice in notices if not notice["type"].startswith(_OF_JOBS))
        known = {(event.time, event.seq): event for event in (*self.system_events, *new)}
        self.system_events = [known[key] for key in sorted(known, reverse=True)[:_EVENTS_KEPT]]
        if notices:
            self.news.set()
            self.news = asyncio.Event()
