"""From a definition to its members. The manager runs this on whatever it is sent, so every check is here."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from controlplane.errors import UsageError
from controlplane.topology.budget import Budget
from controlplane.topology.checks import at, check_family, check_program, instances_of, well_formed
from controlplane.topology.endpoints import split_address
from controlplane.topology.links import label_links
from controlplane.topology.wiring import SOCKET_BYTES, End, wire
from controlplane_agents.runtime.heap import collector_paused
from controlplane_schemas.events.definition import Definition, Family, Format, Program
from controlplane_schemas.events.members import Member, Socket
from controlplane_schemas.sockets import binds

MAX_DEVICE_PATH = 256
_STRING_BYTES = 4  # Quotes and separators, so that empty strings are not free.


class _Instance(NamedTuple):
    family: Family
    program: Program
    path: str
    unit: str
    number: int
    collection_number: int | None
    format: Format

    def fill(self, text: str) -> str:
        if "{" not in text and "%" not in text:
            return text
        if self.format == "dds":
            own, outer, number = "%taskIndex%", "%collectionIndex%", self.number
        else:
            numbered = self.collection_number is None or self.path != f"{self.unit}/{self.program['name']}"
            own, outer = "{index}", "{collection_index}"
            number = self.number if numbered else self.collection_number or 0
        text = text.replace(own, str(number))
        return text if self.collection_number is None else text.replace(outer, str(self.collection_number))


def runnable_or_raise(definition: Definition) -> None:
    if definition["format"] == "fairmq":
        raise UsageError(
            f"{definition['name']} is a FairMQ JSON file, which gives channels but no programs; "
            'write a TOML topology whose devices have a command, kind = "fairmq", and this file as mq_config'
        )


@collector_paused()
def expand(definition: Definition, admit: Callable[[Definition], None] = lambda _: None) -> list[Member]:
    """`admit` gets the checked declarations, and can refuse them before any instance is made."""
    definition = well_formed(definition)
    budget = _checked_budget(definition)
    admit(definition)
    members: list[Member] = []
    ends: list[End] = []
    places: dict[str, str] = {}
    units: dict[str, str] = {}
    for family in definition["families"]:
        local = frozenset(family["local"])
        for instance in _instances(definition, family):
            path = instance.path
            where = at(instance.program["origin"], path)
            if path in places or units.setdefault(instance.unit, family["path"]) != family["path"]:
                raise UsageError(f"{where}: another device or collection has the same path")
            if len(path) > MAX_DEVICE_PATH:
                raise UsageError(f"{where}: its path is longer than the limit of {MAX_DEVICE_PATH} characters")
            places[path] = where
            members.append(_member(instance))
            ends += _add_sockets(members[-1], instance, where, local)
    if not members:
        raise UsageError(f"the topology {definition['name']} has no devices")
    wire(ends, budget)
    for member in members:
        member["sockets"].sort(key=lambda socket: (socket["channel"], socket["index"]))
    label_links(members, places)
    return members


def _checked_budget(definition: Definition) -> Budget:
    """Checks each declaration, and charges for all its instances."""
    programs = definition["programs"]
    for program in programs:
        check_program(program)
    costs = [_cost(program) for program in programs]
    budget = Budget()
    seen: set[str] = set()
    uses: list[tuple[Program, int, frozenset[str]]] = []
    for family in definition["families"]:
        check_family(family, len(programs))
        where = at(family["origin"], family["path"])
        if family["path"] in seen:
            raise UsageError(f"{where}: another device or collection has the same path")
        seen.add(family["path"])
        shared = 3 * len(family["path"]) + len(family["node"] or "")
        local = frozenset(family["local"])
        parts = family["parts"] or [{"program": family["program"] or 0, "count": None}]
        for part in parts:
            devices = instances_of(family) * (part["count"] or 1)
            sockets, text = costs[part["program"]]
            budget.charge(where, devices, devices * sockets, devices * (text + shared))
            uses += [(programs[part["program"]], devices, local)] if devices else []
    _refuse_huge_meshes(uses)
    return budget


def _refuse_huge_meshes(uses: list[tuple[Program, int, frozenset[str]]]) -> None:
    """Wiring counts connections exactly. This lower bound spares making the members of a hopeless topology."""
    ends: Counter[tuple[str, str]] = Counter()
    paired: set[str] = set()
    for program, devices, local in uses:
        sides = set()
        for channel in program["channels"]:
            if channel["wiring"] == "instance" or "pick_binder" in channel:
                paired.add(channel["link"])
            elif not channel["address"] and channel["link"] not in local:
                sides.add((channel["link"], channel["method"]))
        ends.update(dict.fromkeys(sides, devices))
    budget = Budget()
    for link in sorted({link for link, _ in ends} - paired):
        budget.charge(f"link {link}", sockets=ends[link, "bind"] * ends[link, "connect"])


def _cost(program: Program) -> tuple[int, int]:
    """The sockets and the text of one instance."""
    texts = [program["name"], *program["argv"]]
    for table in (program["env"], program["properties"]):
        texts += [*table, *table.values()]
    sockets, text = 0, sum(map(len, texts)) + _STRING_BYTES * len(texts)
    for channel in program["channels"]:
        address = channel["address"]
        sockets += channel["count"] * (1 + address.count(","))
        text += channel["count"] * (SOCKET_BYTES * (1 + len(channel["options"])) + len(channel["name"] + address))
    return sockets, text


def _numbered(path: str, count: int | None) -> list[str]:
    return [path] if count is None else [f"{path}_{number}" for number in range(count)]


def _instances(definition: Definition, family: Family) -> Iterator[_Instance]:
    programs, form = definition["programs"], definition["format"]
    for outer, unit in enumerate(_numbered(family["path"], family["count"])):
        if family["program"] is not None:
            yield _Instance(family, programs[family["program"]], unit, unit, outer, None, form)
        for part in family["parts"]:
            program = programs[part["program"]]
            for number, path in enumerate(_numbered(f"{unit}/{program['name']}", part["count"])):
                yield _Instance(family, program, path, unit, number, outer, form)


def _member(instance: _Instance) -> Member:
    program, family, fill = instance.program, instance.family, instance.fill
    env = {name: fill(value) for name, value in program["env"].items()}
    return {
        "path": instance.path,
        "kind": program["kind"],
        "argv": [fill(word) for word in program["argv"]],
        "env": env | _dds_variables(instance) if instance.format == "dds" else env,
        "properties": {name: fill(value) for name, value in program["properties"].items()},
        "sockets": [],
        "cpus": program["cpus"],
        "expendable": program["expendable"],
        "unit": instance.unit,
        "family": family["path"],
        "minimum": family["minimum"],
        "per_node": family["per_node"],
        "node": family["node"],
    }


def _dds_variables(instance: _Instance) -> dict[str, str]:
    container, _, name = instance.family["path"].rpartition("/")
    variables = {
        "DDS_TASK_ID": str(int.from_bytes(hashlib.blake2b(instance.path.encode(), digest_size=8).digest())),
        "DDS_TASK_INDEX": str(instance.number),
        "DDS_TASK_NAME": instance.program["name"],
        "DDS_TASK_PATH": instance.path,
        "DDS_GROUP_NAME": container.rpartition("/")[2],
    }
    if instance.collection_number is not None:
        variables |= {"DDS_COLLECTION_NAME": name, "DDS_COLLECTION_INDEX": str(instance.collection_number)}
    return variables


def _add_sockets(member: Member, instance: _Instance, place: str, local: frozenset[str]) -> list[End]:
    ends: dict[tuple[str, bool], End] = {}
    made: Counter[str] = Counter()
    for channel in instance.program["channels"]:
        name, where = channel["name"], f"{place}: channel {channel['name']}"
        bind, connect = split_address(instance.fill(channel["address"]), channel["method"], where)
        scope = instance.unit if channel["link"] in local else ""
        sockets: list[Socket] = [
            {
                "channel": name,
                "index": made[name] + offset,
                "type": channel["type"],
                "automatic": channel["method"] == "bind" and not bind and not connect,
                "bind": list(bind),
                "connect": list(connect),
                "peers": [],
                "link": f"{channel['link']}@{scope}" if scope else channel["link"],
                "options": dict(channel["options"]),
            }
            for offset in range(channel["count"])
        ]
        made[name] += len(sockets)
        member["sockets"] += sockets
        binding = binds(sockets[0])
        if connect and not binding:
            continue
        if (name, binding) not in ends:
            ends[name, binding] = End(
                member=member,
                where=where,
                declaration=f"{member['family']} {instance.program['name']} {name}",
                binds=binding,
                link=channel["link"],
                scope=scope,
                wiring=channel["wiring"],
                pick_socket=instance.fill(channel["pick_socket"]) if "pick_socket" in channel else None,
                pick_binder=instance.fill(channel["pick_binder"]) if "pick_binder" in channel else None,
            )
        ends[name, binding].sockets += sockets
    return list(ends.values())
