"""Topologies, through the Client."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from controlplane.client.follower import Follower
from controlplane.client.session import FOREVER, Session
from controlplane.client.spec import Origin, StrPath, absolute_folder, check_size
from controlplane.errors import Refused, UsageError
from controlplane.settings import Settings
from controlplane_schemas.events.members import Member
from controlplane_schemas.states import ERROR_FOUND, TRANSITIONS, aggregate

DEFAULT_SECONDS = 30.0


class DeviceState(NamedTuple):
    path: str
    state: str
    node: str
    reason: str
    ignored: bool
    """It has failed, or its collection has, and the topology can do without it."""


class LastCommand(NamedTuple):
    command: str
    user: str
    ok: bool | None
    """None while it is under way."""
    message: str


class TopologyInfo(NamedTuple):
    name: str
    job: int
    owner: str
    group: str | None
    revision: int
    tasks: int
    last_command: LastCommand | None


class TopologyState(NamedTuple):
    info: TopologyInfo
    state: str
    """ERROR if any device that counts is; else the state that they share, or MIXED."""
    devices: list[DeviceState]
    undelivered: dict[str, int]
    """After a stop: for each link on which messages were left, how many."""
    remark: str


class StateChange(NamedTuple):
    path: str
    last: str
    current: str
    seq: int
    reason: str


class UpdatePlan(NamedTuple):
    added: list[str]
    removed: list[str]
    changed: list[str]
    """These are stopped and started anew. All that are not listed are left alone."""


class DeviceOutput(NamedTuple):
    path: str
    stream: str
    data: bytes


class Checked(NamedTuple):
    name: str
    members: list[Member]
    notes: list[str]
    """What the file says that has no effect here."""


class OperationFailed(Refused):
    """A command did not reach its goal. `state` has every device as it was left."""

    def __init__(self, message: str, state: TopologyState) -> None:
        super().__init__("failed", message)
        self.state = state


def _info(record: Mapping[str, Any]) -> TopologyInfo:
    last = None
    if operation := record["operation"]:
        result = operation.get("result", {})
        last = LastCommand(operation["verb"], operation["user"], result.get("ok"), result.get("message", ""))
    return TopologyInfo._make([*(record[n] for n in ("name", "job", "owner", "group", "revision", "devices")), last])


def _state(reply: Mapping[str, Any]) -> TopologyState:
    ignored, result = set(reply["ignored"]), reply["result"] or {}
    devices = [
        DeviceState(path, state, node, reply["reasons"].get(str(number), ""), number in ignored)
        for number, path, state, node in zip(
            reply["numbers"], reply["paths"], reply["states"], reply["nodes"], strict=True
        )
    ]
    return TopologyState(
        _info(reply["record"]), reply["state"], devices, result.get("undelivered", {}), result.get("message", "")
    )


def _matching(select: str, numbers: Mapping[str, int]) -> list[int]:
    if not select:
        raise UsageError("the selection is empty; leave it out to choose every device")
    try:
        pattern = re.compile(select)
    except re.error as error:
        raise UsageError(f"{select[:60]!r} is not a regular expression: {error}") from None
    found = [number for path, number in numbers.items() if pattern.fullmatch(path)]
    if not found:
        raise Refused("no_match", f"no device's whole path matches {select[:60]!r}; one is {next(iter(numbers))}")
    return found


def _read(file: StrPath, variables: Mapping[str, str] | None) -> tuple[Any, Checked]:
    from controlplane.topology.expand import expand
    from controlplane.topology.files import load

    definition, notes = load(os.fspath(file), variables=dict(variables or {}))
    try:
        return definition, Checked(definition["name"], expand(definition), notes)
    except UsageError as error:
        place = f"{os.fspath(file)}:"
        raise UsageError(str(error) if str(error).startswith(place) else f"{place} {error}") from None


def _design(session: Session, file: StrPath, variables: Mapping[str, str] | None) -> tuple[dict[str, Any], Checked]:
    from controlplane.topology.expand import runnable_or_raise

    definition, checked = _read(file, variables)
    runnable_or_raise(definition)
    for note in checked.notes:
        session.notify(note)
    patterns = {member["node"] for member in checked.members if member["node"]}
    nodes = [node["name"] for node in session.call({"type": "node.list"})["nodes"]] if patterns else []
    matches = {pattern: " ".join(node for node in nodes if re.fullmatch(pattern, node)) for pattern in patterns}
    return {"definition": definition, "matches": matches}, checked


class Topology:
    """One that is up. `select` is a regular expression for devices' whole paths, and `timeout` is for all steps."""

    def __init__(self, session: Callable[[], Session], name: str) -> None:
        self.name = name
        self._session = session

    def __repr__(self) -> str:
        return f"<topology {self.name}>"

    def _call(self, kind: str, patience: float | None = None, **fields: Any) -> dict[str, Any]:
        return self._session().call({"type": kind, "name": self.name, **fields}, patience)

    def _selection(self, select: str | None) -> list[int] | None:
        if select is None:
            return None
        reply = self._call("topo.state")
        return _matching(select, dict(zip(reply["paths"], reply["numbers"], strict=True)))

    def drive(self, verb: str, select: str | None, timeout: float, **fields: Any) -> TopologyState:
        reply = self._call("topo.drive", verb=verb, devices=self._selection(select), timeout=timeout, **fields)
        if not reply["result"]["ok"]:
            raise OperationFailed(f"{verb} of {self.name} failed: {reply['result']['message']}", _state(reply))
        return _state(reply)

    def state(self, select: str | None = None) -> TopologyState:
        state = _state(self._call("topo.state"))
        if select is None:
            return state
        devices = [state.devices[at] for at in _matching(select, {d.path: at for at, d in enumerate(state.devices)})]
        return state._replace(state=aggregate(d.state for d in devices if not d.ignored), devices=devices)

    def configure(self, select: str | None = None, timeout: float = DEFAULT_SECONDS) -> TopologyState:
        return self.drive("configure", select, timeout)

    def start(self, select: str | None = None, timeout: float = DEFAULT_SECONDS) -> TopologyState:
        return self.drive("start", select, timeout)

    def stop(self, select: str | None = None, timeout: float = DEFAULT_SECONDS) -> TopologyState:
        return self.drive("stop", select, timeout)

    def reset(self, select: str | None = None, timeout: float = DEFAULT_SECONDS) -> TopologyState:
        return self.drive("reset", select, timeout)

    def restart(self, select: str | None = None, timeout: float = DEFAULT_SECONDS) -> TopologyState:
        """By default, the devices that have failed."""
        return self.drive("restart", select, timeout)

    def down(self, timeout: float = DEFAULT_SECONDS) -> TopologyState:
        return self.drive("down", None, timeout)

    def transition(self, name: str, select: str | None = None, timeout: float = DEFAULT_SECONDS) -> TopologyState:
        spellings = {known.replace(" ", ""): known for known in (*TRANSITIONS, ERROR_FOUND)}
        transition = spellings.get(re.sub(r"[\s_-]", "", name).upper())
        if transition is None:
            raise UsageError(f"there is no transition {name[:40]!r}; there are {', '.join(spellings.values())}")
        return self.drive("transition", select, timeout, transition=transition)

    def get(self, key: str | None = None, select: str | None = None) -> dict[str, dict[str, str]]:
        """By path: the property `key` and those that begin with it and a dot, or all."""
        reply = self._call("topo.get", key=key or None, devices=self._selection(select))
        found: dict[str, dict[str, str]] = {}
        for number, name, value in sorted(zip(reply["devices"], reply["keys"], reply["values"], strict=True)):
            found.setdefault(reply["paths"][str(number)], {})[name] = value
        return found

    def set(self, properties: Mapping[str, object], select: str | None = None) -> None:
        texts = {
            key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in properties.items()
        }
        check_size(texts, "the properties")
        self.drive("set", select, DEFAULT_SECONDS, properties=texts)

    def plan(self, file: StrPath, variables: Mapping[str, str] | None = None) -> UpdatePlan:
        """What `update` would do."""
        return self._plan(_design(self._session(), file, variables)[0])[0]

    def _plan(self, design: dict[str, Any]) -> tuple[UpdatePlan, int]:
        check_size(design, "the topology")
        reply = self._call("topo.plan", design=design)
        return UpdatePlan(reply["added"], reply["removed"], reply["changed"]), reply["revision"]

    def update(
        self,
        file: StrPath,
        variables: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_SECONDS,
        before: Callable[[UpdatePlan], None] = lambda _: None,
    ) -> TopologyState:
        """`before` gets the plan while nothing has been touched yet."""
        design, _ = _design(self._session(), file, variables)
        plan, revision = self._plan(design)
        before(plan)
        return self.drive("update", None, timeout, design=design, revision=revision)

    def watch(self) -> Iterator[StateChange]:
        """Every device's present state, and then each change, until the topology is down."""
        reply = self._call("topo.watch")
        while True:
            yield from map(StateChange, *(reply[name] for name in ("paths", "last", "current", "seq", "reasons")))
            if reply["ended"]:
                return
            reply = self._call("topo.watch", FOREVER, stream=reply["stream"], after=reply["after"])

    def paths(self, select: str | None = None) -> tuple[int, dict[int, str]]:
        """Its job, and its devices by the step that their output has."""
        found = self._call("topology.get")
        numbers = found["layout"]["numbers"]
        chosen = set(numbers.values() if select is None else _matching(select, numbers))
        return found["record"]["job"], {number: path for path, number in numbers.items() if number in chosen}

    def logs(self, select: str | None = None, follow: bool = False) -> Iterator[DeviceOutput]:
        job, paths = self.paths(select)
        for output in Follower(self._session(), job, None, follow).read():
            if output.step in paths or select is None:
                yield DeviceOutput(paths.get(output.step, f"#{output.step}"), output.stream, output.data)


class Topologies:
    """`client.topologies`. Index it by name for one that is up."""

    def __init__(self, session: Callable[[], Session], settings: Settings) -> None:
        self._session = session
        self._settings = settings

    def __getitem__(self, name: str) -> Topology:
        return Topology(self._session, name)

    def __iter__(self) -> Iterator[TopologyInfo]:
        return map(_info, self._session().call({"type": "topology.list"})["records"])

    @staticmethod
    def check(file: StrPath, variables: Mapping[str, str] | None = None) -> Checked:
        """Validate and expand a file. It needs no cluster."""
        return _read(file, variables)[1]

    def create(
        self, file: StrPath, name: str | None, group: str | None, variables: Mapping[str, str] | None, overcommit: bool
    ) -> Topology:
        """`up` without the wait for the devices."""
        design, checked = _design(self._session(), file, variables)
        origin, topology = Origin(self._settings), self[name or checked.name]
        place = {
            "cwd": absolute_folder(os.path.dirname(file) or None),
            "env": origin.environment,
            "umask": origin.umask,
        }
        request = {"type": "topology.create", "name": topology.name, "group": group, "design": design, **place}
        check_size(request, "the topology and the environment")
        self._session().call({**request, "overcommit": overcommit})
        return topology

    def up(
        self,
        file: StrPath,
        name: str | None = None,
        *,
        group: str | None = None,
        variables: Mapping[str, str] | None = None,
        overcommit: bool = False,
        timeout: float = DEFAULT_SECONDS,
    ) -> Topology:
        """Launch it, and wait until its devices rest in IDLE. If one fails, the topology stays up."""
        topology = self.create(file, name, group, variables, overcommit)
        topology.drive("up", None, timeout)
        return topology
