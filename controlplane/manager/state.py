"""Everything that the manager holds in memory, and its recovery from the store."""

import hashlib
import heapq
from collections import Counter

from controlplane.manager.arrays import Indexes, parse_array
from controlplane.manager.assignments import assignments_of
from controlplane.manager.ledger import Ledger, Refusal
from controlplane.manager.meters import Meters
from controlplane.manager.model import Allocation, Component, Job, Node, Slot, Step, shape_of
from controlplane.manager.orders import OrderBook
from controlplane.manager.policy import DEFAULT_CLASS, Policy
from controlplane.manager.seats import Seating, Seats
from controlplane.scheduling.placement import Machine, Share
from controlplane.scheduling.scheduler import Holding, Request, Scheduler
from controlplane.store.history import History
from controlplane.store.rows import AllocationRow, JobRow, SpecRow, StepRow
from controlplane.topology.expand import expand
from controlplane_schemas.events.fields import LogLevel
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.members import Placed
from controlplane_schemas.events.system import Reservation
from controlplane_schemas.events.topologies import TopologyLayout, TopologyRecord
from controlplane_schemas.trust import is_admin
from controlplane_schemas.wire import to_json


class State:
    def __init__(self, history: History, policy: Policy, cluster: str, epoch: int) -> None:
        self.history = history
        self.policy = policy
        self.cluster = cluster
        self.epoch = epoch
        self.ledger = Ledger(history.counters())
        self.orders = OrderBook(
            cluster, epoch, lambda job: self._environments[job.environment], self._members, policy.memory_margin_percent
        )
        self.scheduler = Scheduler(policy.scheduling, policy.classes)
        self.seats = Seats()
        self.meters = Meters()
        self.process = ""
        """The leader's own, by which it was known as a standby."""
        self.log_level: LogLevel = "info"
        self.components = {row["process"]: Component(row) for row in history.components()}
        self.reservations = {row["name"]: row for row in history.reservations()}
        self.endings: dict[tuple[int, int | None], str] = {}
        """The jobs and elements that have ended in this batch, and how."""
        self.dependents: dict[int, dict[int | None, list[int]]] = {}
        """By job and index: the jobs that wait for it."""
        self.sleepers: list[tuple[float, int]] = []
        """A heap of the services that pause before a restart."""
        self.cooling: dict[int, float] = {}
        """By job: the seconds that are left of its `cool_off`."""
        self.strays = {row["node"]: dict(row["jobs"]) for row in history.strays()}
        """By node and launch: the job."""
        self.hellos_taken: Counter[str | None] = Counter()
        self.time_in_office = 0.0
        self.clock_readings: list[tuple[float, float]] = []
        """The time in office, and the clock then."""
        self.disk_trouble: str | None = None
        self.jobs: dict[int, Job] = {}
        self.topologies: dict[int, Job] = {}
        """Those of the jobs that are."""
        self.jobs_by_owner: Counter[str] = Counter()
        self.nodes: dict[str, Node] = {}
        self.slots: dict[int, Slot] = {}
        self.changed_slots: dict[int, Slot] = {}
        self.vacated: list[Allocation] = []
        """Those that have left their slots in this batch."""
        self.roomier: dict[int, Allocation] = {}
        """The allocations in which a call that waits may fit now."""
        self._environments: dict[str, dict[str, str]] = {}
        self._environment_users: Counter[str] = Counter()
        self._digested: tuple[dict[str, str], str] | None = None
        """The latest, since the jobs of one command share theirs."""
        self._recover()

    def _recover(self) -> None:
        for node in self.history.nodes():
            self.nodes[node["name"]] = Node(node)
        for reservation in self.reservations.values():
            for reserved in filter(None, map(self.nodes.get, reservation["nodes"])):
                reserved.reservation = reservation["name"]
        for known in self.nodes.values():
            self.tell_scheduler(known)
        for row, stored in self.history.live_jobs():
            digest = stored["environment"]
            if digest not in self._environments:
                self._environments[digest] = self.history.environment(digest) or {}
            self.add_job(row, stored["spec"], digest, parse_array(stored["spec"].get("array")))
        for allocation_row in self.history.live_allocations():
            self._recover_allocation(allocation_row)
        for job in self.jobs.values():
            if job.row.get("is_topology"):
                self.topologies[job.id] = job
            if "not_before" in job.row:
                heapq.heappush(self.sleepers, (job.row["not_before"], job.id))
            if "cool_off" in job.row:
                self.cooling[job.id] = job.row["cool_off"]

    def _recover_allocation(self, row: AllocationRow) -> None:
        job = self.jobs[row["job"]]
        slot = self.slots.get(row["slot"])
        if slot is None:
            placement = tuple(Share(*share) for share in row["shares"])
            holding = self.scheduler.hold(job.request, placement, row["started"] or job.row["submitted"])
            slot = self.add_slot(row["slot"], holding, row.get("seating", {}))
        allocation = self.add_allocation(row, job, slot)
        for stored in self.history.steps(row["id"]):
            open_parts = {node: at for at, node in enumerate(stored["row"]["nodes"]) if at not in stored["parts"]}
            self.add_step(stored["launch"], stored["row"], allocation, open_parts)
        if allocation.later:
            self.roomier[allocation.id] = allocation

    def add_slot(self, slot_id: int, holding: Holding, seating: Seating) -> Slot:
        self.seats.flip(seating)
        slot = self.slots[slot_id] = Slot(slot_id, holding, seating)
        return slot

    def drop_slot(self, slot: Slot) -> None:
        del self.slots[slot.id]
        self.seats.flip(slot.seating)
        self.scheduler.release(slot.holding)

    def tell_scheduler(self, node: Node) -> None:
        row = node.row
        labels = frozenset(word for label in row.get("labels", ()) for word in (label, label.partition("=")[0]))
        machine = Machine(row["cpus"], row.get("memory_mib", 0), row.get("gpus", 0), labels, node.reservation)
        self.scheduler.set_node(node.name, machine, node.takes_work)

    def tell_reservation(self, node: Node) -> None:
        found = self.reservations.get(node.reservation or "")
        self.orders.set(node, reservation=found and {"name": found["name"], "users": found["users"]})

    def ticket_of(self, node: str | None) -> str:
        """What its next hello must carry."""
        return f"{self.epoch}-{self.hellos_taken[node]}"

    def known_node(self, name: str) -> Node:
        if name not in self.nodes:
            raise Refusal("unknown_node", f"there is no node {name}; see `cplane nodes`")
        return self.nodes[name]

    def known_reservation(self, name: str) -> Reservation:
        if name not in self.reservations:
            raise Refusal("unknown_reservation", f"there is no reservation {name}; see `cplane reservation list`")
        return self.reservations[name]

    def require_admin(self, user: str, action: str) -> None:
        if not is_admin(self.policy.trust, user):
            raise Refusal("forbidden", f"only an admin may {action}, and {user} is not one")

    def uses_environment(self, digest: str) -> bool:
        return digest in self._environments

    def stored_spec(self, job: int) -> SpecRow:
        return self.ledger.pending("specs", (job,)) or self.history.spec(job)

    def stored_environment(self, digest: str) -> dict[str, str]:
        return self.ledger.pending("environments", (digest,)) or self.history.environment(digest) or {}

    def topology(self, name: str) -> TopologyRecord | None:
        return self.ledger.pending("topologies", (name,)) or self.history.topology(name)

    def keep_environment(self, environment: dict[str, str]) -> str:
        if self._digested is None or self._digested[0] is not environment:
            self._digested = (environment, hashlib.sha256(to_json(environment).encode()).hexdigest()[:32])
        digest = self._digested[1]
        if digest not in self._environments:
            self._environments[digest] = environment
            if self.history.environment(digest) is None:
                self.ledger.put("environments", (digest,), environment)
        return digest

    def add_job(self, row: JobRow, spec: JobSpec, environment: str, indexes: Indexes) -> Job:
        job_class = spec.get("job_class", DEFAULT_CLASS)
        request = Request(row["id"], row["owner"], shape_of(spec), spec.get("time_limit") or None, job_class)
        job = self.jobs[row["id"]] = Job(row, spec, environment, indexes, request)
        self._environment_users[environment] += 1
        self.jobs_by_owner[row["owner"]] += 1
        return job

    def drop_job(self, job: Job) -> None:
        del self.jobs[job.id]
        self.topologies.pop(job.id, None)
        self.jobs_by_owner[job.row["owner"]] -= 1
        self.scheduler.remove(job.id)
        self._environment_users[job.environment] -= 1
        if not self._environment_users[job.environment]:
            del self._environment_users[job.environment], self._environments[job.environment]

    def add_allocation(self, row: AllocationRow, job: Job, slot: Slot) -> Allocation:
        allocation = job.allocations[row["index"]] = Allocation(row, job, slot)
        slot.chain.append(allocation)
        return allocation

    def let_go_of_vacated(self) -> None:
        """Each forms a cycle with its steps, which would keep its whole job until the next full collection."""
        while self.vacated:
            allocation = self.vacated.pop()
            allocation.steps.clear()
            allocation.calls.clear()

    def add_step(self, launch: int, row: StepRow, allocation: Allocation, open_parts: dict[str, int]) -> Step:
        step = Step(launch, row, allocation, open_parts)
        allocation.steps.append(step)
        if call := row.get("call"):
            allocation.calls[call["parent"], call["caller"]["node"], call["caller"]["number"]] = step
        if row["number"] and (open_parts or (call and call["ended"] is None)):
            allocation.later[launch] = step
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

    def save_step(self, step: Step) -> None:
        self.ledger.put("steps", (step.allocation.id, step.launch), step.row)
        self.ledger.touch(step.allocation.job)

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
