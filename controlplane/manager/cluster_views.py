"""How nodes and the whole cluster look from outside."""

from collections import Counter

from controlplane.manager.model import Node
from controlplane.manager.state import State
from controlplane.store.sqlite import Position
from controlplane_schemas.events.system import ComponentView, NodeView, StatusView


def node_view(state: State, node: Node) -> NodeView:
    row, used = node.row, state.scheduler.used(node.name)
    return {
        "name": node.name,
        "state": node.shown_state,
        "cpus": row["cpus"],
        "cpus_used": used.cpus,
        "memory_mib": row.get("memory_mib", 0),
        "memory_used_mib": used.memory,
        "gpus": row.get("gpus", 0),
        "gpus_used": used.gpus,
        "labels": row.get("labels", []),
        "reservation": node.reservation,
        "drain_reason": node.drain_reason if row["state"] == "up" else row.get("drained"),
        "since": row["since"],
    }


def _components(state: State, leader: ComponentView) -> list[ComponentView]:
    views = [leader]
    for component in state.components.values():
        row, silent = component.row, component.silence > state.policy.unreachable_after
        health = f"silent for {component.silence:.0f} s" if silent else component.trouble or "ok"
        views.append(
            {"kind": row["kind"], "host": row["host"], "role": row["role"], "since": row["since"], "health": health}
        )
    if not any(view["kind"] == "controller" for view in views):
        views.append({"kind": "controller", "host": "", "role": "", "since": 0, "health": "not running"})
    return views


def status_view(state: State, position: Position, leader: ComponentView, invalid_events: int) -> StatusView:
    nodes = [node_view(state, node) for node in state.nodes.values()]
    present = [node for node in nodes if node["state"] in ("up", "draining")]
    return {
        "cluster": position.cluster,
        "epoch": position.epoch,
        "manager": leader["host"],
        "since": leader["since"],
        "journal_seq": position.seq,
        "policy": state.policy.scheduling,
        "components": _components(state, leader),
        "nodes": Counter(node["state"] for node in nodes),
        "cpus": sum(node["cpus"] for node in present),
        "cpus_used": sum(node["cpus_used"] for node in present),
        "memory_mib": sum(node["memory_mib"] for node in present),
        "memory_used_mib": sum(node["memory_used_mib"] for node in nodes),
        "gpus": sum(node["gpus"] for node in present),
        "gpus_used": sum(node["gpus_used"] for node in present),
        "jobs": Counter(job.row["state"] for job in state.jobs.values()),
        "invalid_events": invalid_events + sum(node.invalid_events for node in state.nodes.values()),
    }
