"""The Prometheus metrics of each component. They are read when they are asked for."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from controlplane.controller.service import Controller
from controlplane.daemons.running import Component, health_of
from controlplane.daemons.stored_manager import StoredManager
from controlplane.gateway.service import Gateway
from controlplane.manager.cluster_views import node_view
from controlplane.manager.meters import Histogram
from controlplane.manager.service import Manager
from controlplane.manager.state import State
from controlplane_agents.agent.service import Agent
from controlplane_schemas.events.fields import FinalState, NodeState
from controlplane_schemas.limits import MIB
from controlplane_schemas.states import ERROR, RUNNING

_SURVEY_SECONDS = 3.0
_Samples = Mapping[Any, float] | float
"""By the value of the label, or by a tuple of them."""


def _family(kind: Any, name: str, meaning: str, samples: _Samples, labels: Sequence[str]) -> Metric:
    family = kind(f"cplane_{name}", meaning, labels=labels)
    for key, value in samples.items() if isinstance(samples, Mapping) else [((), samples)]:
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family  # type: ignore[no-any-return]


def _gauge(name: str, meaning: str, samples: _Samples, *labels: str) -> Metric:
    return _family(GaugeMetricFamily, name, meaning, samples, labels)


def _counter(name: str, meaning: str, samples: _Samples, *labels: str) -> Metric:
    return _family(CounterMetricFamily, name, meaning, samples, labels)


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = map(floatToGoString, (*histogram.bounds, float("inf")))
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"cplane_{name}", meaning, buckets, histogram.total)


def _queue(state: State) -> Iterator[Metric]:
    jobs = {(name, job_class): 0 for name in ("pending", "running") for job_class in state.policy.classes}
    waiting, oldest = 0, state.ledger.now
    for job in state.jobs.values():
        row, key = job.row, (job.row["state"], job.request.job_class)
        jobs[key] = jobs.get(key, 0) + 1
        waiting += job.unassigned * row["tasks"]
        if row["state"] == "pending" and row["submitted"] < oldest and job.wanted:
            oldest = row["submitted"]
    yield _gauge("jobs", "Jobs that have not ended.", jobs, "state", "class")
    yield _gauge("queued_tasks", "Tasks that no node has been given yet.", waiting)
    yield _gauge("longest_wait_seconds", "The age of the oldest job that could start.", state.ledger.now - oldest)
    meters = state.meters
    ended = {name: meters.tasks_ended[name] for name in get_args(FinalState)}
    yield _counter("tasks_started", "Tasks that have started.", meters.tasks_started)
    yield _counter("tasks_ended", "Tasks that have ended, by how their attempt did.", ended, "state")
    yield _histogram("start_delay_seconds", "From a job's submission to its first start.", meters.start_delays)


def _nodes(state: State) -> Iterator[Metric]:
    views: dict[str, Any] = {name: node_view(state, node) for name, node in state.nodes.items()}
    states = {(name, each): view["state"] == each for name, view in views.items() for each in get_args(NodeState)}
    yield _gauge("node_state", "1 for the state that the node is in.", states, "node", "state")
    for resource, whole, used, unit in (
        ("cpus", "cpus", "cpus_used", 1),
        ("gpus", "gpus", "gpus_used", 1),
        ("memory_bytes", "memory_mib", "memory_used_mib", MIB),
    ):
        for prefix, meaning, field in (("node", "What the node has.", whole), ("node_used", "What jobs hold.", used)):
            yield _gauge(f"{prefix}_{resource}", meaning, {name: v[field] * unit for name, v in views.items()}, "node")
    invalid = {name: node.invalid_events for name, node in state.nodes.items()}
    yield _counter("node_invalid_events", "Events that the node's agent has refused.", invalid, "node")


def _manager(manager: Manager) -> Iterator[Metric]:
    state = manager.state if manager.leading.is_set() else None
    lag = 0 if state else manager.standby.lag if manager.standby else None
    if lag is not None:
        yield _gauge("journal_lag_entries", "How far this manager's store is behind the leader's.", lag)
    if state and (position := manager.seat.store.position()) and (roster := manager.seat.store.roster()):
        yield _counter("journal_entries", "Entries in the journal.", position.seq)
        yield _gauge("journal_standbys", "Standbys that are in step.", len(roster["members"]) - 1)
        yield _histogram("journal_commit_seconds", "How long an entry takes to be durable.", state.meters.commit_times)
        yield from _queue(state)
        yield from _nodes(state)


def _devices(topologies: Iterable[Any]) -> Iterator[Metric]:
    counts, failed = Counter[tuple[str, str]](), {}
    for topology in topologies:
        name = topology["record"]["name"]
        counts.update({(name, RUNNING): 0, (name, ERROR): 0})
        counts.update((name, state) for state in topology["states"])
        failed[name] = topology["state"] == ERROR
    yield _gauge("devices", "Devices in each state.", counts, "topology", "state")
    yield _gauge("topology_failed", "1 if a device that it cannot do without has failed.", failed, "topology")


async def read(components: Sequence[Component]) -> list[Metric]:
    found: list[Metric] = []
    leading: dict[str, bool] = {}
    invalid: dict[str, int] = {}
    for component in components:
        match component:
            case StoredManager(manager=Manager() as manager):
                leading["manager"] = manager.leading.is_set()
                invalid["manager"] = manager.leader.invalid_events if manager.leader else 0
                found += _manager(manager)
            case Controller():
                leading["controller"], invalid["controller"] = component.leading.is_set(), component.invalid_events
                found += _devices(await component.survey(_SURVEY_SECONDS))
            case Gateway():
                invalid["gateway"] = component.invalid_events
                found.append(_gauge("gateway_connections", "Clients on the socket.", len(component.callers)))
            case Agent():
                invalid["agent"] = component.core.invalid_events
                held = len(component.core.holdings.owners)
                found.append(_gauge("agent_launches", "Steps with tasks on this node, queued or running.", held))
    healthy = {name.partition(" ")[0]: health == "ok" for name, health in health_of(components).items()}
    return [
        _gauge("healthy", "1 if `cplane health` says ok.", healthy, "component"),
        _gauge("leading", "1 for the leader, and 0 for a standby.", leading, "component"),
        _counter("invalid_events", "Events that were refused as invalid.", invalid, "component"),
        *found,
    ]
