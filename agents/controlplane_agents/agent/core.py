"""The agent's core: its session with the manager, and the routing of events to and from its keepers."""

from collections.abc import Callable
from typing import Any, Protocol, TypedDict

from controlplane_agents.agent.early import EarlyTraffic
from controlplane_agents.agent.holdings import Holdings
from controlplane_agents.agent.spec import NodeSpec
from controlplane_agents.runtime import log
from controlplane_schemas import causes
from controlplane_schemas.events.keeper import KeeperHello
from controlplane_schemas.events.nodes import Closing, Directive, Orders, Reserved, Work
from controlplane_schemas.routes import REPLIES, ROUTES, node_key
from controlplane_schemas.timing import HEARTBEAT_SECONDS
from controlplane_schemas.trust import Forbidden, Trust, caller, may_act_on, speaks_for_node
from controlplane_schemas.wire import Event, InvalidEvent, error_reply

_FIRST_HELLO_SECONDS = 1.0
_LONGEST_HELLO_SECONDS = 8.0
_REPORTS_AN_EVENT = 500
_PULSE_SECONDS = 1.0
_TICK_JITTER_SECONDS = 0.05


class Identity(TypedDict):
    """What the node remembers across restarts of its agent."""

    incarnation: str
    cluster: str | None
    epoch: int
    trust: Trust | None


class World(Protocol):
    def publish(self, event: Event, *keys: str) -> None: ...

    def to_keeper(self, owner: str, event: Event, **header: str | list[str]) -> None: ...

    def why_unserved(self, owner: str) -> str | None:
        """Why this node cannot run that user's tasks."""

    def save(self, identity: Identity) -> None:
        """Return once it is durable."""

    def log(self, level: str, event: str, **details: Any) -> None: ...


class AgentCore:
    def __init__(self, spec: NodeSpec, identity: Identity, world: World, new_token: Callable[[], str]) -> None:
        self.holdings = Holdings()
        self.joined = False
        self.invalid_events = 0
        self._spec = spec
        self._identity = identity
        self._world = world
        self._new_token = new_token
        self._process = new_token()
        self._adopting = True
        self._leaving = False
        self._closing: Closing | None = None
        self._now = 0.0
        self._ticket: str | None = None
        self._heard: float | None = None
        self._session: str | None = None
        self._sent = self._applied = 0
        self._due = 0.0
        """When to send the next hello or heartbeat."""
        self._hello_pause = _FIRST_HELLO_SECONDS
        self._early = EarlyTraffic(self._pass_traffic)
        self._pulse_due = 0.0
        self._reservation: Reserved | None = None
        self._environment: dict[str, str] = {}

    def connect(self) -> None:
        """Call once the keepers have all been heard, and again on each new connection."""
        self._adopting = False
        self._hello_pause = _FIRST_HELLO_SECONDS
        self._start_session()

    def disconnect(self) -> None:
        self._session, self.joined = None, False

    def _start_session(self) -> None:
        holdings, hardware = self.holdings, self._spec.hardware
        self._session, self.joined, self._sent, self._applied = self._new_token(), False, 0, 0
        self._due = self._now + self._hello_pause
        holdings.unsent.clear()
        cluster = self._identity["cluster"]
        optional = {
            "ticket": self._ticket,
            "closing": self._closing,
            "served": cluster and {"cluster": cluster, "epoch": self._identity["epoch"]},
        }
        self._world.publish(
            {
                **{name: value for name, value in optional.items() if value},
                "clock": self._now,
                "type": "node.hello",
                "node": self._spec.name,
                "session": self._session,
                "process": self._process,
                "incarnation": self._identity["incarnation"],
                "cluster": self._identity["cluster"] if holdings.owners else None,
                "cpus": hardware.cpus,
                "memory_mib": hardware.memory_mib,
                "gpus": len(hardware.gpus),
                "labels": list(hardware.labels),
                "keeps_env": True,
                "held": list(holdings.owners),
                "reports": list(holdings.reports.values()),
            }
        )

    def tick(self, now: float) -> None:
        self._now = now
        self._early.expire(now)
        if self._session and now >= self._due:
            if self.joined:
                self._report([])
            else:
                self._hello_pause = min(2 * self._hello_pause, _LONGEST_HELLO_SECONDS)
                self._start_session()

    def flush(self) -> None:
        if self.joined:
            reports = list(self.holdings.unsent.values())
            self.holdings.unsent.clear()
            for start in range(0, len(reports), _REPORTS_AN_EVENT):
                self._report(reports[start : start + _REPORTS_AN_EVENT])

    def _report(self, reports: list[Any]) -> None:
        self._sent += 1
        self._due = self._now + HEARTBEAT_SECONDS - _TICK_JITTER_SECONDS
        level = None if log.level_of("agent") == "info" else log.level_of("agent")
        optional = {
            "reports": reports,
            "invalid": self.invalid_events,
            "leaving": self._leaving,
            "closing": self._closing,
            "log_level": level,
        }
        numbers = {"session": self._session, "seq": self._sent, "applied": self._applied, "clock": self._now}
        event = {"type": "node.report", "node": self._spec.name, **numbers}
        self._world.publish({**event, **{name: value for name, value in optional.items() if value}})

    def close(self, stage: Closing) -> None:
        self._closing = stage
        if self.joined:
            self._report([])

    def leave(self) -> None:
        """Running tasks go on, for the next agent to adopt. Those that have not started are given back."""
        self._leaving = True
        if self.joined:
            self._report([])
        self._direct([{"launch": launch, "recall": True} for launch in self.holdings.owners])

    def from_manager(self, account: str, event: Any) -> None:
        trust = self._identity["trust"]
        expected = self._spec.manager_account or (trust["manager"] if trust else account)
        if account != expected:
            remedy = "if the manager's account has changed, restart the agent with --manager-account"
            raise InvalidEvent("forbidden", f"this node takes orders from {expected!r}, not {account!r}; {remedy}")
        same_cluster = event["cluster"] == self._identity["cluster"]
        deposed = same_cluster and event["epoch"] < self._identity["epoch"]
        if self._session is None or event.get("session", self._session) != self._session:
            return
        match event["type"]:
            case "node.resync" if "ticket" not in event:  # A candidate asks whom the nodes have served.
                self._start_session()
            case "node.rejected":
                self._world.log("error", "the manager does not accept this node", cause=event["message"])
            case _ if deposed:
                pass
            case "node.answer":
                if owner := self.holdings.owners.get(event["launch"]):
                    self._world.to_keeper(owner, event)
            case "node.resync":
                self._ticket = event["ticket"]
                self._start_session()
            case "node.welcome" if same_cluster or not self.holdings.owners:
                self._join(event)
            case "node.orders" if event["seq"] > self._applied + 1 or not self.joined:
                self._start_session()
            case "node.orders" if event["seq"] == self._applied + 1:
                self._applied += 1
                if "work" in event:
                    self._environment = event["work"]["spec"].setdefault("env", self._environment)
                self._heard = event.get("heard")
                self._pulse()
                self._take_orders(event)

    def _join(self, welcome: Any) -> None:
        served = {name: welcome[name] for name in ("cluster", "epoch", "trust")}
        self._remember({**self._identity, **served})  # type: ignore[typeddict-item]
        self.joined, self._ticket, self._reservation = True, welcome.get("ticket"), None
        self._hello_pause, self._due = _FIRST_HELLO_SECONDS, self._now
        self._world.log(
            "info", "joined", cluster=welcome["cluster"], epoch=welcome["epoch"], held=len(self.holdings.owners)
        )

    def _remember(self, identity: Identity) -> None:
        if identity != self._identity:
            self._world.save(identity)
            self._identity = identity

    def _order(self, owner: str, **contents: Any) -> None:
        stamp = {"cluster": self._identity["cluster"], **({} if self._heard is None else {"heard": self._heard})}
        self._world.to_keeper(owner, {"type": "keeper.orders", **stamp, **contents})

    def _pulse(self) -> None:
        """To every busy keeper, since only they know which of the launches that were adopted have a lifeline."""
        if self._now >= self._pulse_due:
            self._pulse_due = self._now + _PULSE_SECONDS
            for owner in filter(None, dict.fromkeys(self.holdings.owners.values())):
                self._order(owner)

    def _take_orders(self, orders: Orders) -> None:
        if "log_level" in orders:
            log.set_level("agent", orders["log_level"])
            self._report([])
        if orders.get("reservation", self._reservation) != self._reservation:
            self._reservation = orders["reservation"]
            self._world.log("info", "reserved" if self._reservation else "unreserved", reservation=self._reservation)
        if "work" in orders:
            self._take_work(orders["work"])
        self._direct(orders.get("directives", []))
        forgotten: dict[str, list[int]] = {}
        for launch in orders.get("forget", ()):
            if owner := self.holdings.forget(launch):
                forgotten.setdefault(owner, []).append(launch)
        for owner, launches in forgotten.items():
            self._order(owner, forget=launches)

    def _direct(self, directives: list[Directive]) -> None:
        by_owner: dict[str, list[Directive]] = {}
        for directive in directives:
            if owner := self.holdings.owners.get(directive["launch"]):
                by_owner.setdefault(owner, []).append(directive)
        for owner, own in by_owner.items():
            self._order(owner, directives=own)

    def _take_work(self, work: Work) -> None:
        owner, name, holdings = work["owner"], self._spec.name, self.holdings
        launches = [launch for launch in work["launches"] if launch["id"] not in holdings.owners]
        if not all(name in launch["nodes"] and len(launch["nodes"]) == len(launch["counts"]) for launch in launches):
            raise InvalidEvent("invalid", f"an order for {name} gives it no tasks")
        if why := self._world.why_unserved(owner):
            for launch in launches:
                holdings.fail(launch["id"], causes.node_fault("failed", "unknown_user", name, f"node {name} {why}"))
            return
        for launch in launches:
            holdings.owners[launch["id"]] = owner
            if self._leaving and len(launch["nodes"]) == 1 and "step" not in launch:
                launch.setdefault("directive", {"launch": launch["id"]})["recall"] = True
        self._world.log("debug", "launching", job=work["job"], owner=owner, launches=len(launches))
        self._order(owner, work={**work, "launches": launches}, network=self._spec.network)
        self._early.retry()

    def from_user(self, account: str, acting_for: str | None, reply_key: str, request: Any) -> None:
        trust, cluster = self._identity["trust"], self._identity["cluster"]
        if not (trust and cluster):
            self._world.publish(error_reply(request["id"], "unroutable", "the node has not joined yet"), reply_key)
            return
        try:
            if request.get("node") != self._spec.name:
                raise Forbidden(f"{request['type']} is not for node {self._spec.name}")
            user = caller(trust, account, acting_for)
            if not may_act_on(trust, user, request["owner"]):
                raise Forbidden(f"the job belongs to {request['owner']}, and {user} is not an admin")
        except Forbidden as error:
            self._world.publish(error_reply(request["id"], "forbidden", str(error)), reply_key)
            return
        if why := self._world.why_unserved(request["owner"]):
            self._world.publish(error_reply(request["id"], "unserved", f"node {self._spec.name} {why}"), reply_key)
        else:
            self._world.to_keeper(request["owner"], request, cluster=cluster, to=[reply_key])

    def from_peer(self, account: str, event: Any) -> None:
        trust = self._identity["trust"]
        if not trust or event["cluster"] != self._identity["cluster"]:
            return
        if not speaks_for_node(trust, account, event["node"]):
            raise InvalidEvent("forbidden", f"{account!r} may not speak for node {event['node']}")
        self._early.offer(event, self._now)

    def _pass_traffic(self, event: Any) -> bool:
        if owner := self.holdings.owners.get(event["launch"]):
            self._world.to_keeper(owner, event)
        return owner is not None

    def from_keeper(self, owner: str, event: Any, to: list[str]) -> None:
        kind = event["type"]
        if kind == "keeper.report":
            for report in event["reports"]:
                self.holdings.note(owner, report)
        elif kind == "keeper.log":
            self._world.log("warning", "a keeper has a fault", owner=owner, cause=event["message"])
        elif kind == "keeper.request":
            if self.holdings.owners.get(event["launch"]) == owner:
                self._world.publish({**event, "type": "node.request", "node": self._spec.name})
        elif ROUTES[kind].exchange == REPLIES and to:
            self._world.publish(event, to[0])
        elif to and self.holdings.owners.get(event.get("launch")) == owner:
            self._world.publish({**event, "node": self._spec.name}, *map(node_key, to))

    def keeper_hello(self, owner: str, hello: KeeperHello, orphaned: list[int]) -> None:
        """`orphaned` were with this owner's keeper when the last link to it broke."""
        holdings, held, name = self.holdings, set(hello["held"]), self._spec.name
        if self._adopting:
            for launch in held:
                holdings.owners.setdefault(launch, owner)
        for report in hello["reports"]:
            holdings.note(owner, report)
        if hello["crashed"] and self._adopting:
            # Nobody knows what the dead keeper held, so no earlier order may be started again.
            self._remember({**self._identity, "incarnation": self._new_token()})
        lost = [launch for launch in orphaned if launch not in held and launch in holdings.owners]
        cause = causes.node_fault("lost", "keeper_died", name, f"the keeper of its tasks on node {name} died")
        for launch in lost:
            if not holdings.is_over(launch):
                holdings.note(owner, {"launch": launch, "state": "ended", "cause": cause, "output": None})
        if hello["crashed"] or lost:
            self._world.to_keeper(owner, {"type": "keeper.bury", "reports": [holdings.reports[each] for each in lost]})

    def keeper_failed(self, owner: str, why: str, undelivered: list[tuple[Event, dict[str, Any]]]) -> None:
        message = f"node {self._spec.name} cannot start a keeper for {owner}: {why}"
        for launch in self.holdings.of(owner):
            self.holdings.fail(launch, causes.node_fault("failed", "node_fault", self._spec.name, message))
        for request, header in undelivered:
            if "to" in header:
                self._world.publish(error_reply(request["id"], "unserved", message), *header["to"])
        if self._adopting:
            self._remember({**self._identity, "incarnation": self._new_token()})
