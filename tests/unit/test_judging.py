"""What states mean, the order of stopping, and placement."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane.controller.judging import counted_links, judge, stop_order
from controlplane.errors import UsageError
from controlplane.topology.placement import place
from controlplane_schemas.states import aggregate


def member(path, *sockets, **fields):
    ends = [{"type": kind, "link": link, "connect": []} for kind, link in map(str.split, sockets)]
    defaults = {"expendable": False, "unit": path, "family": path, "minimum": None, "per_node": None, "node": None}
    return {"path": path, "sockets": ends, "cpus": 1, **defaults, **fields}


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ("READY READY", "READY"),
        ("READY IDLE", "MIXED"),
        ("ERROR READY", "ERROR"),
        ("IDLE READY ERROR", "ERROR"),
        ("", "UNDEFINED"),
    ],
)
def test_error_comes_first_in_the_aggregate_wherever_it_stands(states, expected):
    assert aggregate(states.split()) == expected


def test_a_unit_is_lost_once_however_many_members_fail_and_an_expendable_one_costs_nothing():
    members = {n: member(str(n), unit=str(n // 2), family="f", minimum=2, expendable=n == 5) for n in range(6)}
    assert judge(members, {0, 1, 5}) == ({0, 1, 5}, set())
    assert judge(members, {0}) == ({0, 1}, set())
    assert judge(members, {0, 2, 5}) == ({5}, {0, 2})


def test_devices_stop_in_the_order_of_the_data_with_loops_and_pairs_last():
    members = dict(
        enumerate(
            [
                member("sink", "pull b", "pull c"),
                member("middle", "sub a", "push b"),
                member("source", "pub a", "push c"),
                member("alone"),
                member("paired", "pair p"),
                member("loop", "pull l", "push l"),
            ]
        )
    )
    assert stop_order(members, members) == [[2, 3], [1], [0], [4, 5]]
    assert stop_order(members, [0, 1]) == [[1], [0]]
    assert counted_links(members) == {"b", "c", "l"}


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2)), min_size=1, max_size=15),
    st.lists(st.integers(0, 12), max_size=5),
)
def test_a_placement_keeps_units_together_and_within_the_free_cpus_or_is_refused(units, cpus):
    members = [
        member(f"{u}/{at}", unit=str(u), cpus=each) for u, (size, each) in enumerate(units) for at in range(size)
    ]
    free = {f"n{at}": count for at, count in enumerate(cpus)}
    try:
        nodes = place(members, free, {}, {}, overcommit=False)
    except UsageError as error:
        assert "CPUs" in str(error)
        assert max(cpus, default=-1) < sum(each["cpus"] for each in members)
        return
    used = Counter(nodes[each["path"]] for each in members for _ in range(each["cpus"]))
    assert all(used[node] <= free[node] for node in free)
    assert len({(each["unit"], nodes[each["path"]]) for each in members}) == len(units)
    assert place(members, dict(reversed(free.items())), {}, nodes, overcommit=False) == nodes


def test_placement_spreads_and_honours_node_patterns_and_limits():
    free = dict.fromkeys("abc", 4)
    members = [member(f"w{n}", family="w", per_node=1) for n in range(3)] + [member("picky", node="[bx]")]
    assert place(members, free, {"[bx]": "b"}, {}, False) == {"picky": "b", "w0": "a", "w1": "c", "w2": "b"}
    with pytest.raises(UsageError, match="at most 1 of its kind on each"):
        place([*members, member("w3", family="w", per_node=1)], free, {"[bx]": "b"}, {}, True)
