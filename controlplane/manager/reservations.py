"""Whole nodes that are set aside for some users."""

from controlplane.manager import dispatch, lifecycle
from controlplane.manager.ledger import Refusal
from controlplane.manager.state import State
from controlplane_schemas import causes
from controlplane_schemas.events.system import CreateReservation, DeleteReservation, Reservation


def create(state: State, user: str, command: CreateReservation) -> None:
    state.require_admin(user, "make a reservation")
    name = command["name"]
    if name in state.reservations:
        raise Refusal("name_taken", f"there is already a reservation {name}")
    now, duration = state.ledger.now, command.get("duration")
    reservation: Reservation = {
        "name": name,
        "nodes": _choose(state, command),
        "users": command["users"] or [user],
        "since": now,
        "until": now + duration if duration else None,
    }
    state.reservations[name] = reservation
    state.ledger.put("reservations", (name,), reservation)
    state.ledger.announce("reservation.created", reservation=name, user=user)
    _apply(state, reservation, name)


def _choose(state: State, command: CreateReservation) -> list[str]:
    for name in command.get("nodelist", ()):
        if taken := state.known_node(name).reservation:
            raise Refusal("reserved", f"node {name} is in the reservation {taken}")
    if "nodelist" in command:
        return list(dict.fromkeys(command["nodelist"]))
    free, count = (
        [name for name, node in state.nodes.items() if node.takes_work and not node.reservation],
        command.get("nodes", 1),
    )
    if len(free) < count:
        raise Refusal("too_wide", f"the reservation needs {count} nodes, and {len(free)} are up and not reserved")
    return sorted(free, key=lambda name: (state.scheduler.used(name).cpus, name))[:count]


def _apply(state: State, reservation: Reservation, name: str | None) -> None:
    for node in filter(None, map(state.nodes.get, reservation["nodes"])):
        node.reservation = name
        state.tell_scheduler(node)
        state.tell_reservation(node)
        dispatch.recall_from(state, node)


def delete(state: State, user: str, command: DeleteReservation) -> None:
    state.require_admin(user, "delete a reservation")
    _end(state, state.known_reservation(command["name"])["name"], f"was deleted by {user}")


def expire(state: State) -> None:
    for name, reservation in list(state.reservations.items()):
        if reservation["until"] is not None and reservation["until"] <= state.ledger.now:
            _end(state, name, "has run out")


def _end(state: State, name: str, how: str) -> None:
    """What is running goes on. What waits for these nodes could never start."""
    _apply(state, state.reservations.pop(name), None)
    state.ledger.put("reservations", (name,), None)
    state.ledger.announce("reservation.ended", reservation=name)
    cause = causes.cause("cancelled", "reservation_ended", 1, f"its reservation {name} {how}")
    for job in [job for job in state.jobs.values() if job.spec.get("reservation") == name]:
        lifecycle.cancel_pending(state, job, cause)
