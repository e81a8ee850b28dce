"""What a set of devices' states means, and in which order they stop."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from controlplane_schemas.events.members import RECEIVING, SENDING, Member

Members = Mapping[int, Member]
_COUNTED = ("push", "pull")


class Verdict(NamedTuple):
    ignored: set[int]
    """Failed devices that the topology can do without, and the other members of their units."""
    fatal: set[int]


def judge(members: Members, failed: Collection[int]) -> Verdict:
    ignored = {number for number in failed if members[number]["expendable"]}
    lost_units = {members[number]["unit"] for number in failed if number not in ignored}
    if lost_units:
        families = {member["unit"]: member["family"] for member in members.values()}
        healthy = Counter(family for unit, family in families.items() if unit not in lost_units)
        ignored |= {
            number
            for number, member in members.items()
            if member["unit"] in lost_units and member["minimum"] is not None
            if healthy[member["family"]] >= member["minimum"]
        }
    return Verdict(ignored, set(failed) - ignored)


def inputs(member: Member) -> set[str]:
    return {socket["link"] for socket in member["sockets"] if socket["type"] in RECEIVING}


def outputs(member: Member) -> set[str]:
    return {socket["link"] for socket in member["sockets"] if socket["type"] in SENDING}


def counted_links(members: Members) -> set[str]:
    """Those on which each message that is sent is received once, by a device of this topology."""
    sockets = [socket for member in members.values() for socket in member["sockets"]]
    sending, receiving = ({each["link"] for each in sockets if each["type"] == kind} for kind in _COUNTED)
    return sending & receiving - {each["link"] for each in sockets if each["type"] not in _COUNTED or each["connect"]}


def stop_order(members: Members, running: Collection[int]) -> list[list[int]]:
    """Layers that follow the data, each fed only by earlier ones. Devices in a loop, or on pair sockets, come last."""
    senders = Counter(link for number in running for link in outputs(members[number]))
    receivers: dict[str, list[int]] = {}
    open_inputs: dict[int, int] = {}
    for number in running:
        member = members[number]
        fed_by = [link for link in inputs(member) if senders[link]]
        is_undirected = bool(member["sockets"]) and not inputs(member) and not outputs(member)
        open_inputs[number] = len(fed_by) + is_undirected
        for link in fed_by:
            receivers.setdefault(link, []).append(number)
    layers, layer = [], [number for number, count in open_inputs.items() if not count]
    while layer:
        layers.append(layer)
        layer = []
        for link in (link for number in layers[-1] for link in outputs(members[number])):
            senders[link] -= 1
            for number in () if senders[link] else receivers.get(link, ()):
                open_inputs[number] -= 1
                if not open_inputs[number]:
                    layer.append(number)
    rest = [number for number, count in open_inputs.items() if count]
    return [*layers, rest] if rest else layers
