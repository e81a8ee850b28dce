"""Answers users: it checks who may do what, and runs one operation at a time on each topology."""

import asyncio
import contextlib
import grp
import math
import os
import pwd
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple

from controlplane.controller import operations
from controlplane.controller.topology import Topologies, Topology
from controlplane.controller.watching import Watch
from controlplane.errors import Refused
from controlplane_schemas.events.topologies import Design, Operation, Result
from controlplane_schemas.names import escape
from controlplane_schemas.states import ERROR, ERROR_FOUND, EXITING, TRANSITIONS
from controlplane_schemas.timing import HOLD_SECONDS
from controlplane_schemas.trust import may_act_on
from controlplane_schemas.wire import Event, error_reply

_RESUME_SECONDS = 3.0
_REMEMBER_SECONDS = 120.0


class _Running(NamedTuple):
    user: str
    verb: str
    deadline: float
    task: "asyncio.Task[tuple[Topology, Result]]"


def _is_in_group(user: str, group: str | None) -> bool:
    with contextlib.suppress(KeyError, ValueError):
        return group is not None and grp.getgrnam(group).gr_gid in os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    return False


def _may_control(topology: Topology, user: str) -> bool:
    return may_act_on(topology.trust, user, topology.record["owner"]) or _is_in_group(user, topology.record["group"])


def _require_control(topology: Topology, user: str, changes_programs: bool = False) -> None:
    """A new definition runs as the owner, so the group may not give one."""
    record = topology.record
    if not (may_act_on(topology.trust, user, record["owner"]) if changes_programs else _may_control(topology, user)):
        group = f", or a member of {record['group']}" if record["group"] and not changes_programs else ""
        raise Refused("forbidden", f"{record['name']} belongs to {record['owner']}, and {user} is not an admin{group}")


def _require_live(topology: Topology) -> None:
    record = topology.record
    if not topology.live:
        raise Refused("ended", f"{record['name']} is no longer up; see `cplane show {record['job']}`")


class Desk:
    def __init__(self, topologies: Topologies) -> None:
        self._topologies = topologies
        self._running: dict[str, _Running] = {}
        """By topology."""
        self._recent: dict[str, _Running] = {}
        """By id, so that a late repeat gets the same answer."""
        self._watches: dict[str, Watch] = {}

    async def answer(self, user: str, request: Any) -> Event:
        reply: Event = await getattr(self, f"_{request['type'].removeprefix('topo.')}")(user, request)
        return reply

    async def _live(self, name: str) -> Topology:
        topology = await self._topologies.get(name)
        _require_live(topology)
        return topology

    async def _state(self, user: str, request: Any) -> Event:
        topology = await self._live(request["name"])
        await topology.survey()
        return topology.reply(request["id"], None, _may_control(topology, user))

    async def _plan(self, user: str, request: Any) -> Event:
        topology = await self._live(request["name"])
        _require_control(topology, user, changes_programs=True)
        await self._check_room(topology, request["design"])
        found = operations.plan(topology, request["design"])._asdict()
        return {"type": "reply.plan", "to": request["id"], "revision": topology.record["revision"], **found}

    async def _check_room(self, topology: Topology, design: Design) -> None:
        trial = {"type": "topology.revise", "job": topology.record["job"], "design": design, "dry_run": True}
        await self._topologies.ask_manager(trial)

    async def _get(self, user: str, request: Any) -> Event:
        topology = await self._live(request["name"])
        _require_control(topology, user)
        question = (
            {"type": "device.get_properties", "key": request["key"]}
            if request["key"]
            else {"type": "device.dump_config"}
        )
        replies = await self._about_properties(topology, question, request["devices"])
        columns = {name: [item for reply in replies for item in reply[name]] for name in ("devices", "keys", "values")}
        paths = {str(n): topology.members[n]["path"] for n in set(columns["devices"]) if n in topology.members}
        return {"type": "reply.properties", "to": request["id"], **columns, "paths": paths}

    async def _about_properties(
        self, topology: Topology, question: dict[str, Any], chosen: list[int] | None
    ) -> list[Any]:
        devices = [number for number in (topology.members if chosen is None else chosen) if number in topology.members]
        replies = await topology.ask(question, devices, 3)
        refusals = {int(number): why for reply in replies for number, why in reply["refusals"].items()}
        refusals.update(
            (n, f"node {topology.nodes[n]} does not answer") for n in devices if topology.nodes[n] in topology.silent
        )
        if refusals:
            number, more = min(refusals), f" (and {len(refusals) - 1} more)" if len(refusals) > 1 else ""
            raise Refused("failed", f"{topology.members[number]['path']}{more}: {refusals[number]}")
        return replies

    async def _watch(self, user: str, request: Any) -> Event:
        name = request["name"]
        watch = self._watches.get(name)
        if watch is None or (watch.ended and "stream" not in request):
            topology = await self._live(name)
            if self._watches.get(name) is watch:
                self._watches[name] = new = Watch(self._topologies, topology, lambda: self._drop_watch(name, new))
            watch = self._watches[name]
        _require_control(watch.topology, user)
        return await watch.changes(request)

    def _drop_watch(self, name: str, watch: Watch) -> None:
        if self._watches.get(name) is watch:
            del self._watches[name]

    def close(self) -> None:
        for task in (*(watch.task for watch in self._watches.values()), *(each.task for each in self._recent.values())):
            task.cancel()

    async def _drive(self, user: str, request: Any) -> Event:
        key = f"{escape(user)[:150]}.{request['id']}"
        if key not in self._recent:
            if time.time() > request.get("expires", time.time()):
                return {**error_reply(request["id"], "expired", "the command has expired"), "time": time.time()}
            self._track(
                key, user, request["verb"], time.time() + request["timeout"], self._carry_out(key, user, request)
            )
        task = self._recent[key].task
        await asyncio.wait([task], timeout=HOLD_SECONDS)
        if not task.done():
            return error_reply(request["id"], "working", "")
        if task.cancelled():
            raise Refused("failed", f"{request['verb']} was cut short, because the topology is going down")
        topology, result = task.result()
        return topology.reply(request["id"], result)

    def _track(
        self, key: str, user: str, verb: str, deadline: float, work: Coroutine[Any, Any, tuple[Topology, Result]]
    ) -> None:
        def on_done(task: "asyncio.Task[Any]") -> None:
            error = None if task.cancelled() else task.exception()
            passing = isinstance(error, Refused) and error.code == "unavailable"
            asyncio.get_running_loop().call_later(0 if passing else _REMEMBER_SECONDS, self._recent.pop, key, None)

        self._recent[key] = _Running(user, verb, deadline, asyncio.create_task(work))
        self._recent[key].task.add_done_callback(on_done)

    def resume(self, name: str, operation: Operation) -> None:
        """Go on with what an earlier controller left unfinished."""

        async def work() -> tuple[Topology, Result]:
            await self._take_turn(name, operation["id"])
            topology = await self._topologies.get(name)
            await topology.survey()
            operation["deadline"] = max(operation["deadline"], time.time() + _RESUME_SECONDS)
            return await self._execute(topology, operation, None, resumed=True)

        self._track(operation["id"], operation["user"], operation["verb"], operation["deadline"], work())

    async def _carry_out(self, key: str, user: str, request: Any) -> tuple[Topology, Result]:
        name, verb = request["name"], request["verb"]
        topology = await self._topologies.get(name)
        _require_control(topology, user, changes_programs=verb == "update")
        earlier = topology.record["operation"]
        if earlier and earlier["id"] == key and "result" in earlier:
            await topology.survey() if topology.live else topology.states.update(
                dict.fromkeys(topology.states, EXITING)
            )
            return topology, earlier["result"]
        _require_live(topology)
        operation: Operation = {
            "id": key,
            "user": user,
            "verb": verb,
            "deadline": time.time() + request["timeout"],
            "devices": request["devices"],
        }
        if verb == "set":
            return await self._set(topology, operation, request.get("properties", {}))
        await self._take_turn(name, key)
        await topology.survey(min(1.0, max(0.1, request["timeout"] / 4)))
        await self._complete(topology, operation, request)
        await self._note(topology, operation)
        return await self._execute(topology, operation, request.get("design"))

    async def _take_turn(self, name: str, key: str) -> None:
        while (other := self._running.get(name)) and not other.task.done():
            if self._recent[key].verb != "down" or other.verb == "down":
                left = f"with {max(0, math.ceil(other.deadline - time.time())):,} s of its time left"
                remedy = "" if other.verb == "down" else "; wait for it, or cut it short with `cplane topo down`"
                raise Refused("busy", f"{other.user}'s {other.verb} of {name} is still under way, {left}{remedy}")
            other.task.cancel()
            await asyncio.wait([other.task])
        self._running[name] = self._recent[key]
        self._running[name].task.add_done_callback(lambda task: self._end_turn(name, task))

    def _end_turn(self, name: str, task: "asyncio.Task[Any]") -> None:
        if name in self._running and self._running[name].task is task:
            del self._running[name]

    async def _complete(self, topology: Topology, operation: Operation, request: Any) -> None:
        """Check the request, and settle what a successor could not work out."""
        verb = operation["verb"]
        if verb == "transition":
            if request.get("transition") not in (*TRANSITIONS, ERROR_FOUND):
                raise Refused("invalid", f"the transitions are {', '.join(TRANSITIONS)} and {ERROR_FOUND}")
            operation["transition"] = request["transition"]
        if verb in ("restart", "update"):
            operation["goal"] = operations.goal_of(topology)
        if verb == "restart" and operation["devices"] is None:
            operation["devices"] = [number for number, state in topology.states.items() if state in (ERROR, EXITING)]
            if not operation["devices"]:
                raise Refused("nothing_failed", "no device has failed; name those to restart with --select")
        if verb == "update":
            if "design" not in request or request.get("revision") != topology.record["revision"]:
                raise Refused("stale_plan", "the topology has changed since the update was planned; try again")
            await self._check_room(topology, request["design"])

    async def _note(self, topology: Topology, operation: Operation) -> None:
        note = {"type": "topology.note", "job": topology.record["job"], "epoch": self._topologies.epoch}
        await self._topologies.ask_manager({**note, "operation": operation})

    async def _execute(
        self, topology: Topology, operation: Operation, design: Design | None, resumed: bool = False
    ) -> tuple[Topology, Result]:
        execution = operations.Execution(self._topologies, topology, operation, design, resumed)
        result = await execution.run()
        topology = execution.driver.topology
        topology.record["operation"] = {**operation, "result": result}
        await self._note(topology, {**operation, "result": result})
        if operation["verb"] == "down" and (watch := self._watches.get(topology.record["name"])):
            await watch.refresh()
        return topology, result

    async def _set(self, topology: Topology, operation: Operation, changes: dict[str, str]) -> tuple[Topology, Result]:
        began, members, chosen = time.time(), topology.members, operation["devices"]
        plain = {number for number, member in members.items() if member["kind"] == "process"}
        if chosen is None:
            chosen = [number for number in members if number not in plain] or list(members)
        if refused := plain.intersection(chosen):
            raise Refused("failed", f"{members[min(refused)]['path']}: a plain process has no properties")
        await self._note(topology, operation)
        await self._about_properties(topology, {"type": "device.set_properties", "properties": changes}, chosen)
        await topology.survey()
        return topology, {"ok": True, "message": "", "undelivered": {}, "seconds": time.time() - began}
