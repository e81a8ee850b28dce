"""Routes and trees, up to 4,096 members."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane_agents.collective.routing import DeBruijn, Direct

DEGREES = (2, 3, 4, 8, 16)
EDGES = (2, 7, 8, 9, 127, 128, 129, 255, 256, 257, 1000, 4095, 4096)


def most_hops(routing):
    return next(hops for hops in range(20) if routing.degree**hops >= routing.size)


def distances_to(routing, target):
    """Every member's number of hops, checking that each hop is an edge."""
    distances = {target: 0}
    for start in range(routing.size):
        path = [start]
        while path[-1] not in distances:
            assert len(path) <= routing.size, "a loop"
            path.append(routing.next_hop(path[-1], target))
            assert (path[-1] - path[-2] * routing.degree) % routing.size < routing.degree
        distances.update((member, distances[path[-1]] + hops) for hops, member in enumerate(reversed(path)))
    return distances


@pytest.mark.parametrize("degree", DEGREES)
def test_every_pair_of_a_small_group_takes_a_shortest_route(degree):
    for size in range(1, 41):
        routing = DeBruijn(size, degree)
        routed = [distances_to(routing, target) for target in range(size)]
        for start in range(size):
            shortest, queue = {start: 0}, deque([start])
            while queue:
                here = queue.popleft()
                for there in {(here * degree + digit) % size for digit in range(degree)} - shortest.keys():
                    shortest[there] = shortest[here] + 1
                    queue.append(there)
            assert [each[start] for each in routed] == [shortest[target] for target in range(size)]
            assert max(shortest.values()) <= most_hops(routing)


@given(st.integers(1, 4096) | st.sampled_from(EDGES), st.sampled_from((None, *DEGREES)), st.integers(0, 4095))
def test_every_member_reaches_any_target_within_the_logarithm(size, degree, target):
    routing = DeBruijn(size, degree)
    assert max(distances_to(routing, target % size).values()) <= most_hops(routing)


@given(st.integers(1, 4096) | st.sampled_from(EDGES), st.sampled_from((None, *DEGREES)), st.booleans())
def test_the_tree_spans_all_members_once_and_agrees_with_the_parents(size, degree, direct):
    routing = Direct(size) if direct else DeBruijn(size, degree)
    assert sorted(routing.subtree(0)) == list(range(size))
    assert routing.parent(0) is None
    assert all(routing.parent(child) == member for member in range(size) for child in routing.children(member))
    under_each = [member for child in routing.children(0) for member in routing.subtree(child)]
    assert sorted(under_each) == list(range(1, size))
    if not direct:
        depth, member = 0, size - 1
        while member:
            depth, member = depth + 1, routing.parent(member)
        assert depth <= most_hops(routing)
