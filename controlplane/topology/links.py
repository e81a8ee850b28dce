"""Which sockets can exchange messages, and the label that they share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from controlplane.errors import UsageError
from controlplane.topology.endpoints import ANY_HOST, THIS_HOST, Place, place_of
from controlplane_schemas.events.members import Member
from controlplane_schemas.sockets import binds, socket_name

PARTNERS = {
    "push": ("pull",),
    "pull": ("push",),
    "pub": ("sub", "xsub"),
    "xpub": ("sub", "xsub"),
    "sub": ("pub", "xpub"),
    "xsub": ("pub", "xpub"),
    "req": ("rep", "router"),
    "rep": ("req", "dealer"),
    "dealer": ("rep", "dealer", "router"),
    "router": ("req", "dealer", "router"),
    "pair": ("pair",),
}


def label_links(members: Sequence[Member], places: Mapping[str, str]) -> None:
    """Checks every connection, and makes each socket's `link` that of its component.

    `places` says for each path how a message introduces it.
    """
    graph = _Graph(members, places)
    graph.join_peers()
    graph.join_fixed()
    graph.label()


class _Graph:
    def __init__(self, members: Sequence[Member], places: Mapping[str, str]) -> None:
        self._places = places
        self._owners = [member for member in members for _ in member["sockets"]]
        self._sockets = [socket for member in members for socket in member["sockets"]]
        self._parents = list(range(len(self._sockets)))
        self._pair_peers: Counter[int] = Counter()

    def join_peers(self) -> None:
        binders = {self._name(number): number for number, socket in enumerate(self._sockets) if binds(socket)}
        alike: dict[tuple[str, ...], int] = {}
        for number, socket in enumerate(self._sockets):
            if len(socket["peers"]) > 1 and socket["type"] != "pair":
                first = alike.setdefault((socket["type"], *socket["peers"]), number)
                if first != number:  # That one's connections have been checked and joined.
                    self._join(number, first)
                    continue
            for peer in socket["peers"]:
                self._connect(number, binders[peer])

    def join_fixed(self) -> None:
        bound = self._fixed_binders()
        for number, socket in enumerate(self._sockets):
            if socket["type"] == "pair" and len(socket["connect"]) > 1:
                raise self._error(number, "a pair socket has one peer, but this has several addresses")
            for endpoint in socket["connect"]:
                place = place_of(endpoint, self._owners[number]["path"])
                exact, anywhere = bound.get(place, []), bound.get(place._replace(host=ANY_HOST), [])
                if len(exact) + len(anywhere) == 1 and (exact or place.host == THIS_HOST):
                    self._connect(number, (exact or anywhere)[0])
                else:
                    # Which host is meant shows only at run time, so nothing is refused.
                    for partner in PARTNERS[socket["type"]]:
                        self._join_all(number, bound, place._replace(scheme=f"{place.scheme} {partner}"))

    def _fixed_binders(self) -> dict[Place, list[int]]:
        """By place, and again by place with the socket's type after the scheme."""
        bound: dict[Place, list[int]] = {}
        taken: dict[tuple[str, Place], int] = {}
        for number, socket in enumerate(self._sockets):
            owner = self._owners[number]
            for endpoint in socket["bind"]:
                place = place_of(endpoint, owner["path"])
                if (rival := taken.get((owner["unit"], place))) is not None:
                    raise self._error(number, f"{endpoint} is also bound by {self._title(rival)}, on the same node")
                taken[owner["unit"], place] = number
                for scheme in (place.scheme, f"{place.scheme} {socket['type']}"):
                    bound.setdefault(place._replace(scheme=scheme), []).append(number)
        return bound

    def _join_all(self, number: int, bound: dict[Place, list[int]], place: Place) -> None:
        for host in (place.host, ANY_HOST):
            binders = bound.get(place._replace(host=host), [])
            for binder in binders:
                self._join(number, binder)
            del binders[1:]  # One now stands for all, which keeps this linear.

    def _connect(self, connector: int, binder: int) -> None:
        own, other = self._sockets[connector]["type"], self._sockets[binder]["type"]
        if other not in PARTNERS[own]:
            raise self._error(
                connector,
                f"a {own} socket cannot talk to the {other} socket of {self._title(binder)}; "
                f"it needs {' or '.join(PARTNERS[own])}",
            )
        if own == "pair":
            for end in (connector, binder):
                self._pair_peers[end] += 1
                if self._pair_peers[end] > 1:
                    raise self._error(
                        end, 'a pair socket has one peer, but this has several; use wiring "instance" or "each"'
                    )
        self._join(connector, binder)

    def label(self) -> None:
        """Each component is named after its first binder, so that no other component's coming or going relabels it.

        Only the first of a link keeps the bare name, and not if its address is fixed: then the name joins nothing.
        """
        labels: dict[int, str] = {}
        used: set[str] = set()
        for number in self._binders_first():
            socket, root = self._sockets[number], self._root(number)
            if root not in labels:
                name = socket["link"]
                bare = socket["automatic"] and name not in used
                labels[root] = name if bare else f"{name}@{self._name(number).replace(' ', ':')}"
                used.add(labels[root])
            socket["link"] = labels[root]

    def _binders_first(self) -> Iterator[int]:
        for wanted in (True, False):
            yield from (number for number, socket in enumerate(self._sockets) if binds(socket) == wanted)

    def _join(self, one: int, other: int) -> None:
        self._parents[self._root(one)] = self._root(other)

    def _root(self, number: int) -> int:
        parents = self._parents
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    def _name(self, number: int) -> str:
        return socket_name(self._owners[number]["path"], self._sockets[number])

    def _title(self, number: int) -> str:
        return f"{self._owners[number]['path']} (channel {self._sockets[number]['channel']})"

    def _error(self, number: int, cause: str) -> UsageError:
        where = self._places[self._owners[number]["path"]]
        return UsageError(f"{where}: channel {self._sockets[number]['channel']}: {cause}")
