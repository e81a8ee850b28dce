"""A manager's folder: its store, and the name by which the other managers know that store."""

import os
import socket
from dataclasses import dataclass, field
from typing import Any

from controlplane.store.sqlite import RESTORE, Store, StoreError
from controlplane_agents.runtime.files import load_json, save_json
from controlplane_schemas.events.journal import LastEntry

STORE = "store.db"
IDENTITY = "identity.json"
_JOB_IDS_SKIPPED = 1_000_000


@dataclass
class Seat:
    store: Store
    identity: str
    folder: str
    host: str = field(default_factory=socket.gethostname)
    take_over: bool = False
    """Lead at the next chance, even if another store may be newer."""
    alone: bool = False
    """No other manager can reach this bus."""
    has_stood_by: bool = False

    def skip_job_ids(self) -> int:
        """An id above all that a missing history may have used. It is kept apart, for the same backup may return."""
        path = os.path.join(self.folder, "skipped.json")
        floor: int = max(self.store.counters()["job"], load_json(path) or 0) + _JOB_IDS_SKIPPED
        save_json(path, floor)
        return floor

    def progress(self, last: LastEntry | None) -> dict[str, Any]:
        roster, who = self.store.roster(), {"store": self.identity, "host": self.host}
        return {
            "type": "journal.progress",
            "id": "progress",
            **who,
            "last": last,
            "writer": roster and roster["leader"],
        }


def open_seat(folder: str, alone: bool = False) -> Seat:
    """The caller must hold the folder's lock."""
    path, identity_file = os.path.join(folder, STORE), os.path.join(folder, IDENTITY)
    if os.path.exists(identity_file) and not (os.path.exists(path) and os.path.getsize(path)):
        raise StoreError(f"the store {path} is missing or empty; {RESTORE}")
    store = Store(path)
    if not os.path.exists(identity_file):
        save_json(identity_file, os.urandom(8).hex())
    # With the inode in it, a copy of the folder cannot pass for the store that the leader keeps in step.
    identity = load_json(identity_file) + ("" if alone else f"-{os.stat(identity_file).st_ino}")
    return Seat(store, identity, folder, alone=alone)
