"""The launches that this node holds, mirrored from its keepers."""

from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.nodes import PartReport


class Holdings:
    def __init__(self) -> None:
        self.owners: dict[int, str | None] = {}
        """By launch. None where the agent has answered for it without a keeper."""
        self.reports: dict[int, PartReport] = {}
        self.unsent: dict[int, PartReport] = {}

    def of(self, owner: str) -> list[int]:
        return [launch for launch, holder in self.owners.items() if holder == owner]

    def is_over(self, launch: int) -> bool:
        return launch in self.reports and self.reports[launch]["state"] != "running"

    def note(self, owner: str | None, report: PartReport) -> None:
        """A keeper speaks only for the launches that it was given."""
        launch = report["launch"]
        if launch in self.owners and self.owners[launch] == owner and self.reports.get(launch) != report:
            self.reports[launch] = self.unsent[launch] = report

    def fail(self, launch: int, cause: Cause) -> None:
        self.owners[launch] = None
        if not self.is_over(launch):
            self.note(None, {"launch": launch, "state": "ended", "cause": cause})

    def forget(self, launch: int) -> str | None:
        """Drop a launch that is over, and name the keeper that must drop it too."""
        if not self.is_over(launch):
            return None
        del self.reports[launch]
        self.unsent.pop(launch, None)
        return self.owners.pop(launch)
