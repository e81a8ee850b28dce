"""Everything that the manager holds in memory, and its recovery from the store."""

import hashlib
from collections import Counter
from typing import NamedTuple

from controlplane.manager.arrays import Indexes, parse_array
from controlplane.manager.assignments import assignments_of
from controlplane.manager.ledger import Ledger
from controlplane.manager.model import Allocation, Job, Node, Slot, Step
from controlplane.manager.orders import OrderBook
from controlplane.scheduling.placement import Shape, Share
from controlplane.scheduling.scheduler import Request, Scheduler
from controlplane.store.history import History
from controlplane.store.rows import AllocationRow, JobRow, StepRow
from controlplane.topology.expand import expand
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.members import Placed
from controlplane_schemas.events.topologies import TopologyLayout
from controlplane_schemas.trust import Trust
from controlplane_schemas.wire import to_json


class Policy(NamedTuple):
    trust: Trust
    overcommit: bool = False
    """Run a job that is wider than the cluster, instead of refusing it."""
    unreachable_after: float = 5.0
    lost_after: float = 300.0


def shape_of(spec: JobSpec) -> Shape:
    return Shape(
        tasks=sum(program["tasks"] for program in spec["programs"]),
        cpus_per_task=spec.get("cpus_per_task", 1),
        nodes=spec.get("nodes"),
        tasks_per_node=spec.get("tasks_per_node"),
        nodelist=tuple(dict.fromkeys(spec.get("nodelist", ()))),
        exclusive=spec.get("exclusive", False),
        overcommit=spec.get("overcommit", False),
    )


class State:
    def __init__(self, history: History, policy: Policy, cluster: str, epoch: int) -> None:
        self.history = history
        self.policy = policy
        self.cluster = cluster
        self.ledger = Ledger(history.counters())
        self.orders = OrderBook(cluster, epoch, lambda job: self._environments[job.environment], self._members)
        self.scheduler = Scheduler()
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}
        self.slots: dict[int, Slot] = {}
        self.changed_slots: dict[int, Slot] = {}
        self._environments: dict[str, dict[str, str]] = {}
        self._environment_users: Counter[str] = Counter()
        self._recover()

    def _recover(self) -> None:
        for node in self.history.nodes():
            self.nodes[node["name"]] = Node(node)
            self.scheduler.set_node(node["name"], node["cpus"], usable=False)
        for row, stored in self.history.live_jobs():
            digest = stored["environment"]
            if digest not in self._environments:
                self._environments[digest] = self.history.environment(digest) or {}
            self.add_job(row, stored["spec"], digest, parse_array(stored["spec"].get("array")))
        for allocation_row in self.history.live_allocations():
            self._recover_allocation(allocation_row)
        for job in self.jobs.values():
            self.offer(job)

    def _recover_allocation(self, row: AllocationRow) -> None:
        job = self.jobs[row["job"]]
        slot = self.slots.get(row["slot"])
        if slot is None:
            slot = self.slots[row["slot"]] = Slot(row["slot"], job.request, tuple(Share(*s) for s in row["shares"]))
            self.scheduler.hold(slot.placement)
        allocation = self.add_allocation(row, job, slot)
        for stored in self.history.steps(row["id"]):
            open_parts = {node: at for at, node in enumerate(stored["row"]["nodes"]) if at not in stored["parts"]}
            self.add_step(stored["launch"], stored["row"], allocation, open_parts)

    def keep_environment(self, environment: dict[str, str]) -> str:
        digest = hashlib.sha256(to_json(environment).encode()).hexdigest()[:32]
        if digest not in self._environments:
            self._environments[digest] = environment
            if self.history.environment(digest) is None:
                self.ledger.put("environments", (digest,), environment)
        return digest

    def add_job(self, row: JobRow, spec: JobSpec, environment: str, indexes: Indexes) -> Job:
        request = Request(row["id"], row["owner"], shape_of(spec))
        job = self.jobs[row["id"]] = Job(row, spec, environment, indexes, request)
        self._environment_users[environment] += 1
        return job

    def drop_job(self, job: Job) -> None:
        del self.jobs[job.id]
        self.scheduler.remove(job.id)
        self._environment_users[job.environment] -= 1
        if not self._environment_users[job.environment]:
            del self._environment_users[job.environment], self._environments[job.environment]

    def add_allocation(self, row: AllocationRow, job: Job, slot: Slot) -> Allocation:
        allocation = job.allocations[row["index"]] = Allocation(row, job, slot)
        slot.chain.append(allocation)
        return allocation

    def add_step(self, launch: int, row: StepRow, allocation: Allocation, open_parts: dict[str, int]) -> Step:
        step = Step(launch, row, allocation, open_parts)
        allocation.steps.append(step)
        if open_parts or not row["number"]:
            for node in self.nodes_of(step):
                node.steps[launch] = step
        return step

    def nodes_of(self, step: Step) -> list[Node]:
        """Those that have not been removed from the cluster."""
        return [self.nodes[name] for name in step.row["nodes"] if name in self.nodes]

    def offer(self, job: Job) -> None:
        self.scheduler.add(job.request, job.wanted)

    def save(self, allocation: Allocation) -> None:
        self.ledger.put("allocations", (allocation.id,), allocation.row)
        self.ledger.touch(allocation.job)

    def layout(self, job: int) -> TopologyLayout:
        return self.ledger.pending("layouts", (job,)) or self.history.layout(job)

    def _members(self, job: Job, revision: int, node: str) -> list[Placed]:
        if job.assignments[0] != revision:
            layout = self.layout(job.id)
            job.assignments = (revision, assignments_of(expand(layout["design"]["definition"]), layout))
        return job.assignments[1].get(node, [])

    def job_row(self, job: int) -> JobRow | None:
        if job in self.jobs:
            return self.jobs[job].row
        return self.ledger.pending("jobs", (job,)) or self.history.job(job)
