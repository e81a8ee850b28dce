import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.scheduling.placement import Shape, Share, place, place_overcommitted
from controlplane_schemas.limits import MAX_TASKS_PER_NODE

NODES = {"a": 4, "b": 8, "c": 2}


@st.composite
def shapes(draw):
    tasks = draw(st.integers(1, 12))
    return Shape(
        tasks,
        cpus_per_task=draw(st.integers(1, 2)),
        nodes=draw(st.none() | st.integers(1, min(tasks, 4))),
        tasks_per_node=draw(st.none() | st.integers(1, 5)),
        nodelist=tuple(draw(st.lists(st.sampled_from("abcx"), unique=True))),
        exclusive=draw(st.booleans()),
    )


def assert_obeys(shape, placement):
    assert sum(share.tasks for share in placement) == shape.tasks
    assert len({share.node for share in placement}) == len(placement) == (shape.nodes or len(placement))
    assert all(1 <= share.tasks <= (shape.tasks_per_node or shape.tasks) for share in placement)
    assert {share.node for share in placement} <= set(shape.nodelist or NODES)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (Shape(3), {"a": 3}),
        (Shape(6), {"b": 6}),
        (Shape(10), {"b": 8, "a": 2}),
        (Shape(4, nodes=2), {"b": 2, "a": 2}),
        (Shape(11, nodes=3), {"b": 5, "a": 4, "c": 2}),
        (Shape(5, tasks_per_node=2), {"b": 2, "a": 2, "c": 1}),
        (Shape(4, nodes=3, tasks_per_node=3), {"b": 2, "a": 1, "c": 1}),
        (Shape(3, cpus_per_task=3), {"b": 2, "a": 1}),
        (Shape(1, nodelist=("c",)), {"c": 1}),
    ],
)
def test_tasks_are_packed_unless_a_node_count_spreads_them(shape, expected):
    placement = place(shape, NODES, NODES)
    assert sorted(share.tasks for share in placement) == sorted(expected.values())
    assert {share.node for share in placement} == expected.keys()


def test_an_exclusive_job_takes_all_of_an_idle_node():
    assert place(Shape(1, exclusive=True), {"a": 3, "b": 8}, NODES) == (Share("b", 1, 8),)


def test_no_node_gets_more_tasks_than_the_limit():
    shape, huge = Shape(MAX_TASKS_PER_NODE + 1), {"a": 100_000}
    assert place(shape, huge, huge) is None
    assert place_overcommitted(shape, huge) is None


@settings(max_examples=400)
@given(shapes(), st.fixed_dictionaries({node: st.integers(0, cpus) | st.just(cpus) for node, cpus in NODES.items()}))
def test_a_placement_is_found_exactly_when_one_exists_and_obeys_the_shape(shape, free):
    allowed = [node for node in shape.nodelist or NODES if node in NODES]
    allowed = [node for node in allowed if not shape.exclusive or free[node] == NODES[node]]
    rooms = [min(free[node] // shape.cpus_per_task, shape.tasks_per_node or 99) for node in allowed]
    best = sorted(filter(None, rooms), reverse=True)[: shape.nodes]
    placement = place(shape, free, NODES)
    assert (placement is not None) == (sum(best) >= shape.tasks and len(best) >= (shape.nodes or 1))
    if placement:
        assert_obeys(shape, placement)
        assert all(share.tasks * shape.cpus_per_task <= share.cpus <= free[share.node] for share in placement)


@given(shapes())
def test_an_overcommitted_job_takes_whole_nodes_evenly(shape):
    if placement := place_overcommitted(shape, NODES):
        assert_obeys(shape, placement)
        assert all(share.cpus == NODES[share.node] for share in placement)
        assert max(share.tasks for share in placement) - min(share.tasks for share in placement) <= 1
    else:
        assert shape.nodes or shape.tasks_per_node or shape.nodelist == ("x",)
