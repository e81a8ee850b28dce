"""What one keeper leaves to the next: its outcomes if it left in order, and else only its token."""

import contextlib
import os
import signal
import time

from controlplane_agents.keeper.processes import send_signal
from controlplane_agents.keeper.scratch import Scratch, remove_abandoned_memory
from controlplane_agents.keeper.sweeper import recorded_sessions, tasks_of_dead_keeper
from controlplane_agents.runtime.files import load_json, save_json
from controlplane_schemas.events.nodes import PartReport

_FILE = "estate.json"
_KILL_SECONDS = 5.0


class Estate:
    def __init__(self) -> None:
        left = load_json(_FILE) or {"clean": True, "reports": []}
        self.crashed: bool = not left["clean"] or left.get("crashed", False)
        """An earlier keeper died with what it held, and no agent has accounted for that yet."""
        self.reports: dict[int, PartReport] = {report["launch"]: report for report in left["reports"]}
        self.token = os.urandom(8).hex()
        if not left["clean"]:
            _end_tasks(left["token"])
            Scratch(left["token"]).remove_all()
            remove_abandoned_memory(os.stat(_FILE).st_mtime)
        save_json(_FILE, {"clean": False, "token": self.token, "reports": []})

    def bury(self, reports: list[PartReport]) -> None:
        self.crashed = False
        self.reports.update((report["launch"], report) for report in reports)

    def leave(self, reports: list[PartReport]) -> None:
        if reports or self.crashed:
            save_json(_FILE, {"clean": True, "crashed": self.crashed, "reports": reports})
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_FILE)


def is_unsettled(folder: str) -> bool:
    """Whether a keeper lives in `folder`, or has left something there for an agent to hear."""
    return os.path.lexists(os.path.join(folder, _FILE))


def _end_tasks(token: str) -> None:
    give_up, recorded = time.monotonic() + _KILL_SECONDS, recorded_sessions()
    while time.monotonic() < give_up and (pids := tasks_of_dead_keeper(token, recorded)):
        for pid in pids:
            send_signal(pid, signal.SIGKILL)
        time.sleep(0.01)
