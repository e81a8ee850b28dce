"""The dashboard's graphs and timelines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane import ClusterEvent, Job
from controlplane.client.topologies import DeviceState, Topologies
from controlplane.dashboard import graph
from controlplane.dashboard.timeline import phases
from controlplane.topology.drawing import graph_of
from support.topologies import EXAMPLE

links = st.lists(st.tuples(st.sampled_from("abcde"), st.sampled_from("abcde")), max_size=10)


def device(path, state="RUNNING", ignored=False):
    return DeviceState(path, state, "n1", "", ignored)


@given(links)
def test_every_box_gets_a_column_and_none_is_left_empty(links):
    columns = graph.columns_of("abcde", links)
    assert (sorted(columns), set(columns.values())) == (list("abcde"), set(range(max(columns.values()) + 1)))


@given(links, st.permutations("abcde"))
def test_without_a_loop_all_data_flows_to_the_right(links, names):
    links = [link for link in links if link[0] < link[1]]
    columns = graph.columns_of(names, links)
    assert all(columns[source] < columns[target] for source, target in links)


@pytest.mark.parametrize(("ignored", "state"), [(False, "ERROR"), (True, "RUNNING")])
def test_instances_share_a_box_whose_state_counts_those_that_matter(ignored, state):
    members = Topologies.check(EXAMPLE).members
    devices = [device(member["path"]) for member in members]
    devices[2] = device(devices[2].path, "ERROR", ignored)
    drawn = graph.drawn(graph_of(members), devices)
    assert [(box["name"], box["column"], box["state"]) for box in drawn["boxes"]] == [
        ("sampler", 0, "RUNNING"),
        ("processor", 1, state),
        ("sink", 2, "RUNNING"),
    ]
    assert [(edge["source"], edge["target"]) for edge in drawn["edges"]] == [
        ("sampler", "processor"),
        ("processor", "sink"),
    ]


def test_what_has_failed_is_never_what_is_left_out():
    devices = [device(f"{name}_{number}") for name in map("d{}".format, range(200)) for number in range(60)]
    devices[-1] = device(devices[-1].path, "ERROR")
    drawn = graph.drawn(graph.unwired(devices), devices)
    assert (len(drawn["boxes"]), drawn["left_out"]) == (graph.MOST_BOXES, 200 - graph.MOST_BOXES)
    cells = drawn["boxes"][-1]["cells"]
    assert (len(cells), cells[0]["path"]) == (graph.MOST_CELLS, "d199_59")


@pytest.mark.parametrize(
    ("times", "events", "expected"),
    [
        ((0, None, None), {}, [("pending", 0, None)]),
        ((0, 0, 0), {}, [("running", 0, 0)]),
        ((0, 2, 5), {}, [("pending", 0, 2), ("running", 2, 5)]),
        ((0, 4, None), {3: "released"}, [("held", 0, 3), ("pending", 3, 4), ("running", 4, None)]),
        ((0, None, 2), {1: "held"}, [("pending", 0, 1), ("held", 1, 2)]),
        ((0, 4, 6), {0: "started", 3: "requeued"}, [("running", 0, 3), ("pending", 3, 4), ("running", 4, 6)]),
    ],
)
def test_a_timeline_has_each_wait_and_attempt(times, events, expected):
    fields = dict(zip(("submitted", "started", "ended"), times, strict=True))
    job = Job(**{**dict.fromkeys(Job._fields), **fields})
    assert phases(job, [ClusterEvent(0, time, f"job.{kind}", {}) for time, kind in events.items()]) == expected
