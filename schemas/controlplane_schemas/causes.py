"""The reasons for which work ends, with their exit codes."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The CLI needs only the codes.
    from controlplane_schemas.events.fields import Cause, FinalState

TIME_LIMIT = 124
CLUSTER_FAULT = 125
CANNOT_EXECUTE = 126
NOT_FOUND = 127
NO_STEPS_IN_A_DEVICE = "a device cannot start a step; add to its topology instead"
_LONGEST_MESSAGE = 8000


def cause(state: FinalState, reason: str, exit_code: int, message: str) -> Cause:
    return {"state": state, "reason": reason, "exit_code": exit_code, "message": message[:_LONGEST_MESSAGE]}


def rank_failure(reason: str, exit_code: int, rank: int, node: str, what: str, step: int = 0) -> Cause:
    who = f"rank {rank} of step {step}" if step else f"rank {rank}"
    return {**cause("failed", reason, exit_code, f"{who} on {node} {what}"), "rank": rank, "node": node}


def node_fault(state: FinalState, reason: str, node: str, message: str) -> Cause:
    return {**cause(state, reason, CLUSTER_FAULT, message), "node": node}


def outcome(subject: str, state: str, message: str) -> str:
    """`job 7 was cancelled by ann`, or `step 2 failed: ...`."""
    verb = {"timeout": "timed out", "failed": "failed"}.get(state, f"was {state}")
    detail = message.removeprefix(state)
    return f"{subject} {verb}{detail if detail != message or not detail else f': {detail}'}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in signal.Signals.__members__.values() else f"signal {number}"


COMPLETED = cause("completed", "completed", 0, "")


def was_killed(failure: Cause) -> bool:
    return failure["reason"] in ("signal", "memory_limit") and failure["exit_code"] == 128 + signal.SIGKILL


def explains(later: Cause, earlier: Cause) -> bool:
    """The peers of a killed rank abort, and their news can come first. Their own failure sends no SIGKILL."""
    return was_killed(later) and earlier["reason"] == "aborted" and later.get("rank") != earlier.get("rank")
