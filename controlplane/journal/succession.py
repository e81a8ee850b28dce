"""Whether a store may lead. The lock says that nobody else does; this says that no acknowledged work would be lost."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from controlplane.store.rows import Roster
from controlplane_schemas.events.journal import LastEntry, Progress

Footing = Literal["none", "joined", "apart", "foreign"]
"""Whether a store has the stream's last entry: there is none, it has, it has not, or that is another cluster's."""

_FORCE = "if that store is gone for good, start this manager with --take-over"


class Objection(NamedTuple):
    message: str
    lapses: bool = False
    """It stands only for as long as an answer can be expected."""


@dataclass
class Witnesses:
    """What a candidate has heard since it took the lock."""

    stores: dict[str, Progress] = field(default_factory=dict)
    nodes: dict[str, tuple[str, int] | None] = field(default_factory=dict)
    """The cluster and the epoch that each last served."""


class Candidate(NamedTuple):
    store: str
    last: LastEntry | None
    roster: Roster | None
    footing: Footing
    nodes: list[str]
    """Those that were up at its last entry."""
    has_stood_by: bool


def rank(last: LastEntry | None) -> tuple[int, int]:
    return (last["epoch"], last["seq"]) if last else (0, 0)


def _is_newer(other: Progress, candidate: Candidate, heard: Witnesses) -> bool:
    theirs, own = other["last"], candidate.last
    if theirs is None or own is None:
        return theirs is not None
    # A leader acts on nothing that it has not committed itself.
    committed = {store: each["last"] for store, each in heard.stores.items()} | {candidate.store: own}
    by_writer = committed.get(other.get("writer") or "")
    is_unused = by_writer is not None and by_writer["seq"] + 1 == theirs["seq"] and rank(by_writer) < rank(theirs)
    return theirs["cluster"] == own["cluster"] and rank(theirs) > rank(own) and not is_unused


def objection_to(candidate: Candidate, heard: Witnesses) -> Objection | None:
    last, roster = candidate.last, candidate.roster
    if candidate.footing == "foreign":
        return Objection("the broker's journal belongs to another cluster; give this one a virtual host of its own")
    if candidate.footing == "apart":
        return Objection(
            f"this store lacks entries that the journal no longer holds; start the last leader, or {_FORCE}"
        )
    for other in heard.stores.values():
        if _is_newer(other, candidate, heard):
            return Objection(f"the manager on {other['host']} has a newer store")
    if last is None and candidate.has_stood_by:
        return Objection(f"this store is empty, and another manager was here first; start that one, or {_FORCE}")
    if last is None or roster is None:
        return None
    for node, served in heard.nodes.items():
        if served and served[0] == last["cluster"] and served[1] > last["epoch"]:
            return Objection(
                f"node {node} has served a later leader than this store knows; start that one, or {_FORCE}"
            )
    members = roster["members"]
    if candidate.store not in members and not (roster["retired"] and candidate.footing == "joined"):
        hosts = " or ".join(sorted(set(members.values())))
        return Objection(f"this store was not in step with the last leader; start the manager on {hosts}, or {_FORCE}")
    unheard = [store for store in members if store != candidate.store and store not in heard.stores]
    if candidate.footing == "none" and unheard:
        message = f"the broker has lost the journal, and the manager on {members[unheard[0]]} may have a newer store"
        return Objection(f"{message}; start it, or {_FORCE}")
    if candidate.footing == "none" and not heard.nodes.keys() >= set(candidate.nodes):
        return Objection("the broker has lost the journal, and not every node has been heard yet", lapses=True)
    # A stream that has lost its tail may have lost the news that this store fell out of step, too.
    if any(store != roster["leader"] for store in unheard):
        return Objection("another standby has not been heard yet", lapses=True)
    return None
