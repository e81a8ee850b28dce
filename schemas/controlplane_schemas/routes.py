"""The route table: for each event, its exchange, its routing key and who may send it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from controlplane_schemas.names import escape, is_node_account

COMMANDS = "cplane.commands"
ORDERS = "cplane.orders"
REPORTS = "cplane.reports"
TRAFFIC = "cplane.traffic"
EVENTS = "cplane.events"
REPLIES = "cplane.replies"
DEAD = "cplane.dead"
JOURNAL = "cplane.journal"
EXCHANGES = (COMMANDS, ORDERS, REPORTS, TRAFFIC, EVENTS, REPLIES, DEAD, JOURNAL)

KEEPER_LINK = "keeper socket"
"""Stands for the exchange of events that never leave their node."""

MANAGER_KEY = "manager"
CONTROLLER_KEY = "controller"
ALL_NODES_KEY = "all"

MANAGER_QUEUE = "cplane.manager"
"""Exclusive: whoever holds it is the leader."""
CONTROLLER_QUEUE = "cplane.controller"

Role = Literal["user", "node", "manager", "controller"]


class Route(NamedTuple):
    exchange: str
    senders: tuple[Role, ...]
    key: Callable[[Mapping[str, Any]], str] | None
    """None where the sender names the receiver: a node's key, or a reply key."""


def node_key(node: str) -> str:
    return f"node.{escape(node)}"


def node_queue(node: str) -> str:
    return f"cplane.{node_key(node)}"


def with_spares(queue: str) -> list[str]:
    """A queue may be stranded on a lost node of the broker, and a broker of five can lose two."""
    return [queue, f"{queue}.spare1", f"{queue}.spare2"]


def node_bindings(node: str) -> list[tuple[str, str]]:
    return [*((exchange, node_key(node)) for exchange in (ORDERS, COMMANDS, TRAFFIC)), (ORDERS, ALL_NODES_KEY)]


def reply_key(account: str, reply_to: str) -> str:
    """Replies go under the validated account's name, so nobody can aim one at someone else."""
    return f"{escape(account)}.{reply_to}"


def reply_queue(account: str, token: str) -> str:
    return f"cplane.reply.{reply_key(account, token)}"


def _by_node(event: Mapping[str, Any]) -> str:
    return node_key(event["node"])


_GROUPS = {
    Route(COMMANDS, ("user",), lambda _: MANAGER_KEY): """
        job.submit job.submit_many job.cancel job.signal job.wait job.show job.list output.locate
        node.list node.remove cluster.status events.read topology.create topology.get topology.list
        job.failures job.hold job.release job.rerun node.drain node.resume log.level
        reservation.create reservation.delete reservation.list store.read workload.add workload.poll history.read""",
    Route(COMMANDS, ("manager",), lambda _: MANAGER_KEY): "journal.progress",
    Route(COMMANDS, ("controller",), lambda _: MANAGER_KEY): """
        topology.revise topology.close topology.note controller.register component.heartbeat""",
    Route(COMMANDS, ("user",), lambda _: CONTROLLER_KEY): "topo.drive topo.state topo.plan topo.get topo.watch",
    Route(COMMANDS, ("user", "controller"), _by_node): """
        device.check_state device.change_state device.launch device.subscribe device.unsubscribe device.exiting_received
        device.dump_config device.get_properties device.set_properties device.count""",
    Route(REPLIES, ("controller",), None): "reply.state reply.plan reply.properties reply.changes",
    Route(COMMANDS, ("user",), _by_node): "output.read input.write",
    Route(REPLIES, ("manager",), None): """
        reply.accepted reply.submitted reply.job reply.detail reply.jobs reply.located reply.nodes reply.status
        reply.events reply.topology reply.topologies reply.reservations reply.log_level reply.progress
        reply.failures reply.store reply.added reply.addition reply.history""",
    Route(REPLIES, ("node",), None): """
        reply.output reply.written device.status device.state_change device.done device.counts device.properties""",
    Route(REPLIES, ("manager", "node", "controller"), None): "reply.error",
    Route(ORDERS, ("manager",), None): "node.welcome node.rejected node.resync node.orders node.answer",
    Route(REPORTS, ("node",), _by_node): "node.hello node.report node.request",
    Route(TRAFFIC, ("node",), None): """
        fence.part fence.done letter.receipt letter.answer rank.message rank.watch rank.modex
        name.publish name.lookup name.unpublish
        call.begun call.output call.hungry call.done call.credit call.input call.resize call.signal""",
    Route(EVENTS, ("manager",), lambda event: f"job.{event['job']}"): """
        job.submitted job.started job.requeued job.ended job.element_failed step.init step.finalize step.abort
        job.held job.released topology.command topology.done topology.failed""",
    Route(EVENTS, ("manager",), _by_node): """
        node.boot node.up node.unreachable node.shutdown node.removed node.drain_set node.drain_lifted""",
    Route(EVENTS, ("manager",), lambda _: MANAGER_KEY): """
        reservation.created reservation.ended manager.boot manager.role manager.shutdown manager.lost
        controller.boot controller.role controller.shutdown controller.lost
        gateway.boot gateway.shutdown gateway.lost""",
    Route(JOURNAL, ("manager",), lambda _: MANAGER_KEY): "journal.marker journal.entry",
    Route(KEEPER_LINK, ("node",), None): """
        keeper.hello keeper.report keeper.log keeper.orders keeper.bury keeper.ping keeper.request""",
}

ROUTES: dict[str, Route] = {kind: route for route, kinds in _GROUPS.items() for kind in kinds.split()}


def key_of(event: Mapping[str, Any]) -> str:
    derive = ROUTES[event["type"]].key
    if derive is None:
        raise ValueError(f"{event['type']} needs a named receiver")
    return derive(event)


def may_answer(account: str | None, reply: Mapping[str, Any]) -> bool:
    """A node answers only what it was asked: ids cannot be guessed, and it has no say in the manager's answers."""
    if account and not is_node_account(account):
        return True
    route = ROUTES.get(kind) if isinstance(kind := reply.get("type"), str) else None
    return bool(account and route and "node" in route.senders and reply.get("to"))
