"""Work that the manager has lost sight of, and which may still be running."""

from controlplane.manager import lifecycle
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Node
from controlplane.manager.state import State
from controlplane.store.rows import StrayRow

_SECONDS_TO_END_A_TASK = 4.0
_MOST_LAUNCHES_A_SECOND = 10_000


def give_up(state: State, node: Node, why: str) -> None:
    node.session = None  # If it comes back, it must reconcile.
    strays = state.strays.get(node.name, {})
    for step in [step for step in node.steps.values() if node.name in step.open]:
        row, job = step.allocation.row, step.allocation.job
        left = row["lifeline"] + _SECONDS_TO_END_A_TASK - node.silence if "lifeline" in row else None
        if left is None or left > 0:
            strays[step.launch] = job.id
        if left is None:
            row["final"] = True
            state.save(step.allocation)
        elif left > 0:
            job.row["cool_off"] = state.cooling[job.id] = max(left, state.cooling.get(job.id, 0))
            job.row.setdefault("cooling", []).append(row["index"])
            state.ledger.touch(job)
        lifecycle.lose_part(state, node, step, why)
    _save_strays(state, node.name, strays)


def _save_strays(state: State, node: str, strays: dict[int, int]) -> None:
    if strays or state.strays.pop(node, None) is not None:
        state.ledger.put("strays", (node,), StrayRow(node=node, jobs=list(strays.items())) if strays else None)
    if strays:
        state.strays[node] = strays


def keep_strays(state: State, node: str, running: set[int]) -> None:
    """The others are known to have ended."""
    if (strays := state.strays.get(node)) and not strays.keys() <= running:
        _save_strays(state, node, {launch: job for launch, job in strays.items() if launch in running})


def check_is_gone(state: State, job: int) -> None:
    if nodes := [node for node, strays in state.strays.items() if job in strays.values()]:
        raise Refusal("may_be_alive", f"a lost task of job {job} may still be running on {', '.join(nodes[:10])}")


def cool_off(state: State, seconds: float) -> None:
    """Counted in ticks, so that no step of the clock cuts it short."""
    for job_id in list(state.cooling):
        state.cooling[job_id] -= seconds
        job = state.jobs.get(job_id)
        if job is None or state.cooling[job_id] <= 0:
            del state.cooling[job_id]
        if job and job_id not in state.cooling:
            del job.row["cool_off"], job.row["cooling"]
            state.ledger.touch(job)
            state.offer(job)


def allow_for_gap(state: State, job_floor: int) -> None:
    """This store is older than the cluster. Nothing that may have run meanwhile runs again unasked."""
    ledger, counters = state.ledger, state.ledger.counters
    first_unknown = counters["launch"] + 1
    counters["job"] = job_floor
    counters["launch"] = max(counters["launch"], int(ledger.now * _MOST_LAUNCHES_A_SECOND))
    counters["unknown_launches"] = [first_unknown, ledger.next_id("launch")]
    for node in state.nodes.values():
        node.row["incarnation"] = ""
        ledger.put("nodes", (node.name,), node.row)
    for job in state.jobs.values():
        if job.unassigned or job.may_run_again:
            job.row["held_by"], job.row["may_have_run"] = job.row.get("held_by", job.row["owner"]), True
            ledger.touch(job)


def is_unknown(state: State, launch: int) -> bool:
    """It was given out in a part of the history that is missing, so nobody has asked for it to end."""
    first, last = state.ledger.counters.get("unknown_launches", (0, 0))
    return first <= launch < last
