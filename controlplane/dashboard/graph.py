"""A topology as boxes in columns, one box for each declaration, so that data flows from left to right."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from controlplane.client.topologies import DeviceState
from controlplane.topology.drawing import Graph
from controlplane_schemas.states import ERROR, UNDEFINED, aggregate

MOST_BOXES = 120
MOST_CELLS = 48


def unwired(devices: Iterable[DeviceState]) -> Graph:
    """For a viewer who may see the states, but not the definition."""
    return Graph({device.path: re.sub(r"_[0-9]+(?=/|\Z)", "", device.path) for device in devices}, [])


def columns_of(names: Iterable[str], links: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Each goes right of all that send to it. A loop is entered at the one of its members that came first."""
    senders: dict[str, set[str]] = {name: set() for name in names}
    for source, target in links:
        senders[target] |= {source} - {target}
    columns: dict[str, int] = {}
    while waiting := [name for name in senders if name not in columns]:
        placed = columns.keys()
        ready = [name for name in waiting if senders[name] <= placed]
        for name in ready or [next((name for name in waiting if senders[name] & placed), waiting[0])]:
            columns[name] = 1 + max((columns[sender] for sender in senders[name] & placed), default=-1)
    return columns


def _urgency(device: DeviceState) -> tuple[bool, bool]:
    return device.state != ERROR, device.state != UNDEFINED


def _box(name: str, devices: list[DeviceState]) -> dict[str, Any]:
    """One with no device is an address outside the topology."""
    shown = devices if len(devices) <= MOST_CELLS else sorted(devices, key=_urgency)[:MOST_CELLS]
    counted = [device.state for device in devices if not device.ignored] or [device.state for device in devices]
    return {
        "name": name,
        "state": aggregate(counted) if devices else None,
        "counts": Counter(device.state for device in devices),
        "cells": [device._asdict() for device in shown],
    }


def drawn(graph: Graph, devices: Sequence[DeviceState]) -> dict[str, Any]:
    groups: dict[str, list[DeviceState]] = {}
    for device in devices:
        groups.setdefault(graph.declarations.get(device.path, device.path), []).append(device)
    for side in (side for edge in graph.edges for side in edge):
        groups.setdefault(side.node, [])
    kept = set(sorted(groups, key=lambda name: min(map(_urgency, groups[name]), default=(True, True)))[:MOST_BOXES])
    labels: dict[tuple[str, str, bool], list[str]] = {}
    for edge in graph.edges:
        if {edge.source.node, edge.target.node} <= kept:
            labels.setdefault((edge.source.node, edge.target.node, edge.one_way), []).append(edge.label)
    columns = columns_of((name for name in groups if name in kept), (link[:2] for link in labels))
    return {
        "boxes": [{**_box(name, groups[name]), "column": column} for name, column in columns.items()],
        "edges": [
            {"source": source, "target": target, "one_way": one_way, "label": ", ".join(texts)}
            for (source, target, one_way), texts in labels.items()
        ],
        "left_out": len(groups) - len(kept),
    }
