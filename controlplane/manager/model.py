"""The live part of the model: stored rows, and the links between them."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from controlplane.manager.arrays import Indexes
from controlplane.manager.seats import Seating
from controlplane.scheduling.placement import Placement, Shape, Share
from controlplane.scheduling.scheduler import Holding, Request
from controlplane.store.rows import AllocationRow, ComponentRow, JobRow, NodeRow, StepRow
from controlplane_schemas.events.fields import LogLevel, NodeState
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.members import Placed
from controlplane_schemas.events.nodes import Closing, Leaver


@lru_cache(1024)
def _shared(shape: Shape) -> Shape:
    """A long queue has few shapes, so it need not keep a copy for each job."""
    return shape


def shape_of(spec: JobSpec) -> Shape:
    shape = Shape(
        tasks=sum(program["tasks"] for program in spec["programs"]),
        cpus_per_task=spec.get("cpus_per_task", 1),
        nodes=spec.get("nodes"),
        tasks_per_node=spec.get("tasks_per_node"),
        nodelist=tuple(dict.fromkeys(spec.get("nodelist", ()))),
        exclusive=spec.get("exclusive", False),
        overcommit=spec.get("overcommit", False),
        memory_per_task=spec.get("memory_per_task", 0),
        memory_per_node=spec.get("memory_per_node", 0),
        gpus=spec.get("gpus", 0),
        gpus_per_node=spec.get("gpus_per_node", 0),
        gpus_per_task=spec.get("gpus_per_task", 0),
        constraint=tuple(frozenset(choice.split("|")) for choice in spec.get("constraint", ())),
        reservation=spec.get("reservation"),
    )
    return _shared(shape)


@dataclass(eq=False, slots=True)
class Job:
    row: JobRow
    spec: JobSpec
    environment: str
    indexes: Indexes
    request: Request
    allocations: dict[int, "Allocation"] = field(default_factory=dict)
    """By index: those that are queued or running."""
    unmet: dict[tuple[int, int | None], list[str]] = field(default_factory=dict)
    """The jobs and elements that it still waits for, each with how it must end."""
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
        if self.unmet or "held_by" in self.row or "not_before" in self.row:
            return 0
        cap, ready = self.indexes.cap, self.unassigned
        if "cooling" in self.row:
            ready -= len(set(self.row["cooling"]).intersection(self.row["progress"]["returned"]))
        return ready if cap is None else min(ready, cap - len(self.allocations))

    @property
    def may_run_again(self) -> bool:
        return bool(self.spec.get("retries") or self.spec.get("service"))

    def attempt_of(self, index: int) -> int:
        return self.row["progress"].get("attempts", {}).get(str(index), (1, 0))[0]

    def has_unfinished(self, index: int) -> bool:
        progress, position = self.row["progress"], self.indexes.position(index)
        not_taken = position is not None and position >= progress["cursor"] and index not in progress["withdrawn"]
        return not_taken or index in self.allocations or index in progress["returned"]

    def take_index(self) -> int:
        progress = self.row["progress"]
        for at, index in enumerate(progress["returned"]):
            if index not in self.row.get("cooling", ()):
                return progress["returned"].pop(at)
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
    holding: Holding
    seating: Seating
    chain: list["Allocation"] = field(default_factory=list)
    depth: int = 0
    """How many allocations are worth queueing, judged by how long the last one took."""
    stalled: bool = False
    """Nothing in it has ended since the last tick."""

    @property
    def placement(self) -> Placement:
        return self.holding.placement


@dataclass(eq=False, slots=True)
class Allocation:
    row: AllocationRow
    job: Job
    slot: Slot
    steps: list["Step"] = field(default_factory=list)
    later: dict[int, "Step"] = field(default_factory=dict)
    """By launch: the steps after the first that are running, or waiting to."""
    calls: dict[tuple[int, str, int], "Step"] = field(default_factory=dict)
    """By the caller's launch, node and number."""

    @property
    def live_steps(self) -> list["Step"]:
        return [self.steps[0], *self.later.values()]

    @property
    def id(self) -> int:
        return self.row["id"]

    @property
    def is_topology(self) -> bool:
        return self.job.row.get("is_topology", False)

    def cpus_in(self, share: Share) -> int:
        """An overcommitted job counts as having the CPUs that it asked for."""
        return max(share.cpus, share.tasks * self.job.spec.get("cpus_per_task", 1))


class Need(NamedTuple):
    """What a call asks of its allocation."""

    shapes: tuple[Shape, ...]
    """The best first."""
    all_gpus: bool
    """It takes all that the job has on its nodes."""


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
    finished: bool = False
    """Its caller has seen all of its tasks end well, which their nodes have yet to report."""
    need: Need | None = None
    """Of a call that waits."""


@dataclass(eq=False, slots=True)
class Node:
    row: NodeRow
    steps: dict[int, Step] = field(default_factory=dict)
    """By launch: every step that has a part here and has not ended."""
    session: str | None = None
    keeps_env: bool = False
    environment: str | None = None
    """The digest of the one that it has kept from this session."""
    orders_sent: int = 0
    reports_taken: int = 0
    silence: float = 0.0
    lag: float = 0.0
    """For how long it has had orders outstanding and taken none."""
    applied: int = 0
    clock: float | None = None
    """Its own, in the last that was heard of it."""
    invalid_events: int = 0
    closing: Closing | None = None
    reservation: str | None = None
    log_level: LogLevel = "info"

    @property
    def name(self) -> str:
        return self.row["name"]

    @property
    def takes_work(self) -> bool:
        return self.session is not None and self.shown_state == "up"

    @property
    def drain_reason(self) -> str | None:
        return self.row.get("drained") or ("by its agent, which is stopping" if self.closing else None)

    @property
    def shown_state(self) -> NodeState:
        return "draining" if self.row["state"] == "up" and self.drain_reason else self.row["state"]


@dataclass(eq=False, slots=True)
class Component:
    row: ComponentRow
    silence: float = 0.0
    log_level: LogLevel = "info"
    trouble: str | None = None
    wanted_level: LogLevel | None = None
