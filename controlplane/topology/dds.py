"""DDS topology XML, with the meanings that ODC gives it."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

from controlplane.errors import UsageError
from controlplane.topology.commands import Commands
from controlplane.topology.source import PLACEHOLDER, Source, choice, refuse_placeholder, suggestion, truth, whole
from controlplane.topology.xml_tree import Element, Grammar, Variables, parse
from controlplane_schemas import limits
from controlplane_schemas.events.definition import Definition, Family, Program
from controlplane_schemas.events.members import Kind

_DECLARATIONS = ("var", "property", "declrequirement", "decltrigger", "asset", "decltask", "declcollection")
_LISTS = {"requirements": "declrequirement", "properties": "property", "triggers": "decltrigger", "assets": "asset"}
# No element can hold itself, so the grammar also bounds the nesting.
_GRAMMAR: Grammar = {
    "": ((), ("topology",)),
    "topology": (("name",), (*_DECLARATIONS, "main")),
    "var": (("name", "value"), ()),
    "property": (("name", "scope"), ()),
    "declrequirement": (("name", "type", "value"), ()),
    "decltrigger": (("name", "condition", "action", "arg"), ()),
    "asset": (("name", "type", "visibility", "value"), ()),
    "decltask": (("name",), ("exe", "env", *_LISTS)),
    "declcollection": (("name",), ("requirements", "tasks")),
    "main": (("name",), ("task", "collection", "group")),
    "group": (("name", "n"), ("task", "collection")),
    "name": (("n", "access"), ()),
    **dict.fromkeys(("exe", "env"), (("reachable",), ())),
    **dict.fromkeys(("task", "collection"), ((), ())),
    **dict.fromkeys(("tasks", *_LISTS), ((), ("name",))),
}
_REQUIREMENT_TYPES = ("wnname", "hostname", "groupname", "gpu", "maxinstances", "custom")
_CHANNEL_PROPERTY = "fmqchan_"


@dataclass
class _Needs:
    """What the requirements of a task or a collection ask for."""

    nodes: list[str] = field(default_factory=list)
    per_node: int | None = None
    minimum: int | None = None
    expendable: bool | None = None
    kind: Kind | None = None
    cpus: int | None = None


def read(source: Source, variables: Mapping[str, str]) -> Definition:
    root = parse(source, _GRAMMAR)
    declared = {name: element.attributes.get("value", "") for name, element in _by_name(root, "var").items()}
    Variables(declared, variables).fill_tree(root)
    return _Reader(source, root, variables).definition()


def _by_name(root: Element, tag: str) -> dict[str, Element]:
    found: dict[str, Element] = {}
    for element in root.all(tag):
        name = element.attribute("name")
        if found.setdefault(name, element) is not element:
            raise UsageError(f"{element.where}: the <{tag}> {name!r:.60} is already declared at {found[name].where}")
    return found


class _Reader:
    def __init__(self, source: Source, root: Element, variables: Mapping[str, str]) -> None:
        self._source = source
        self._root = root
        self._commands = Commands(source, variables)
        self._declared = {tag: _by_name(root, tag) for tag in _DECLARATIONS}
        self._programs: list[Program] = []
        self._numbers: dict[str, int] = {}
        self._parts = 0
        self._local = self._local_links()

    def definition(self) -> Definition:
        main = self._root.only("main")
        if main is None:
            raise UsageError(f"{self._root.where}: <topology> needs a <main>")
        for tag in ("decltrigger", "asset"):
            for name, element in self._declared[tag].items():
                self._note(element, f"the {tag.removeprefix('decl')} {name} has no effect")
        families = [self._family(path, use, count) for path, (use, count) in _uses(main).items()]
        name = self._root.attributes.get("name") or self._source.stem
        return {"name": name, "format": "dds", "programs": self._programs, "families": families}

    def _local_links(self) -> set[str]:
        local = set()
        for name, element in self._declared["property"].items():
            scope = choice(element.attributes.get("scope", "global"), ("global", "collection"), "scope", element.where)
            if not name.startswith(_CHANNEL_PROPERTY):
                self._note(element, f"the property {name} has no effect; only {_CHANNEL_PROPERTY}CHANNEL has one")
            elif scope == "collection":
                local.add(name.removeprefix(_CHANNEL_PROPERTY))
        return local

    def _family(self, path: str, use: Element, count: int) -> Family:
        declaration = self._find(f"decl{use.tag}", use)
        needs = self._needs(declaration)
        *others, last = needs.nodes or [""]
        family: Family = {
            "path": path,
            "origin": use.where,
            "count": count,
            "program": self._program(use) if use.tag == "task" else None,
            "parts": [],
            "local": [],
            "minimum": needs.minimum,
            "per_node": needs.per_node,
            "node": "".join(rf"(?=(?:{other})\Z)" for other in others) + (f"(?:{last})" if others else last) or None,
        }
        if use.tag == "collection":
            if (needs.expendable, needs.kind, needs.cpus) != (None, None, None):
                self._note(declaration, "odc_expendable, cplane_kind and cplane_cpus have no effect on a collection")
            self._add_parts(family, declaration)
        return family

    def _add_parts(self, family: Family, collection: Element) -> None:
        counts: Counter[int] = Counter()
        for entry in _listed(collection, "tasks"):
            self._parts += 1
            if self._parts > limits.MAX_DEVICES:
                raise UsageError(f"{entry.where}: it has more devices than the limit of {limits.MAX_DEVICES:,}")
            counts[self._program(entry)] += whole(entry.attributes.get("n", 1), f"{entry.where}: n")
            task = self._find("decltask", entry)
            needs = self._needs(task)
            if needs.nodes or needs.per_node or needs.minimum is not None:
                self._note(task, f"the placement and nMin of {entry.text} have no effect inside a collection")
        family["parts"] = [{"program": number, "count": count} for number, count in counts.items() if count]
        links = {channel["link"] for number in counts for channel in self._programs[number]["channels"]}
        family["local"] = sorted(links & self._local)

    def _program(self, use: Element) -> int:
        """Its number. A task that nothing uses is left out."""
        if use.text not in self._numbers:
            self._programs.append(self._read_task(self._find("decltask", use)))
            self._numbers[use.text] = len(self._numbers)
        return self._numbers[use.text]

    def _read_task(self, task: Element) -> Program:
        name, exe, needs = task.attribute("name"), task.only("exe"), self._needs(task)
        if exe is None:
            raise UsageError(f"{task.where}: the task {name} needs an <exe>")
        for listing, tag in _LISTS.items():
            for entry in _listed(task, listing):
                self._find(tag, entry)
        kind = needs.kind or "fairmq"
        script = self._script(task.only("env"), kind)
        program: Program = {
            "name": name,
            "origin": task.where,
            "kind": kind,
            "argv": self._commands.split(exe.text, exe.where),
            "env": {"CPLANE_ENV_SCRIPT": script} if script else {},
            "properties": {},
            "channels": [],
            "cpus": 1 if needs.cpus is None else needs.cpus,
            "expendable": bool(needs.expendable),
        }
        # XML has no other place for the channels of a Python device.
        self._commands.adopt(program, exe.where, from_options=kind != "process")
        return program

    def _script(self, env: Element | None, kind: Kind) -> str | None:
        if env is None or not env.text:
            return None
        beside = os.path.abspath(self._source.beside(env.text))
        if match := PLACEHOLDER.search(env.text):
            cause = f"{match[0]} has no value; pass --var {match[1]}=VALUE"
        elif kind != "fairmq":
            cause = "only FairMQ programs source one"
        elif os.path.isfile(beside):
            return beside
        elif truth(env.attributes.get("reachable", "true"), f"{env.where}: reachable"):
            return env.text
        else:
            cause = f"there is no {beside}"
        self._note(env, f"the <env> script is not used: {cause}")
        return None

    def _needs(self, declaration: Element) -> _Needs:
        needs = _Needs()
        for entry in _listed(declaration, "requirements"):
            requirement = self._find("declrequirement", entry)
            name, value = entry.text.lower(), requirement.attributes.get("value", "")
            where = f"{requirement.where}: {entry.text}"
            kind = choice(requirement.attribute("type"), _REQUIREMENT_TYPES, "requirement type", where)
            if kind in ("wnname", "hostname"):
                refuse_placeholder(value, where)
                needs.nodes += [value] if value and value not in needs.nodes else []
            elif kind == "maxinstances":
                needs.per_node = min(whole(value, where, 1), needs.per_node or limits.MAX_DEVICES)
            elif kind == "custom" and name.startswith("odc_nmin"):
                needs.minimum = whole(value, where)
            elif kind == "custom" and name.startswith("odc_expendable"):
                needs.expendable = truth(value, where)
            elif kind == "custom" and name.startswith("cplane_kind"):
                needs.kind = choice(value, get_args(Kind), "kind", where)
            elif kind == "custom" and name.startswith("cplane_cpus"):
                needs.cpus = whole(value, where, 0, limits.MAX_CPUS)
            else:
                self._note(requirement, f"the {kind} requirement {entry.text} has no effect")
        return needs

    def _find(self, tag: str, use: Element) -> Element:
        declared = self._declared[tag]
        if use.text not in declared:
            refuse_placeholder(use.text, use.where)
            raise UsageError(f"{use.where}: no <{tag}> is named {use.text!r:.60}; {suggestion(use.text, declared)}")
        return declared[use.text]

    def _note(self, element: Element, text: str) -> None:
        self._source.notes.append(f"{element.where}: {text}")


def _listed(declaration: Element, tag: str) -> list[Element]:
    return [entry for listing in declaration.all(tag) for entry in listing.children]


def _uses(main: Element) -> dict[str, tuple[Element, int]]:
    """Each task and collection by its path, with its instances. DDS numbers the repeats of a path in one series."""
    top = main.attributes.get("name") or "main"
    uses: dict[str, tuple[Element, int]] = {}
    for child in main.children:
        prefix, members, times = top, [child], 1
        if child.tag == "group":
            prefix, members = f"{top}/{child.attribute('name')}", child.children
            times = whole(child.attributes.get("n", 1), f"{child.where}: n of {child.attribute('name')}")
        for use in members:
            path = f"{prefix[: limits.MAX_PATH_LENGTH]}/{use.text}"
            first, count = uses.get(path, (use, 0))
            if first.tag != use.tag:
                raise UsageError(f"{use.where}: a task and a collection share the path {path[:256]}")
            uses[path] = first, count + times
    return uses
