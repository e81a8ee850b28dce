"""Reads a SimGrid platform file that describes one flat cluster."""

import os
import re
from xml.etree import ElementTree

from controlplane.errors import UsageError
from controlplane.workloads.faults import fault
from controlplane.workloads.platform import Platform, parse_bandwidth, parse_flops, parse_latency
from controlplane.workloads.text import read_bytes
from controlplane_schemas.limits import MIB

_MAX_BYTES = 16 * MIB
_MODELLED = {
    "topology": ("FLAT",),
    "sharing_policy": ("SPLITDUPLEX", "FULLDUPLEX"),
    "bb_sharing_policy": ("SHARED",),
    "limiter_link": (),
}
"""Attributes that change the network, each with the values that it may have."""


def load_platform(path: str | os.PathLike[str]) -> Platform:
    source = os.fspath(path)
    data = read_bytes(source, _MAX_BYTES).lstrip()
    if b"<!ENTITY" in data:
        raise fault(source, "a platform file may declare no entities")
    try:
        root = ElementTree.fromstring(data)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise fault(source, f"not valid XML: {error}") from None
    clusters, hosts = ([each for each in root.iter(tag) if _computes(each)] for tag in ("cluster", "host"))
    if len(clusters) != 1 or hosts:
        found = f"this has {len(clusters)} of those and {len(hosts)} <host>"
        raise fault(source, f"only a platform of one <cluster> is modelled, and {found}; use --nodes and --flops")
    place = f"{source}: cluster {clusters[0].get('id', '')[:60]}"
    try:
        return _platform(clusters[0].attrib)
    except KeyError as missing:
        raise fault(place, f"it has no {missing.args[0]}") from None
    except UsageError as error:
        raise fault(place, str(error)) from None


def _computes(element: ElementTree.Element) -> bool:
    """Batsim keeps a host for itself, and may have some for storage."""
    roles = {prop.get("value") for prop in element.findall("prop") if prop.get("id") == "role"}
    return not roles & {"master", "storage"} and not element.get("prefix", element.get("id", "")).startswith(
        "master_host"
    )


def _platform(cluster: dict[str, str]) -> Platform:
    for name, values in _MODELLED.items():
        if cluster.get(name) and cluster[name].upper() not in values:
            raise UsageError(f'{name}="{cluster[name][:40]}" is not modelled')
    speeds = cluster.get("power") or cluster["speed"]  # The first is its name up to version 3 of the format.
    return Platform(
        nodes=_count(cluster["radical"]),
        flops=parse_flops(speeds.split(",")[0]),
        bandwidth=parse_bandwidth(cluster["bw"]),
        backbone=parse_bandwidth(cluster.get("bb_bw", "0")) or parse_bandwidth("inf"),
        latency=2 * parse_latency(cluster["lat"]) + parse_latency(cluster.get("bb_lat", "0")),
    )


def _count(radical: str) -> int:
    count = 0
    for item in radical.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,12})\s*(?:-\s*([0-9]{1,12})\s*)?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"{item[:40]!r} in its radical is not a number or a range")
        count += int(match[2] or match[1]) - int(match[1]) + 1
    return count
