"""Checks a job, and takes it in."""

from controlplane.manager import choices
from controlplane.manager.arrays import Indexes, parse_array
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Job, shape_of
from controlplane.manager.policy import DEFAULT_CLASS, Policy
from controlplane.manager.state import State
from controlplane.store.rows import JobRow, SpecRow
from controlplane_schemas import limits
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.trust import is_admin


def check(state: State, user: str, spec: JobSpec) -> Indexes:
    """Completes `spec` with what the policy decides."""
    check_text(spec)
    check_demands(spec)
    if state.policy.overcommit:
        spec["overcommit"] = True
    choices.settle_partition(state, spec)
    _check_rights(state, user, spec)
    settle_memory(state.policy, spec)
    choices.settle_nodes(state, spec)
    choices.settle_singleton(state, user, spec)
    _check_shape(state, spec)
    spec.pop("broadcast", None)
    if spec.get("stdin") and ("array" in spec or spec.get("retries") or spec.get("service")):
        raise Refusal("invalid", "an array, a service or a job with retries cannot read standard input")
    if spec.get("service") and ("array" in spec or "retries" in spec):
        raise Refusal("invalid", "a service cannot be an array, or have retries")
    try:
        indexes = parse_array(spec.get("array"))
    except ValueError as error:
        raise Refusal("invalid", str(error)) from None
    if "lines" in spec:
        _check_lines(spec["lines"], indexes)
    if "batch" in spec:
        _complete_batch(spec, indexes)
    return indexes


def check_text(spec: JobSpec) -> None:
    if any("\0" in "".join(program["argv"]) for program in spec["programs"]):
        raise Refusal("invalid", "an argument contains a NUL character")
    if not all(program["argv"][0] for program in spec["programs"]):
        raise Refusal("invalid", "the program's name is empty")
    if not spec["cwd"].startswith("/"):
        raise Refusal("invalid", "the working folder must be an absolute path")


def check_environment(environment: dict[str, str]) -> None:
    names = "".join(environment)
    if "" in environment or "=" in names or "\0" in names or "\0" in "".join(environment.values()):
        raise Refusal("invalid", "an environment variable has an empty name, '=' in its name, or a NUL character")


def check_demands(spec: JobSpec) -> None:
    if spec.get("memory_per_task") and spec.get("memory_per_node"):
        raise Refusal("invalid", "ask for memory either for each task or for each node")
    if sum(bool(spec.get(name)) for name in ("gpus", "gpus_per_node", "gpus_per_task")) > 1:
        raise Refusal("invalid", "ask for GPUs in one way: for the job, for each node or for each task")
    if "terminal" in spec and (not spec.get("stdin") or spec.keys() & {"output", "error", "input", "batch"}):
        raise Refusal("invalid", "--pty needs the command's own input and output, so it cannot go with -i, -o or -e")


def _complete_batch(spec: JobSpec, indexes: Indexes) -> None:
    batch = spec["batch"]
    if len(spec["programs"]) > 1 or not batch["script"].startswith("#!") or "\0" in batch["script"]:
        raise Refusal("invalid", "a batch job is one script, which begins with #! and has no NUL character")
    check_environment(batch["variables"])
    facts: dict[str, object] = {"JOB_PARTITION": spec.get("job_class", DEFAULT_CLASS)}
    if "array" in spec:
        first, last, count = indexes[0], indexes[len(indexes) - 1], len(indexes)
        stride = indexes[1] - first if count > 1 and (indexes[1] - first) * (count - 1) == last - first else 1
        facts.update(ARRAY_TASK_MIN=first, ARRAY_TASK_MAX=last, ARRAY_TASK_COUNT=count, ARRAY_TASK_STEP=stride)
    for name, value in facts.items():  # A rerun of some elements keeps those of the whole array.
        batch["variables"].setdefault(f"SLURM_{name}", str(value))


def _check_lines(lines: list[str], indexes: Indexes) -> None:
    if not 1 <= indexes[0] <= indexes[len(indexes) - 1] <= len(lines):
        raise Refusal("invalid", f"the array's indexes must be line numbers, from 1 to {len(lines):,}")
    for number, line in enumerate(lines, 1):
        if "\0" in line or len(line) > limits.MAX_LINE_LENGTH:
            raise Refusal(
                "invalid", f"line {number} has a NUL character, or more than {limits.MAX_LINE_LENGTH:,} others"
            )


def _check_rights(state: State, user: str, spec: JobSpec) -> None:
    policy, name = state.policy, spec.get("job_class", DEFAULT_CLASS)
    if state.jobs_by_owner[user] >= policy.max_jobs_a_user:
        limit = f"{user} has {policy.max_jobs_a_user:,} jobs that have not ended, which is the limit"
        raise Refusal("too_many", f"{limit}; an array counts as one")
    if name not in policy.classes:
        raise Refusal("unknown_class", f"there is no class {name}; there are {', '.join(policy.classes)}")
    if user not in policy.class_users.get(name, {user}) and not is_admin(policy.trust, user):
        raise Refusal("forbidden", f"{user} may not use the class {name}; an admin can allow it with `serve --class`")
    if "reservation" in spec:
        reservation = state.known_reservation(spec["reservation"])
        if user not in reservation["users"] and not is_admin(policy.trust, user):
            raise Refusal(
                "forbidden", f"the reservation {reservation['name']} is for {', '.join(reservation['users'])}"
            )


def settle_memory(policy: Policy, spec: JobSpec) -> None:
    """A request becomes whole shares, and its limit a little more than those."""
    spec.pop("memory_limit", None)
    per_task, per_node = spec.pop("memory_per_task", 0), spec.pop("memory_per_node", 0)
    asked = per_task or per_node or policy.default_mib_per_cpu * spec.get("cpus_per_task", 1)
    if not asked:
        return
    rounded = min(-(-asked // policy.share_quantum_mib) * policy.share_quantum_mib, limits.MAX_MEMORY_MIB)
    spec["memory_limit"] = {
        "mib": rounded * (100 + policy.memory_margin_percent) // 100,
        "per": "node" if per_node else "task",
    }
    if per_node:
        spec["memory_per_node"] = rounded
    else:
        spec["memory_per_task"] = rounded


def _check_shape(state: State, spec: JobSpec) -> None:
    shape = shape_of(spec)
    if shape.tasks > limits.MAX_TASKS:
        raise Refusal("too_large", f"the job has {shape.tasks:,} tasks, and the limit is {limits.MAX_TASKS:,}")
    if shape.nodes and shape.nodes > shape.tasks:
        raise Refusal("invalid", f"{shape.tasks} tasks cannot fill {shape.nodes} nodes")
    if shape.nodes and shape.tasks_per_node and shape.nodes * shape.tasks_per_node < shape.tasks:
        raise Refusal("invalid", f"{shape.tasks} tasks do not fit {shape.nodes} nodes at {shape.tasks_per_node} a node")
    if why := state.scheduler.why_never(shape):
        may_pretend = state.policy.overcommit and (shape.nodes or 0) > len(state.nodes)
        raise Refusal(
            "too_wide", why + f"; `cplane local start --nodes {shape.nodes}` pretends to have them" * may_pretend
        )


def admit(state: State, user: str, spec: JobSpec, environment: dict[str, str], indexes: Indexes) -> Job:
    ledger = state.ledger
    row: JobRow = {
        "id": ledger.next_id("job"),
        "owner": user,
        "name": spec.setdefault("name", choices.name_of(spec)),
        "is_array": "array" in spec,
        "tasks": sum(each["tasks"] for each in spec["programs"]),
        "state": "pending",
        "revision": 0,
        "submitted": ledger.now,
        "started": None,
        "ended": None,
        "nodes": [],
        "progress": {"size": len(indexes), "cursor": 0, "returned": [], "withdrawn": [], "counts": {}},
        "cancelled": None,
        "cause": None,
    }
    if "memory_limit" in spec:
        row["memory_limit_mib"] = spec["memory_limit"]["mib"]
    if spec.pop("held", False):
        row["held_by"] = user
    stored: SpecRow = {"spec": spec, "environment": state.keep_environment(environment)}
    job = state.add_job(row, spec, stored["environment"], indexes)
    ledger.put("specs", (job.id,), stored)
    ledger.announce("job.submitted", job=job.id, owner=user, state="pending")
    return job
