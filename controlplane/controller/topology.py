"""The controller's view of one topology: the manager's record, and what the nodes last said."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from controlplane.bus.caller import Caller, Silence
from controlplane.controller.judging import Verdict, judge
from controlplane.errors import Refused
from controlplane.topology.expand import expand
from controlplane_schemas.events.devices import UNIT_FAILED
from controlplane_schemas.events.members import Member
from controlplane_schemas.events.topologies import Result, TopologyFound, TopologyLayout
from controlplane_schemas.states import ERROR, UNDEFINED, aggregate

MANAGER_SECONDS = 10.0
_NODE_SECONDS = 1.0
_DEVICES_NAMED = 3


class Layout:
    """One revision, expanded."""

    def __init__(self, identity: list[int], stored: TopologyLayout) -> None:
        self.identity = identity
        self.members: dict[int, Member] = {
            stored["numbers"][m["path"]]: m for m in expand(stored["design"]["definition"])
        }
        self.nodes = {number: stored["nodes"][member["path"]] for number, member in self.members.items()}


class Topology:
    """Each request gets its own, so none sees the answers to another."""

    def __init__(self, caller: Caller, epoch: int, found: TopologyFound, layout: Layout) -> None:
        self.caller = caller
        self.epoch = epoch
        self.record = found["record"]
        self.trust = found["trust"]
        self.live = found["live"]
        self.members = layout.members
        self.nodes = layout.nodes
        self.lost = set(found["lost"])
        self.states = dict.fromkeys(self.members, UNDEFINED)
        self.reasons: dict[int, str] = {}
        self.failed_in: dict[int, str] = {}
        self.unwired: dict[int, list[str]] = {}
        self.silent: set[str] = set()
        self._stamp = {name: self.record[name] for name in ("owner", "allocation", "revision")} | {"epoch": epoch}
        self._mark_lost()

    def _mark_lost(self) -> None:
        for number, node in self.nodes.items() if self.lost else ():
            if node in self.lost:
                self.states[number], self.reasons[number] = ERROR, f"node {node} was lost"

    async def check_silent_nodes(self) -> None:
        """The manager may know that they are lost, or that the whole topology has ended."""
        record = self.record
        request = {"type": "topology.get", "name": record["name"], "known": [record["job"], record["revision"]]}
        with contextlib.suppress(Silence):
            found = await self.caller.call(request, _NODE_SECONDS)
            if not found["live"] or found["record"]["job"] != record["job"]:
                raise Refused("ended", f"its job has ended; see `cplane show {record['job']}`")
            self.lost = set(found["lost"])
            self.silent -= self.lost
            self._mark_lost()

    def by_node(self, devices: Iterable[int]) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for number in devices:
            groups.setdefault(self.nodes[number], []).append(number)
        return {node: group for node, group in groups.items() if node not in self.lost}

    def addressed(self, request: dict[str, Any], node: str) -> dict[str, Any]:
        return {**request, **self._stamp, "node": node}

    async def ask(self, request: dict[str, Any], devices: Iterable[int], seconds: float = _NODE_SECONDS) -> list[Any]:
        """The replies of the nodes that answer in time. The devices of the others become UNDEFINED."""

        async def ask_node(node: str, group: list[int]) -> Any:
            try:
                addressed = {**self.addressed(request, node), "devices": group}
                reply = await self.caller.call(addressed, seconds, request.get("hold", 0))
            except Silence:
                self.silent.add(node)
                self.states.update(dict.fromkeys(group, UNDEFINED))
                self.reasons.update(dict.fromkeys(group, f"node {node} does not answer"))
                return None
            self.silent.discard(node)
            if reply["type"] == "device.status":
                self._take_status(reply, group)
            return reply

        replies = await asyncio.gather(
            *(ask_node(*each) for each in self.by_node(devices).items()), return_exceptions=True
        )
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        return [reply for reply in replies if reply]

    def _take_status(self, status: Any, asked: list[int]) -> None:
        if not set(status["devices"]) <= set(asked) or len(status["states"]) != len(status["devices"]):
            raise Refused("invalid", "a node answered for devices that are not its own")
        self.states.update(zip(status["devices"], status["states"], strict=True))
        for known in (self.reasons, self.failed_in, self.unwired):
            for number in known.keys() & asked:
                del known[number]
        self.reasons.update((int(number), reason) for number, reason in status["reasons"].items())
        self.failed_in.update((int(number), state) for number, state in status["failed_in"].items())
        self.unwired.update((int(number), paths.split()) for number, paths in status["unwired"].items())

    async def survey(self, seconds: float = _NODE_SECONDS) -> None:
        await self.ask({"type": "device.check_state"}, self.members, seconds)

    def verdict(self, also_failed: Iterable[int] = ()) -> Verdict:
        return judge(
            self.members, {number for number, state in self.states.items() if state == ERROR} | set(also_failed)
        )

    def describe(self, devices: Iterable[int]) -> str:
        """A few of them, with why each is as it is."""
        ordered = sorted(devices, key=lambda number: (self.reasons.get(number, UNIT_FAILED) == UNIT_FAILED, number))
        parts = [
            f"{self.members[number]['path']} on {self.nodes[number]} is {self.states[number]}"
            + (f" ({self.reasons[number][:600]})" if number in self.reasons else "")
            for number in ordered[:_DEVICES_NAMED]
        ]
        more = len(ordered) - len(parts)
        return "; ".join(parts) + (f"; and {more} more" if more else "")

    def reply(self, request_id: str, result: Result | None, trusted: bool = True) -> dict[str, Any]:
        ignored = self.verdict().ignored
        return {
            "type": "reply.state",
            "to": request_id,
            "record": self.record if trusted else {**self.record, "operation": None},
            "state": aggregate(state for number, state in self.states.items() if number not in ignored),
            "numbers": list(self.members),
            "paths": [member["path"] for member in self.members.values()],
            "nodes": list(self.nodes.values()),
            "states": list(self.states.values()),
            "ignored": sorted(ignored),
            "reasons": {str(number): reason[:600] for number, reason in self.reasons.items() if trusted},
            "result": result,
        }


class Topologies:
    """Fetches records, and keeps the layouts of those that are up."""

    def __init__(self, caller: Caller, epoch: int) -> None:
        self.caller = caller
        self.epoch = epoch
        self._layouts: dict[str, Layout] = {}

    async def ask_manager(self, request: dict[str, Any]) -> Any:
        try:
            return await self.caller.call(request, MANAGER_SECONDS)
        except Silence:
            raise Refused("unavailable", "the device controller gets no answer from a manager") from None

    async def get(self, name: str) -> Topology:
        layout = self._layouts.get(name)
        found = await self.ask_manager(
            {"type": "topology.get", "name": name, "known": layout.identity if layout else []}
        )
        if found["layout"]:
            layout = Layout([found["record"]["job"], found["record"]["revision"]], found["layout"])
        assert layout
        self._layouts[name] = layout
        if not found["live"]:
            del self._layouts[name]
        return Topology(self.caller, self.epoch, found, layout)
