"""What a store makes of a stream whose beginning has expired."""

import contextlib

from controlplane.journal.replay import Replay
from controlplane.store.sqlite import Position, Store
from controlplane_schemas import wire


def entry(term, epoch, seq, after):
    fields = {"cluster": "c", "term": term, "epoch": epoch, "seq": seq, "after": after, "piece": 0, "pieces": 1}
    return next(wire.encode([{"type": "journal.entry", **fields, "data": b"[]"}]))


def test_a_replaced_leaders_own_entry_is_no_footing_once_its_successors_marker_has_expired():
    with contextlib.closing(Store(":memory:")) as store:
        for seq in (1, 2):
            store.apply(Position("c", "old", 1, seq, seq), [])
        replay = Replay(store)
        replay.take(3, entry("new", 2, 2, "old"))
        replay.take(4, entry("old", 1, 2, "old"))
    assert replay.footing == "apart"
