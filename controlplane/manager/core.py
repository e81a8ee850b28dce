"""The manager's core: it takes events and the time, and returns rows to record and events to send."""

from collections.abc import Callable
from typing import Any

from controlplane.manager import (
    calls,
    commands,
    components,
    dependencies,
    dispatch,
    losses,
    nodes,
    reservations,
    retention,
    retries,
    topologies,
)
from controlplane.manager.ledger import Effects, Refusal
from controlplane.manager.policy import Policy
from controlplane.manager.state import State
from controlplane.store.history import History
from controlplane.store.rows import CommandRow
from controlplane_schemas import routes
from controlplane_schemas.names import escape, node_account
from controlplane_schemas.trust import speaks_for_node
from controlplane_schemas.wire import Event, error_reply

COMMANDS: dict[str, Callable[[State, str, Any], Event | int | None]] = {
    "job.submit": commands.submit,
    "job.submit_many": commands.submit_many,
    "job.cancel": commands.cancel,
    "job.signal": commands.send_signal,
    "job.hold": commands.hold,
    "job.release": commands.release,
    "job.rerun": commands.rerun,
    "node.drain": nodes.drain,
    "node.resume": nodes.drain,
    "reservation.create": reservations.create,
    "reservation.delete": reservations.delete,
    "node.remove": nodes.remove_node,
    "topology.create": topologies.create,
    "topology.revise": topologies.revise,
    "topology.close": topologies.close,
    "topology.note": topologies.note,
    "controller.register": topologies.register,
}
"""Each returns the job that it was about, if any, or a reply of its own."""
_NEW_WORK = ("job.submit", "job.submit_many", "job.rerun", "topology.create")
PASSING: dict[str, Callable[[State, str, Any], Event]] = {
    "component.heartbeat": components.heartbeat,
    "log.level": components.log_level,
}
"""Commands that are safe to repeat, and so are not recorded."""


def _as_reply(request: str, outcome: Event | int | None) -> dict[str, Any]:
    if outcome is None or isinstance(outcome, int):
        return {"type": "reply.accepted", "to": request, **({} if outcome is None else {"job": outcome})}
    return dict(outcome)


class ManagerCore:
    """Between two calls of `settle`, the caller must commit the changes that the first returned."""

    def __init__(self, history: History, policy: Policy, cluster: str, epoch: int) -> None:
        self.state = State(history, policy, cluster, epoch)
        self.epoch = epoch

    def set_time(self, now: float) -> None:
        self.state.ledger.now = now

    def boot(self, host: str, process: str = "", predecessor: str | None = None, job_floor: int | None = None) -> None:
        """A `job_floor` says that history may be missing, and above which id to go on."""
        state = self.state
        state.process = process
        components.take_lead(state, host, self.epoch, predecessor)
        if job_floor is not None:
            losses.allow_for_gap(state, job_floor)
        for job in list(state.jobs.values()):
            dependencies.enrol(state, job)
        for job in state.jobs.values():
            state.offer(job)
        self.state.orders.tell(routes.ALL_NODES_KEY, "node.resync", ticket=state.ticket_of(None))

    def shut_down(self, host: str) -> None:
        self.state.ledger.announce("manager.shutdown", host=host, epoch=self.epoch)

    def command(self, user: str, event: Any) -> Event:
        """Apply a command once, however often it is repeated. The reply must wait for the commit."""
        state, now = self.state, self.state.ledger.now
        if event["type"] in PASSING:
            try:
                return PASSING[event["type"]](state, user, event)
            except Refusal as refusal:
                return error_reply(event["id"], refusal.code, str(refusal))
        name = f"{escape(user)}.{event['id']}"
        earlier: CommandRow | None = state.ledger.pending("commands", (name,)) or state.history.command(name)
        if earlier:
            return earlier["reply"]
        if now > event.get("expires", now):
            return {**error_reply(event["id"], "expired", "the command expired before it was applied"), "time": now}
        try:
            if state.disk_trouble and event["type"] in _NEW_WORK:
                raise Refusal(
                    "disk_full", f"the manager takes no new work: {state.disk_trouble}; free some space there"
                )
            reply = _as_reply(event["id"], COMMANDS[event["type"]](state, user, event))
        except Refusal as refusal:
            # Recorded too, or a copy still in flight could be applied after the user was told no.
            reply = dict(error_reply(event["id"], refusal.code, str(refusal)))
        state.ledger.put("commands", (name,), CommandRow(time=now, reply=reply))
        return reply

    def report(self, account: str, event: Any) -> bool:
        """Take a node's hello or report. False if `account` may not speak for that node."""
        allowed = speaks_for_node(self.state.policy.trust, account, event["node"])
        if event["type"] == "node.report":
            if allowed:
                nodes.take_report(self.state, event)
        elif allowed:
            nodes.take_hello(self.state, event)
        else:
            remedy = f"connect as {node_account(event['node'])!r}, or with the manager's own account"
            nodes.reject(self.state, event, f"the account {account!r} may not speak for this node; {remedy}")
        return allowed

    def tick(self, seconds: float) -> None:
        state = self.state
        nodes.pass_time(state, seconds)
        dispatch.recall_stalled(state)
        components.pass_time(state, seconds)
        reservations.expire(state)
        retries.wake_sleepers(state)
        dispatch.preempt(state)
        losses.cool_off(state, seconds)
        retention.forget_old(state, seconds)

    def settle(self) -> Effects:
        dependencies.pass_on_endings(self.state)
        dispatch.dispatch(self.state)
        calls.start_waiting(self.state)
        orders = self.state.orders.close()
        self.state.let_go_of_vacated()
        return self.state.ledger.close(first=orders)
