"""A topology's graph, with the instances of one declaration drawn once."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from controlplane_schemas.events.members import Member, Socket
from controlplane_schemas.sockets import socket_name

_SENDS_FIRST = ("push", "pub", "xpub", "req")
_RECEIVES_FIRST = ("pull", "sub", "xsub", "rep")
_ONE_WAY = ("push", "pull", "pub", "sub", "xpub", "xsub")


class Side(NamedTuple):
    """A declaration's channel, or an address outside the topology."""

    node: str
    channel: str = ""
    type: str = ""


class Edge(NamedTuple):
    source: Side
    target: Side

    @property
    def one_way(self) -> bool:
        return (self.source.type or self.target.type) in _ONE_WAY

    @property
    def label(self) -> str:
        channels = dict.fromkeys(side.channel for side in self if side.channel)
        return f"{'/'.join(channels)} ({'/'.join(side.type for side in self if side.type)})"


class Graph(NamedTuple):
    declarations: dict[str, str]
    """By each device's path."""
    edges: list[Edge]


def graph_of(members: Sequence[Member]) -> Graph:
    declarations = _declarations(members)
    order = {name: number for number, name in enumerate(dict.fromkeys(declarations.values()))}
    edges = dict.fromkeys(_edges(members, declarations))
    return Graph(declarations, sorted(edges, key=lambda edge: order.get(edge.source.node, len(order))))


def draw(members: Sequence[Member], form: Literal["text", "dot"]) -> str:
    """With no newline at the end."""
    declarations, edges = graph_of(members)
    titles = {
        name: name if count == 1 else f"{name} x{count}" for name, count in Counter(declarations.values()).items()
    }
    return "\n".join(_dot(titles, edges) if form == "dot" else map(_printable, _text(titles, edges)))


def _declarations(members: Sequence[Member]) -> dict[str, str]:
    paths = {member["path"] for member in members}
    declarations = {}
    for member in members:
        path = member["path"]
        stem = re.sub(r"_[0-9]+\Z", "", path)
        # `stage_2` is a name of its own unless there is a `stage_0`.
        inner = (stem if f"{stem}_0" in paths else path)[len(member["unit"]) :]
        declarations[path] = member["family"] + inner
    return declarations


def _edges(members: Sequence[Member], declarations: dict[str, str]) -> Iterator[Edge]:
    sockets = [
        (member["path"], socket, Side(declarations[member["path"]], socket["channel"], socket["type"]))
        for member in members
        for socket in member["sockets"]
    ]
    sides = {socket_name(path, socket): side for path, socket, side in sockets}
    fixed: dict[str, dict[Side, None]] = {}
    for _, socket, side in sockets:
        if socket["bind"]:
            fixed.setdefault(socket["link"], {})[side] = None
    called = {socket["link"] for _, socket, _ in sockets if socket["peers"] or socket["connect"]}
    for _, socket, side in sockets:
        others = [sides[peer] for peer in socket["peers"] if peer in sides]
        if socket["connect"]:
            others += [each for each in fixed.get(socket["link"], ()) if each != side] or map(Side, socket["connect"])
        if socket["link"] not in called:
            others += map(Side, socket["bind"])
        for other in dict.fromkeys(others):
            yield Edge(other, side) if _receives(socket, other) else Edge(side, other)


def _receives(socket: Socket, other: Side) -> bool:
    return socket["type"] in _RECEIVES_FIRST or other.type in _SENDS_FIRST


def _text(titles: dict[str, str], edges: list[Edge]) -> Iterator[str]:
    for edge in edges:
        source, target = (titles.get(side.node, side.node) for side in edge)
        yield f"{source} {'->' if edge.one_way else '<->'} {target}: {edge.label}"
    joined = {side.node for edge in edges for side in edge}
    yield from (title for name, title in titles.items() if name not in joined)


def _dot(titles: dict[str, str], edges: list[Edge]) -> Iterator[str]:
    yield from ("digraph topology {", "  rankdir=LR;", "  node [shape=box];")
    for name, title in titles.items():
        yield f"  {_quoted(name)} [label={_quoted(title)}];"
    for address in dict.fromkeys(side.node for edge in edges for side in edge if side.node not in titles):
        yield f"  {_quoted(address)} [shape=plaintext];"
    for edge in edges:
        both = "" if edge.one_way else ", dir=both"
        yield f"  {_quoted(edge.source.node)} -> {_quoted(edge.target.node)} [label={_quoted(edge.label)}{both}];"
    yield "}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _quoted(text: str) -> str:
    return '"' + _printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'
