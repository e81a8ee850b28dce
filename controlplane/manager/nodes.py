"""The manager's side of each agent's session, and the nodes' liveness."""

import signal

from controlplane.manager import dispatch, lifecycle, losses, steps
from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Node
from controlplane.manager.orders import directive_for
from controlplane.manager.state import State
from controlplane.store.rows import NodeRow
from controlplane_schemas import causes
from controlplane_schemas.events.fields import NodeState
from controlplane_schemas.events.nodes import Closing, Hello, PartReport, Report
from controlplane_schemas.events.system import DrainNode, NoticeType, RemoveNode
from controlplane_schemas.routes import node_key
from controlplane_schemas.timing import GRACE_SECONDS, HEARTBEAT_SECONDS

_LONGEST_LAG = 2.5 * HEARTBEAT_SECONDS


def reject(state: State, hello: Hello, message: str) -> None:
    state.orders.tell(node_key(hello["node"]), "node.rejected", session=hello["session"], message=message)


def take_hello(state: State, hello: Hello) -> None:
    if why := _reason_to_reject(state, hello):
        reject(state, hello, why)
        return
    if hello.get("ticket") != state.ticket_of(hello["node"]):
        # It may be late or a repeat, and what it says of the node no longer true.
        _resync(state, hello["node"], hello["session"])
        return
    state.hellos_taken[hello["node"]] += 1
    node = state.nodes.get(hello["node"])
    same_incarnation = node is not None and node.row["incarnation"] == hello["incarnation"]
    booted = node is None or node.row["process"] != hello["process"]
    if node is None:
        row: NodeRow = {"name": hello["node"], "state": "down", "since": 0, "cpus": 1, "incarnation": "", "process": ""}
        node = state.nodes[hello["node"]] = Node(row)
    before = node.row.copy()
    node.row.update(
        {
            "cpus": hello["cpus"],
            "memory_mib": hello.get("memory_mib", 0),
            "gpus": hello.get("gpus", 0),
            "labels": hello.get("labels", []),
            "incarnation": hello["incarnation"],
            "process": hello["process"],
        }
    )
    node.session, node.reports_taken, node.silence, node.lag = hello["session"], 0, 0.0, 0.0
    node.clock, node.closing, node.keeps_env = hello.get("clock"), hello.get("closing"), hello.get("keeps_env", False)
    if node.row != before or node.row["state"] != "up":
        _set_state(state, node, "up", "node.boot" if booted else "node.up")
    state.tell_scheduler(node)
    state.orders.restart(node)
    welcome = {"session": node.session, "trust": state.policy.trust, "ticket": state.ticket_of(node.name)}
    state.orders.tell(node_key(node.name), "node.welcome", **welcome)
    if node.reservation:
        state.tell_reservation(node)
    _reconcile(state, node, hello, same_incarnation)


def _reason_to_reject(state: State, hello: Hello) -> str | None:
    remedy = "start the manager with the store that they came from, or start the agent with another CPLANE_HOME"
    if hello["cluster"] not in (None, state.cluster):
        return f"this node holds tasks of cluster {hello['cluster']}, but the manager's is {state.cluster}; {remedy}"
    served = hello.get("served")
    if served and served["cluster"] == state.cluster and served["epoch"] > state.epoch:
        return f"this node has served a later leader than this one; {remedy}"
    if max(hello["held"], default=0) > state.ledger.counters["launch"]:
        return f"this node holds tasks that are newer than the manager's store; {remedy}"
    return None


def _reconcile(state: State, node: Node, hello: Hello, same_incarnation: bool) -> None:
    held = set(hello["held"])
    reported = {report["launch"] for report in hello["reports"] if report["state"] != "running"}
    losses.keep_strays(state, node.name, held - reported)
    for launch in sorted(held - reported):
        step = node.steps.get(launch)
        if (step is None or node.name not in step.open) and not losses.is_unknown(state, launch):
            # The manager gave this launch out, and has given it up since.
            state.orders.direct(node, {"launch": launch, "stop": int(signal.SIGTERM), "grace": GRACE_SECONDS})
    _take_reports(state, node, hello["reports"])
    for launch, step in list(node.steps.items()):
        if node.name not in step.open:
            continue
        if launch in held:
            if directive := directive_for(step):
                state.orders.direct(node, directive)
        elif same_incarnation:
            state.orders.launch(node, step)
        else:
            lifecycle.lose_part(state, node, step, "restarted, and its tasks did not survive")


def take_report(state: State, report: Report) -> None:
    node = state.nodes.get(report["node"])
    if node is None or node.session != report["session"] or report["seq"] > node.reports_taken + 1:
        _resync(state, report["node"], report["session"])
        return
    if report["seq"] <= node.reports_taken:
        return
    node.reports_taken, node.silence, node.clock = report["seq"], 0.0, report.get("clock")
    node.invalid_events = report.get("invalid", 0)
    if report["applied"] == node.orders_sent:
        node.log_level = report.get("log_level", "info")
    if any("lifeline" in step.allocation.row for step in node.steps.values()):
        state.orders.set(node)  # Their lifeline.
    if report["applied"] != node.applied:
        node.applied, node.lag = report["applied"], 0.0
    elif node.lag > _LONGEST_LAG:
        node.lag = 0.0
        _resync(state, node.name, report["session"])
    if report.get("leaving"):
        if node.row["state"] != "down":
            _set_state(state, node, "down", "node.shutdown")
    elif node.row["state"] == "unreachable":  # One that has left comes back only with a hello.
        _set_state(state, node, "up", "node.up")
    _take_reports(state, node, report.get("reports", []))
    if "closing" in report:
        _close(state, node, report["closing"])


def _close(state: State, node: Node, stage: Closing) -> None:
    """A service never ends by itself, and can start elsewhere, so it is not waited for."""
    node.closing = stage
    state.tell_scheduler(node)
    dispatch.recall_from(state, node)
    cause = causes.node_fault("lost", "node_stopped", node.name, f"node {node.name} was stopped")
    for allocation in [step.allocation for step in node.steps.values() if node.name in step.open]:
        if stage == "evict" or allocation.job.spec.get("service"):
            lifecycle.stop(state, allocation, cause)


def _resync(state: State, node: str, session: str) -> None:
    state.orders.tell(node_key(node), "node.resync", session=session, ticket=state.ticket_of(node))


def _take_reports(state: State, node: Node, reports: list[PartReport]) -> None:
    if strays := state.strays.get(node.name):
        ended = {report["launch"] for report in reports if report["state"] != "running"}
        losses.keep_strays(state, node.name, strays.keys() - ended)
    for report in reports:
        if step := node.steps.get(report["launch"]):
            steps.take_report(state, node, step, report)
        elif report["state"] != "running":
            state.orders.forget(node, report["launch"])


def _set_state(state: State, node: Node, new: NodeState, notice: NoticeType) -> None:
    node.row["state"], node.row["since"] = new, state.ledger.now
    state.ledger.put("nodes", (node.name,), node.row)
    state.tell_scheduler(node)
    state.ledger.announce(notice, node=node.name)
    if new != "up":
        dispatch.recall_from(state, node)


def pass_time(state: State, seconds: float) -> None:
    """`seconds` counts only time in which the manager could have heard the nodes."""
    policy = state.policy
    for node in state.nodes.values():
        node.silence += seconds
        node.lag = node.lag + seconds if node.applied < node.orders_sent else 0.0
        if node.silence > policy.unreachable_after and node.row["state"] == "up":
            _set_state(state, node, "unreachable", "node.unreachable")
        if node.silence > policy.lost_after and node.steps:
            losses.give_up(state, node, f"was silent for {policy.lost_after:g} s")


def drain(state: State, user: str, command: DrainNode) -> None:
    """What runs there goes on."""
    draining = command["type"] == "node.drain"
    state.require_admin(user, "drain or resume a node")
    node = state.known_node(command["node"])
    node.row.pop("drained", None)
    if draining:
        node.row["drained"] = f"by {user}" + (f": {command['reason']}" if "reason" in command else "")
        dispatch.recall_from(state, node)
    state.ledger.put("nodes", (node.name,), node.row)
    state.tell_scheduler(node)
    state.ledger.announce("node.drain_set" if draining else "node.drain_lifted", node=node.name, user=user)


def remove_node(state: State, user: str, command: RemoveNode) -> None:
    state.require_admin(user, "remove a node")
    node = state.known_node(command["node"])
    if node.session is not None and node.row["state"] == "up":
        raise Refusal("node_up", f"node {node.name} is up; stop its agent first")
    drop_node(state, node, f"was removed by {user}")


def drop_node(state: State, node: Node, why: str) -> None:
    losses.give_up(state, node, why)
    if reservation := state.reservations.get(node.reservation or ""):
        reservation["nodes"].remove(node.name)
        state.ledger.put("reservations", (reservation["name"],), reservation)
    del state.nodes[node.name]
    state.scheduler.remove_node(node.name)
    state.ledger.put("nodes", (node.name,), None)
    state.ledger.announce("node.removed", node=node.name)
