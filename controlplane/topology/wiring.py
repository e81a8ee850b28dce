"""Gives each connecting socket without an address its peers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from controlplane.errors import UsageError
from controlplane.topology.budget import Budget
from controlplane_schemas.events.definition import Wiring
from controlplane_schemas.events.members import Member, Socket
from controlplane_schemas.sockets import socket_name
from controlplane_schemas.spelling import did_you_mean

SOCKET_BYTES = 32


@dataclass(slots=True)
class End:
    """The sub-channels of one channel of one device that bind, or those that look for binders."""

    member: Member
    where: str
    declaration: str
    binds: bool
    link: str
    scope: str
    """The unit that the link stays in, or empty."""
    wiring: Wiring
    pick_socket: str | None
    pick_binder: str | None
    sockets: list[Socket] = field(default_factory=list)
    callers: int = 0

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self.where}: {cause}")

    def sub_channel(self, index: int, budget: Budget) -> Socket:
        """With wiring `each`, sub-channels are made as peers turn up."""
        if index == len(self.sockets):
            first = self.sockets[0]
            budget.charge(self.where, sockets=1, text=SOCKET_BYTES * (1 + len(first["options"])))
            self.sockets.append(
                {**first, "index": index, "bind": [], "connect": [], "peers": [], "options": dict(first["options"])}
            )
            self.member["sockets"].append(self.sockets[-1])
        return self.sockets[index]


def wire(ends: Sequence[End], budget: Budget) -> None:
    links: dict[tuple[str, str], tuple[list[End], list[End]]] = {}
    for end in ends:
        links.setdefault((end.link, end.scope), ([], []))[not end.binds].append(end)
    choices: list[tuple[End, Sequence[End]]] = []
    for binders, connectors in links.values():
        if not binders:
            raise _unmatched(connectors[0], ends)
        choices += _choose_binders(binders, connectors)
    for connector, chosen in choices:
        budget.charge(connector.where, sockets=len(chosen))
    reached: set[str] = set()
    meshes: dict[int, tuple[list[list[str]], int, int]] = {}
    for connector, chosen in choices:
        # In a mesh every connector gets the same, so it is worked out once.
        is_mesh = len(chosen) > 1 and connector.pick_socket is None
        if is_mesh and id(chosen) in meshes:
            offers, sockets, text = meshes[id(chosen)]
            budget.charge(connector.where, sockets=sockets, text=text)
        else:
            offers = [_offer(binder, connector, budget) for binder in chosen]
            if is_mesh and all(binder.wiring != "each" for binder in chosen):
                text = sum(len(names) * len(names[0]) for names in offers)
                meshes[id(chosen)] = (offers, sum(map(len, offers)) - len(offers), text)
        _assign(connector, offers, budget)
        for socket in connector.sockets:
            reached.update(socket["peers"])
    for end in ends:
        for socket in end.sockets:
            if socket["automatic"] and socket_name(end.member["path"], socket) not in reached:
                if end.callers:
                    raise end.error(f"nothing connects to sub-channel {socket['index']} of its {len(end.sockets)}")
                raise _unmatched(end, ends)


def _unmatched(end: End, ends: Sequence[End]) -> UsageError:
    others = sorted({other.link for other in ends if other.binds != end.binds} - {end.link})
    remedy = did_you_mean(end.link, others[:1000]) or "add the other end, or give it an address"
    inside = f" inside {end.scope}" if end.scope else ""
    return end.error(f"nothing{inside} {'connects to' if end.binds else 'binds'} {end.link}; {remedy}")


def _choose_binders(binders: list[End], connectors: list[End]) -> list[tuple[End, Sequence[End]]]:
    paired = any(binder.wiring == "instance" for binder in binders)
    instances = Counter(connector.declaration for connector in connectors)
    seen: Counter[str] = Counter()
    choices: list[tuple[End, Sequence[End]]] = []
    for connector in connectors:
        chosen = binders
        if connector.pick_binder is not None:
            chosen = [_picked_binder(connector, binders)]
        elif paired or connector.wiring == "instance":
            if instances[connector.declaration] != len(binders):
                raise connector.error(
                    f'wiring "instance" needs as many instances as binders of {connector.link}, '
                    f"but there are {instances[connector.declaration]:,} and {len(binders):,}"
                )
            chosen = [binders[seen[connector.declaration]]]
            seen[connector.declaration] += 1
        choices.append((connector, chosen))
    return choices


def _picked_binder(connector: End, binders: list[End]) -> End:
    match = re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", connector.pick_binder or "")
    if not match or not int(match[1]) < int(match[2]) == len(binders):
        raise connector.error(
            f"--dds-i-n is {connector.pick_binder!r}, but {len(binders):,} devices bind {connector.link}; "
            f"write I-{len(binders)}, with I from 0 to {len(binders) - 1}"
        )
    return binders[int(match[1])]


def _offer(binder: End, connector: End, budget: Budget) -> list[str]:
    """The sockets of `binder` that are meant for `connector`."""
    sockets, pick = binder.sockets, connector.pick_socket
    if binder.wiring == "each":
        sockets = [binder.sub_channel(binder.callers, budget)]
    elif pick is not None and len(sockets) > 1:  # ODC too passes over the pick if there is no choice.
        if not (re.fullmatch(r"[0-9]{1,9}", pick) and int(pick) < len(sockets)):
            raise connector.error(
                f"--dds-i picks sub-channel {pick}, but {binder.member['path']} has only 0 to {len(sockets) - 1}"
            )
        sockets = [sockets[int(pick)]]
    binder.callers += 1
    names = [socket_name(binder.member["path"], socket) for socket in sockets]
    budget.charge(connector.where, sockets=len(names) - 1, text=len(names) * len(names[0]))
    return names


def _assign(connector: End, offers: list[list[str]], budget: Budget) -> None:
    if connector.wiring == "each":
        for index in range(len(offers)):
            connector.sub_channel(index, budget)
    wanted = len(connector.sockets)
    names = [name for offer in offers for name in offer]
    if wanted == 1:
        offers = [names]
    elif wanted == len(names):
        offers = [[name] for name in names]
    elif wanted != len(offers):
        raise connector.error(
            f"it has {wanted:,} sub-channels, but {len(offers):,} devices bind {connector.link}; "
            f"give it {len(offers):,}, or 1 that connects to all"
        )
    for socket, peers in zip(connector.sockets, offers, strict=True):
        socket["peers"] = peers
