"""What each part of the page shows. Every one is bounded, however large the cluster is."""

import itertools
import shlex
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from controlplane.client.client import Client
from controlplane.client.results import Job, build
from controlplane.client.topologies import TopologyInfo, TopologyState
from controlplane.dashboard import graph
from controlplane.dashboard.timeline import phases
from controlplane.errors import Refused, Unreachable
from controlplane.topology.drawing import Graph, graph_of
from controlplane.topology.expand import expand
from controlplane_schemas.limits import MAX_INTEGER, MAX_NAME_LENGTH
from controlplane_schemas.states import ERROR, UNDEFINED
from controlplane_schemas.units import one_of, whole_number

Json = dict[str, Any]

JOBS_A_PAGE = 25
_MOST_NODES = 200
_MOST_NODES_OF_A_JOB = 16
_MOST_EVENTS = 50
_MOST_FAULTS = 10
_LONGEST_COMMAND = 2000
_REQUESTS_A_PAGE = 5
"""Each looks at a bounded part of the history."""
_TABS: dict[str, Json] = {
    "all": {"ended": True, "newest_first": True},
    "running": {"states": ["running"]},
    "pending": {"states": ["pending"]},
    "failed": {"ended": True, "newest_first": True, "states": ["failed", "timeout", "lost"]},
}


class View(NamedTuple):
    """What one viewer has chosen."""

    tab: str
    after: int
    name: str
    owner: str
    job: str
    topology: str


def view_from(query: Mapping[str, str]) -> View:
    texts = (query.get(name, "").strip()[: MAX_NAME_LENGTH - 2] for name in ("name", "owner", "job", "topology"))
    return View(one_of(*_TABS)(query.get("tab", "all")), whole_number(MAX_INTEGER, 0)(query.get("after", "0")), *texts)


def _job_json(job: Job) -> Json:
    return {**job._asdict(), "label": job.label, "nodes": job.nodes[:_MOST_NODES_OF_A_JOB], "width": len(job.nodes)}


class Panels:
    """Its methods block, and may be called from any thread."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._graph = lru_cache(16)(self._read_graph)

    def cluster(self, _: View) -> Json:
        status = self._client.status()
        nodes = sorted(self._client.nodes(), key=lambda node: node.state == "up")
        return {"status": status._asdict(), "nodes": [node._asdict() for node in nodes[:_MOST_NODES]]}

    def jobs(self, view: View) -> Json:
        request = {"type": "job.list", **_TABS[view.tab], **({"owner": view.owner} if view.owner else {})}
        if view.name:
            request["name"] = view.name if {"*", "?"} & set(view.name) else f"*{view.name}*"
        found: list[Job] = []
        page: Json = {"after": view.after}
        for _ in range(_REQUESTS_A_PAGE):
            page = self._client.session.call({**request, "after": page["after"], "limit": JOBS_A_PAGE + 1 - len(found)})
            found += (build(Job, each) for each in page["jobs"])
            if len(found) > JOBS_A_PAGE or not page["more"]:
                break
        following = found[JOBS_A_PAGE - 1].id if len(found) > JOBS_A_PAGE else page["after"] if page["more"] else None
        return {"jobs": [*map(_job_json, found[:JOBS_A_PAGE])], "next": following}

    def job(self, view: View) -> Json:
        detail = self._client.show(view.job)
        first = list(itertools.islice(self._client.events(view.job), _MOST_EVENTS))
        last = self._client.events(view.job, last=_MOST_EVENTS) if len(first) == _MOST_EVENTS else ()
        events = first + [event for event in last if event.seq > first[-1].seq]
        programs = (detail.spec or {}).get("programs", ())
        return {
            "job": _job_json(detail.job),
            "command": " : ".join(shlex.join(program["argv"]) for program in programs)[:_LONGEST_COMMAND],
            **{name: getattr(detail, name) for name in ("expected_start", "cpu_seconds", "peak_mib", "stderr_tail")},
            "phases": [phase._asdict() for phase in phases(detail.job, events)],
            "events": [event._asdict() for event in events],
        }

    def topologies(self, view: View) -> Json:
        """The graph is of the chosen one, or else of one that has failed, or else of the first."""
        listed, states = list(self._client.topologies), dict[str, TopologyState]()
        trouble = None
        try:
            for info in listed:
                if state := self._state_of(info):
                    states[info.name] = state
        except Unreachable as error:
            trouble = str(error)
        shown = min(states, key=lambda name: (name != view.topology, states[name].state != ERROR), default=None)
        return {
            "list": [_summary(info, states.get(info.name)) for info in listed],
            "shown": shown,
            "graph": shown and self._drawn(states[shown]),
            "note": trouble,
        }

    def _state_of(self, info: TopologyInfo) -> TopologyState | None:
        try:
            return self._client.topologies[info.name].state()
        except Refused:  # It has just ended.
            return None

    def _drawn(self, state: TopologyState) -> Json:
        wiring = self._graph(state.info.name, state.info.job, state.info.revision)
        return {**graph.drawn(wiring or graph.unwired(state.devices), state.devices), "is_wired": bool(wiring)}

    def _read_graph(self, name: str, *_: int) -> Graph | None:
        """The other arguments tell one definition from another in the cache."""
        try:
            found = self._client.session.call({"type": "topology.get", "name": name})
        except Refused as refusal:
            if refusal.code != "forbidden":
                raise
            return None
        return graph_of(expand(found["layout"]["design"]["definition"]))


def _summary(info: TopologyInfo, state: TopologyState | None) -> Json:
    devices = state.devices if state else []
    faults = [device for device in devices if device.state == ERROR or (device.state == UNDEFINED and device.reason)]
    faults.sort(key=lambda device: (device.ignored, device.state != ERROR))
    return {
        "name": info.name,
        "job": info.job,
        "owner": info.owner,
        "last_command": info.last_command and info.last_command._asdict(),
        "state": state.state if state else UNDEFINED,
        "counts": Counter(device.state for device in devices),
        "faults": [device._asdict() for device in faults[:_MOST_FAULTS]],
        "fault_count": len(faults),
    }
