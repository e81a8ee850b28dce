from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.scheduling.placement import Machine, Shape, Share, place, place_overcommitted
from controlplane_schemas.limits import MAX_TASKS_PER_NODE

NODES = {"a": 4, "b": 8, "c": 2}


def machines(cpus):
    return {node: Machine(each) for node, each in cpus.items()}


IDLE = machines(NODES)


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
    placement = place(shape, IDLE, IDLE)
    assert sorted(share.tasks for share in placement) == sorted(expected.values())
    assert {share.node for share in placement} == expected.keys()


def test_an_exclusive_job_takes_all_of_an_idle_node():
    assert place(Shape(1, exclusive=True), machines({"a": 3, "b": 8}), IDLE) == (Share("b", 1, 8),)


def test_no_node_gets_more_tasks_than_the_limit():
    shape, huge = Shape(MAX_TASKS_PER_NODE + 1), {"a": Machine(100_000)}
    assert place(shape, huge, huge) is None
    assert place_overcommitted(shape, huge) is None


@settings(max_examples=400)
@given(shapes(), st.fixed_dictionaries({node: st.integers(0, cpus) | st.just(cpus) for node, cpus in NODES.items()}))
def test_a_placement_is_found_exactly_when_one_exists_and_obeys_the_shape(shape, free):
    allowed = [node for node in shape.nodelist or NODES if node in NODES]
    allowed = [node for node in allowed if not shape.exclusive or free[node] == NODES[node]]
    rooms = [min(free[node] // shape.cpus_per_task, shape.tasks_per_node or 99) for node in allowed]
    best = sorted(filter(None, rooms), reverse=True)[: shape.nodes]
    placement = place(shape, machines(free), IDLE, Machine(8))
    assert (placement is not None) == (sum(best) >= shape.tasks and len(best) >= (shape.nodes or 1))
    if placement:
        assert_obeys(shape, placement)
        assert all(share.tasks * shape.cpus_per_task <= share.cpus <= free[share.node] for share in placement)


@given(shapes())
def test_an_overcommitted_job_takes_whole_nodes_evenly(shape):
    if placement := place_overcommitted(shape, IDLE):
        assert_obeys(shape, placement)
        assert all(share.cpus == NODES[share.node] for share in placement)
        assert max(share.tasks for share in placement) - min(share.tasks for share in placement) <= 1
    else:
        assert shape.nodes or shape.tasks_per_node or shape.nodelist == ("x",)


MIXED = {
    "cpu": Machine(8, 4096),
    "gpu1": Machine(2, 8192, 2, frozenset({"a100", "ib"})),
    "gpu2": Machine(2, 1024, 2, frozenset({"v100", "ib"})),
    "kept": Machine(64, 65536, 8, reservation="course"),
}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (Shape(2, memory_per_task=4096), [("gpu1", 2, 2, 8192, 0)]),
        (Shape(9, memory_per_node=2048), [("cpu", 8, 8, 2048, 0), ("gpu1", 1, 1, 2048, 0)]),
        (Shape(1, gpus=2), [("gpu1", 1, 1, 0, 2)]),
        (Shape(1, gpus=3), None),
        (Shape(2, gpus=3), [("gpu1", 1, 1, 0, 2), ("gpu2", 1, 1, 0, 1)]),
        (Shape(10, gpus=1), [("cpu", 8, 8, 0, 0), ("gpu1", 2, 2, 0, 1)]),
        (Shape(3, gpus_per_task=1), [("gpu1", 2, 2, 0, 2), ("gpu2", 1, 1, 0, 1)]),
        (Shape(3, nodes=3, gpus_per_node=1), None),
        (Shape(1, constraint=(frozenset({"ib"}), frozenset({"v100", "h100"}))), [("gpu2", 1, 1, 0, 0)]),
        (Shape(13), None),
        (Shape(1, reservation="course"), [("kept", 1, 1, 0, 0)]),
    ],
)
def test_memory_gpus_labels_and_reservations_decide_the_nodes(shape, expected):
    assert place(shape, MIXED, MIXED) == (expected and tuple(expected))


def test_only_cpus_are_overcommitted():
    node = {"a": Machine(2, 1024, 1)}
    assert place_overcommitted(Shape(4, memory_per_task=256), node) == (Share("a", 4, 2, 1024),)
    assert place_overcommitted(Shape(5, memory_per_task=256), node) is None
    assert place_overcommitted(Shape(4, gpus_per_task=1), node) is None


@settings(max_examples=300, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=4),
    st.integers(1, 8),
    st.integers(1, 6),
)
def test_a_job_gets_its_gpus_whenever_some_nodes_have_them(sizes, tasks, gpus):
    nodes = {str(at): Machine(cpus, 0, cards) for at, (cpus, cards) in enumerate(sizes)}
    largest = Machine(max(cpus for cpus, _ in sizes), 0, max(cards for _, cards in sizes))
    sets = (each for size in range(1, tasks + 1) for each in combinations(sizes, size))
    possible = any(sum(cpus for cpus, _ in each) >= tasks and sum(cards for _, cards in each) >= gpus for each in sets)
    placement = place(Shape(tasks, gpus=gpus), nodes, nodes, largest)
    assert bool(placement) == possible
    if placement:
        assert (sum(share.tasks for share in placement), sum(share.gpus for share in placement)) == (tasks, gpus)
        assert all(1 <= each.tasks <= nodes[each.node].cpus for each in placement)
        assert all(each.gpus <= nodes[each.node].gpus for each in placement)
