"""The live part of the model: stored rows, and the links between them."""

from dataclasses import dataclass, field

from controlplane.manager.arrays import Indexes
from controlplane.scheduling.placement import Placement
from controlplane.scheduling.scheduler import Request
from controlplane.store.rows import AllocationRow, JobRow, NodeRow, StepRow
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.members import Placed
from controlplane_schemas.events.nodes import Leaver


@dataclass(eq=False, slots=True)
class Job:
    row: JobRow
    spec: JobSpec
    environment: str
    indexes: Indexes
    request: Request
    allocations: dict[int, "Allocation"] = field(default_factory=dict)
    """By index: those that are queued or running."""
    assignments: tuple[int, dict[str, list[Placed]]] = field(default_factory=lambda: (0, {}))
    """For a topology: a revision, and each node's members in it."""

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def unassigned(self) -> int:
        progress = self.row["progress"]
        return progress["size"] - progress["cursor"] - len(progress["withdrawn"]) + len(progress["returned"])

    @property
    def wanted(self) -> int:
        """How many more allocations it could use now."""
        cap = self.indexes.cap
        return self.unassigned if cap is None else min(self.unassigned, cap - len(self.allocations))

    def take_index(self) -> int:
        progress = self.row["progress"]
        if progress["returned"]:
            return progress["returned"].pop(0)
        while True:
            index = self.indexes[progress["cursor"]]
            progress["cursor"] += 1
            if index not in progress["withdrawn"]:
                return index
            progress["withdrawn"].remove(index)

    def withdraw(self, index: int, position: int) -> bool:
        """Take one element out of those that are unassigned, if it is among them."""
        progress = self.row["progress"]
        if index in progress["returned"]:
            progress["returned"].remove(index)
            return True
        if position < progress["cursor"] or index in progress["withdrawn"]:
            return False
        progress["withdrawn"].append(index)
        return True

    def count(self, state: str, change: int) -> None:
        counts = self.row["progress"]["counts"]
        counts[state] = counts.get(state, 0) + change


@dataclass(eq=False, slots=True)
class Slot:
    """CPUs that a run of allocations uses one after another. The first is started; the others are queued."""

    id: int
    request: Request
    placement: Placement
    chain: list["Allocation"] = field(default_factory=list)
    depth: int = 0
    """How many allocations are worth queueing, judged by how long the last one took."""
    stalled: bool = False
    """Nothing in it has ended since the last tick."""


@dataclass(eq=False, slots=True)
class Allocation:
    row: AllocationRow
    job: Job
    slot: Slot
    steps: list["Step"] = field(default_factory=list)

    @property
    def id(self) -> int:
        return self.row["id"]

    @property
    def is_topology(self) -> bool:
        return "revision" in self.row.get("directive", ())


@dataclass(eq=False, slots=True)
class Step:
    launch: int
    row: StepRow
    allocation: Allocation
    open: dict[str, int]
    """The nodes whose part has not ended, with their positions."""
    waiting: int = 0
    leaver: tuple[Leaver, str] | None = None
    """The rank that ended after the fewest fences, and its node."""
    awaited: dict[str, list[str]] = field(default_factory=dict)
    """By the root of a fence: the nodes that it has long been waiting for."""
    finalized: set[str] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Node:
    row: NodeRow
    steps: dict[int, Step] = field(default_factory=dict)
    """By launch: every step that has a part here and has not ended."""
    session: str | None = None
    orders_sent: int = 0
    reports_taken: int = 0
    silence: float = 0.0
    lag: float = 0.0
    """For how long it has had orders outstanding and taken none."""
    applied: int = 0
    invalid_events: int = 0

    @property
    def name(self) -> str:
        return self.row["name"]
