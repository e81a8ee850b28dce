"""Stops the steps that have a caller, ends them, and tells the caller. Their end is not their job's."""

import signal

from controlplane.manager.model import Step
from controlplane.manager.orders import directive_for
from controlplane.manager.state import State
from controlplane_schemas import causes
from controlplane_schemas.events.calls import CallAnswer
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.timing import FAILURE_GRACE_SECONDS, GRACE_SECONDS


def grace_for(cause: Cause) -> float:
    return GRACE_SECONDS if cause["state"] in ("cancelled", "timeout") else FAILURE_GRACE_SECONDS


def cancellation(message: str, number: int = signal.SIGTERM) -> Cause:
    return causes.cause("cancelled", "cancelled", 128 + number, message)


def answer_of(step: Step) -> CallAnswer:
    call = step.row["call"]
    answer: CallAnswer = {"number": call["caller"]["number"], "step": step.row["number"], "state": "started"}
    if call["ended"] is not None:
        heard = [node for node in step.row["nodes"] if node not in call.get("silent", ())]
        answer.update({"state": "ended", "cause": call["cause"], "nodes": heard})
    elif call["started"] is None:
        answer["state"] = "waiting"
    return answer


def tell_caller(state: State, step: Step) -> None:
    call = step.row["call"]
    node = state.nodes.get(call["caller"]["node"])
    parent = node.steps.get(call["parent"]) if node else None
    if node and parent and node.name in parent.open:
        state.orders.answer(node, parent.launch, answer_of(step))


def stop(
    state: State, step: Step, cause: Cause, first_signal: int = signal.SIGTERM, grace: float | None = None
) -> None:
    """The first cause stands; only SIGKILL overrides an earlier stop."""
    call = step.row["call"]
    is_news = "stop" not in call or first_signal == signal.SIGKILL != call["stop"][0]
    if call["ended"] is not None or step.finished or not is_news:
        return
    call.setdefault("cause", cause)
    if call["started"] is None:
        conclude(state, step)
        return
    call["stop"] = (int(first_signal), grace_for(cause) if grace is None else grace)
    state.save_step(step)
    directive = directive_for(step)
    assert directive
    for name in step.open:
        state.orders.direct(state.nodes[name], directive)


def abandon(state: State, parent: Step, node: str) -> None:
    """Nobody is left to read what the calls from this part print."""
    for step in list(parent.allocation.later.values()):
        call = step.row.get("call")
        if call and call["parent"] == parent.launch and call["caller"]["node"] == node:
            stop(state, step, cancellation("the task that started it has ended"), grace=FAILURE_GRACE_SECONDS)


def conclude(state: State, step: Step) -> None:
    call, allocation = step.row["call"], step.allocation
    call["cause"] = call.get("cause") or call.get("failure") or causes.COMPLETED
    call["ended"] = state.ledger.now
    for spent in ("request", "shares", "seating", "failure", "stop"):
        call.pop(spent, None)  # type: ignore[misc]
    step.row.pop("changes", None)
    del allocation.later[step.launch]
    state.roomier[allocation.id] = allocation
    state.save_step(step)
    tell_caller(state, step)
