"""A batch job's part on a node other than its script's. It runs nothing, and keeps the node in the job."""

from typing import Literal

from controlplane_agents.keeper.services import Services
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.keeper import Network
from controlplane_schemas.events.nodes import Directive, Launch, PartReport, Work


class Holder:
    answers_for_others = False

    def __init__(self, services: Services, cluster: str, work: Work, launch: Launch, network: Network) -> None:
        self.id = launch["id"]
        self.slot = launch["slot"]
        self.allocation = launch["allocation"]
        self.phase: Literal["queued", "running", "ended"] = "queued"
        self._services = services
        self._news: PartReport = {"launch": self.id, "state": "ended"}

    def report(self) -> PartReport | None:
        return self._news.copy() if self.phase == "ended" else None

    def start(self) -> None:
        self.phase = "running"

    def direct(self, directive: Directive) -> None:
        if "stop" in directive and self.phase != "ended":
            self.phase = "ended"
            self._services.changed(self.id)

    def fail(self, cause: Cause) -> None:
        if self.phase != "ended":
            self.phase, self._news["cause"] = "ended", cause
            self._services.changed(self.id)

    cut_off = fail

    def forget(self) -> None:
        """It holds nothing."""
