"""The manager's record of each topology: a job that holds its CPUs, and which device runs where."""

from collections import Counter

from controlplane.errors import UsageError
from controlplane.manager import admission, lifecycle
from controlplane.manager.arrays import PLAIN
from controlplane.manager.assignments import assignments_of
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Allocation, Job
from controlplane.manager.state import State
from controlplane.manager.targets import known_job
from controlplane.scheduling.placement import Placement, Share
from controlplane.topology.capacity import Demand
from controlplane.topology.expand import expand, runnable_or_raise
from controlplane.topology.placement import place
from controlplane_agents.runtime.heap import collector_paused
from controlplane_schemas import causes, limits
from controlplane_schemas.events.definition import Definition
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.topologies import (
    Close,
    Create,
    Design,
    Note,
    Register,
    Revise,
    TopologyLayout,
    TopologyRecord,
)
from controlplane_schemas.wire import to_json

_CLASS = "(topology)"
"""No class has this name, so a topology is never preempted."""
_LARGEST_ASSIGNMENT = 12 * limits.MIB


def lost_nodes(allocation: Allocation) -> list[str]:
    (step,) = allocation.steps
    return [node for node in step.row["nodes"] if node not in step.open]


def _no_room(error: UsageError) -> Refusal:
    return Refusal("too_wide", f"there is no room for the topology: {error}")


def _require_size(size: int, qualifier: str = "") -> None:
    if size > _LARGEST_ASSIGNMENT:
        what = f"the topology, or one node's part of it, takes {qualifier}{size:,} bytes"
        raise Refusal("too_large", f"{what}, and the limit is {_LARGEST_ASSIGNMENT:,}")


@collector_paused()
def _lay_out(design: Design, free: dict[str, int], before: TopologyLayout) -> tuple[TopologyLayout, Counter[str]]:
    """The layout, and the CPUs that it takes on each node."""

    def admit(definition: Definition) -> None:
        """Every other request waits while a topology is expanded, so a hopeless one is not."""
        demand = Demand(definition)
        try:
            demand.require_room(free, design["matches"], before["overcommit"])
        except UsageError as error:
            raise _no_room(error) from None
        _require_size(demand.least_bytes // len(free), "at least ")

    try:
        runnable_or_raise(design["definition"])
        members = expand(design["definition"], admit)
    except UsageError as error:
        raise Refusal("invalid", str(error)) from None
    try:
        nodes = place(members, free, design["matches"], before["nodes"], before["overcommit"])
    except UsageError as error:
        raise _no_room(error) from None
    new_paths = [member["path"] for member in members if member["path"] not in before["numbers"]]
    known = {**before["numbers"], **{path: before["next_number"] + at for at, path in enumerate(new_paths)}}
    layout: TopologyLayout = {
        "design": design,
        "overcommit": before["overcommit"],
        "numbers": {member["path"]: known[member["path"]] for member in members},
        "nodes": nodes,
        "next_number": before["next_number"] + len(new_paths),
    }
    for each in (layout, *assignments_of(members, layout).values()):
        _require_size(len(to_json(each)))
    cpus: Counter[str] = Counter()
    for member in members:
        cpus[nodes[member["path"]]] += member["cpus"]
    return layout, Counter({node: min(count, free[node]) for node, count in cpus.items()})


def _shares(layout: TopologyLayout, cpus: Counter[str], nodes: list[str]) -> Placement:
    tasks = Counter(layout["nodes"].values())
    return tuple(Share(node, tasks[node], cpus[node]) for node in nodes)


def create(state: State, user: str, command: Create) -> int:
    name = command["name"]
    if (taken := state.topology(name)) and taken["job"] in state.jobs:
        remedy = "end that with `cplane topo down`, or choose another with --name"
        raise Refusal("name_taken", f"{taken['owner']} has a topology named {name} up; {remedy}")
    spec: JobSpec = {"programs": [{"argv": ["topology", name], "tasks": 1}], "cwd": command["cwd"], "name": name}
    admission.check_text(spec)
    admission.check_environment(command["env"])
    overcommit = command["overcommit"] or state.policy.overcommit
    empty: TopologyLayout = {
        "design": command["design"],
        "overcommit": overcommit,
        "numbers": {},
        "nodes": {},
        "next_number": 1,
    }
    layout, cpus = _lay_out(command["design"], state.scheduler.free_cpus(), empty)
    spec["umask"], spec["job_class"] = command["umask"], _CLASS
    job = admission.admit(state, user, spec, command["env"], PLAIN)
    job.row["is_topology"], state.topologies[job.id] = True, job
    slot_id = state.ledger.counters["launch"] + 1
    holding = state.scheduler.hold(job.request, _shares(layout, cpus, sorted(cpus)), state.ledger.now)
    slot = state.add_slot(slot_id, holding, {})
    lifecycle.assign(state, job, slot)
    record: TopologyRecord = {
        "name": name,
        "job": job.id,
        "allocation": slot_id,
        "owner": user,
        "group": command["group"],
        "revision": 0,
        "devices": 0,
        "operation": None,
    }
    _adopt_layout(state, job, record, layout)
    return job.id


def _adopt_layout(state: State, job: Job, record: TopologyRecord, layout: TopologyLayout) -> None:
    record["revision"] += 1
    record["devices"] = job.row["tasks"] = len(layout["nodes"])
    state.ledger.put("topologies", (record["name"],), record)
    state.ledger.put("layouts", (job.id,), layout)
    lifecycle.direct(state, job.allocations[0], {"launch": record["allocation"], "revision": record["revision"]})


def _live(state: State, user: str, job_id: int) -> tuple[Job, TopologyRecord]:
    state.require_admin(user, "run a device controller")
    job = state.jobs.get(job_id)
    record = state.topology(job.row["name"]) if job else None
    if not (job and record and record["job"] == job_id):
        raise Refusal("ended", "the topology is no longer up")
    return job, record


def revise(state: State, user: str, command: Revise) -> int:
    job, record = _live(state, user, command["job"])
    allocation = job.allocations[0]
    if "cause" in allocation.row:
        raise Refusal("ended", "the topology is being ended")
    before, slot, (step,) = state.layout(job.id), allocation.slot, allocation.steps
    spare = state.scheduler.free_cpus()
    free = {share.node: share.cpus + spare.get(share.node, 0) for share in slot.placement if share.node in step.open}
    layout, cpus = _lay_out(command.get("design", before["design"]), free, before)
    if not command.get("dry_run"):
        state.scheduler.release(slot.holding)
        slot.holding = state.scheduler.hold(job.request, _shares(layout, cpus, step.row["nodes"]), slot.holding.started)
        allocation.row["shares"], step.row["counts"] = list(slot.placement), [share.tasks for share in slot.placement]
        state.ledger.put("steps", (allocation.id, step.launch), step.row)
        _adopt_layout(state, job, record, layout)
    return job.id


def close(state: State, user: str, command: Close) -> int:
    job, _ = _live(state, user, command["job"])
    lifecycle.cancel_job(state, job, causes.COMPLETED)
    return job.id


def note(state: State, user: str, command: Note) -> int:
    state.require_admin(user, "run a device controller")
    if command["epoch"] < state.ledger.counters.get("controller", 0):
        raise Refusal("deposed", "a newer device controller has taken over")
    row, operation = known_job(state, command["job"]), command["operation"]
    record = state.topology(row["name"])
    if record and record["job"] == row["id"] and operation["verb"] != "set":
        record["operation"] = operation
        state.ledger.put("topologies", (record["name"],), record)
    verb = f"transition {operation['transition']}" if "transition" in operation else operation["verb"]
    kind = (
        "topology.command"
        if "result" not in operation
        else "topology.done"
        if operation["result"]["ok"]
        else "topology.failed"
    )
    state.ledger.announce(kind, job=row["id"], topology=row["name"], command=verb, user=operation["user"])  # type: ignore[arg-type]
    return row["id"]


def register(state: State, user: str, command: Register) -> int:
    """Gives the controller its epoch."""
    state.require_admin(user, "run a device controller")
    return state.ledger.next_id("controller")
