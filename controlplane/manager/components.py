"""The daemons of the head other than the leader: their heartbeats, and everyone's log levels."""

from typing import Any

from controlplane.manager.ledger import Refusal
from controlplane.manager.model import Component
from controlplane.manager.state import State
from controlplane.store.rows import ComponentRow
from controlplane_schemas.events.fields import LogLevel
from controlplane_schemas.events.system import AskLogLevel, ComponentHeartbeat, LogLevelReply

LOST_SECONDS = 30.0


def _announce(state: State, row: ComponentRow, what: str) -> None:
    kind: Any = f"{row['kind']}.{what}"
    state.ledger.announce(kind, host=row["host"], role=row["role"])


def _drop(state: State, process: str) -> ComponentRow:
    state.ledger.put("components", (process,), None)
    return state.components.pop(process).row


def heartbeat(state: State, user: str, beat: ComponentHeartbeat) -> LogLevelReply:
    process = beat["process"]
    if not (beat["kind"] == "gateway" and user in state.policy.trust["gateways"]):
        state.require_admin(user, f"run a {beat['kind']}")
    known = state.components.get(process)
    if process == state.process:
        return {"type": "reply.log_level", "to": beat["id"], "level": beat["log_level"]}  # From its time as a standby.
    if known is None or known.row["role"] != beat["role"]:
        row = ComponentRow(
            process=process, kind=beat["kind"], host=beat["host"], role=beat["role"], since=state.ledger.now
        )
        _announce(state, row, "role" if known or beat.get("has_led") else "boot")
        known = state.components[process] = Component(row)
        state.ledger.put("components", (process,), row)
    known.silence, known.log_level, known.trouble = 0.0, beat["log_level"], beat.get("trouble")
    if beat["leaving"]:
        _announce(state, _drop(state, process), "shutdown")
    return {"type": "reply.log_level", "to": beat["id"], "level": known.wanted_level or known.log_level}


def take_lead(state: State, host: str, epoch: int, predecessor: str | None) -> None:
    if predecessor is not None:
        state.ledger.announce("manager.lost", host=predecessor, role="leader")
    was_standing_by = state.process in state.components
    if was_standing_by:
        _drop(state, state.process)
    state.ledger.announce("manager.role" if was_standing_by else "manager.boot", host=host, role="leader", epoch=epoch)


def pass_time(state: State, seconds: float) -> None:
    for process, component in list(state.components.items()):
        component.silence += seconds
        if component.silence > LOST_SECONDS:
            _announce(state, _drop(state, process), "lost")


def log_level(state: State, user: str, request: AskLogLevel) -> LogLevelReply:
    name, wanted = request["component"], request.get("level")
    if wanted:
        state.require_admin(user, "set a log level")
    level: LogLevel
    running = [each for each in state.components.values() if each.row["kind"] == name and each.row["role"] != "standby"]
    if name == "manager":
        level = state.log_level = wanted or state.log_level
    elif running:
        for component in running:
            component.wanted_level = wanted or component.wanted_level
        level = running[0].wanted_level or running[0].log_level
    elif (node := state.nodes.get(name)) and node.session and node.row["state"] == "up":
        level = node.log_level = wanted or node.log_level
        if wanted:
            state.orders.set(node, log_level=wanted)
    else:
        raise Refusal(
            "unknown_component", f"no {name} is running; name manager, controller, gateway or a node that is up"
        )
    return {"type": "reply.log_level", "to": request["id"], "level": level}
