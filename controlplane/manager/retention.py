"""Removes what has been over for longer than the policy keeps it, a little at a time."""

from collections import Counter

from controlplane.manager.state import State

_COMMAND_SECONDS = 86400
_DELAY_SECONDS = 300.0
_ROWS_A_TICK = 2000


def forget_old(state: State, seconds: float) -> None:
    """By the clock as it was some minutes ago: if it leaps, a command that is still being repeated must be known."""
    history, ledger, readings = state.history, state.ledger, state.clock_readings
    state.time_in_office += seconds
    if not readings or state.time_in_office >= readings[-1][0] + _DELAY_SECONDS:
        readings[:] = [*readings[-1:], (state.time_in_office, ledger.now)]
    if len(readings) < 2:
        return
    now = min(reading for _, reading in readings)
    for name in history.commands_before(now - _COMMAND_SECONDS, _ROWS_A_TICK):
        ledger.put("commands", (name,), None)
    horizon, room = now - state.policy.keep_history, _ROWS_A_TICK
    for seq in history.notices_before(horizon, _ROWS_A_TICK):
        ledger.put("notices", (seq,), None)
    released: Counter[str] = Counter()
    for job in history.jobs_ended_before(horizon, _ROWS_A_TICK // 4):
        allocations = history.allocations_after(job["id"], 0, room)
        for allocation in allocations:
            _forget_allocation(state, allocation["id"])
        room -= len(allocations)
        if not room:
            break
        released[history.spec(job["id"])["environment"]] += 1
        for table in ("jobs", "specs", "layouts"):
            ledger.put(table, (job["id"],), None)
        if job.get("is_topology") and (record := state.topology(job["name"])) and record["job"] == job["id"]:
            ledger.put("topologies", (job["name"],), None)
    for digest, count in released.items():
        if not state.uses_environment(digest) and history.environment_users(digest, count + 1) == count:
            ledger.put("environments", (digest,), None)


def _forget_allocation(state: State, allocation: int) -> None:
    state.ledger.put("allocations", (allocation,), None)
    for step in state.history.steps(allocation):
        state.ledger.put("steps", (allocation, step["launch"]), None)
        for position in step["parts"]:
            state.ledger.put("parts", (allocation, step["launch"], position), None)
