import random
from collections import Counter

import pytest

from controlplane.scheduling.placement import Shape
from controlplane.scheduling.scheduler import Request, Scheduler


def scheduler_with(**nodes):
    scheduler = Scheduler()
    for node, cpus in nodes.items():
        scheduler.set_node(node, cpus, usable=True)
    return scheduler


def add(scheduler, number, tasks, count=1, owner="alice", **shape):
    request = Request(number, owner, Shape(tasks, **shape))
    scheduler.add(request, count)
    return request


def granted(scheduler):
    return [grant.request.id for grant in scheduler.decide()]


def test_a_later_job_never_passes_one_that_waits_for_cpus():
    scheduler = scheduler_with(a=4)
    _, wide, narrow = add(scheduler, 1, 3), add(scheduler, 2, 2), add(scheduler, 3, 1)
    (first,) = scheduler.decide()
    assert [scheduler.explain(each).reason for each in (wide, narrow)] == ["resources", "priority"]
    scheduler.release(first.placement)
    assert granted(scheduler) == [2, 3]


def test_a_job_that_needs_a_node_that_is_down_holds_nobody_up_and_keeps_its_place():
    scheduler = scheduler_with(a=2)
    scheduler.set_node("b", 4, usable=False)
    wide = add(scheduler, 1, 4)
    add(scheduler, 2, 1, count=10)
    assert granted(scheduler) == [2, 2]
    assert scheduler.explain(wide).reason == "nodes_down"
    scheduler.set_node("b", 4, usable=True)
    assert granted(scheduler) == [1]


def test_a_new_count_replaces_the_old_and_a_removed_request_gets_nothing():
    scheduler = scheduler_with(a=8)
    for number, count in [(1, 5), (1, 2), (2, 3), (2, 0), (3, 1), (4, 1)]:
        add(scheduler, number, 1, count)
    scheduler.remove(3)
    assert granted(scheduler) == [1, 1, 4]


@pytest.mark.parametrize(("tasks", "owner", "follows"), [(1, "alice", True), (2, "alice", False), (1, "bob", False)])
def test_only_the_next_request_with_the_same_shape_and_owner_may_follow_in_a_slot(tasks, owner, follows):
    scheduler = scheduler_with(a=2)
    holder = add(scheduler, 1, 1, count=2)
    scheduler.decide()
    following = add(scheduler, 2, tasks, owner=owner)
    add(scheduler, 3, 1)
    assert scheduler.successor(holder) == (following if follows else None)


def test_an_overcommitted_job_waits_until_its_nodes_are_idle():
    scheduler = scheduler_with(a=2)
    add(scheduler, 1, 1)
    add(scheduler, 2, 9, overcommit=True)
    (first,) = scheduler.decide()
    scheduler.release(first.placement)
    assert [grant.placement for grant in scheduler.decide()] == [(("a", 9, 2),)]


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (Shape(7), ["needs 7 CPUs", "has 6 CPUs on 2 nodes", "-O"]),
        (Shape(3, nodes=3), ["on 3 nodes", "on 2 nodes"]),
        (Shape(1, cpus_per_task=5), ["5 for each task", "the largest has 4"]),
        (Shape(3, nodelist=("a",)), ["the listed nodes have 2 CPUs"]),
        (Shape(1, nodelist=("typo",)), ["no node named typo"]),
        (Shape(1, nodelist=("a", "typo")), ["no node named typo"]),
    ],
)
def test_a_job_that_can_never_run_is_told_why(shape, words):
    why = scheduler_with(a=2, b=4).why_never(shape) or ""
    assert [word for word in words if word not in why] == []


def test_a_job_is_not_refused_because_nodes_are_down_or_have_yet_to_join():
    scheduler = Scheduler()
    assert scheduler.why_never(Shape(4)) is None
    assert scheduler.explain(add(scheduler, 1, 4)).reason == "no_nodes"
    scheduler.set_node("a", 4, usable=False)
    assert scheduler.why_never(Shape(4)) is None


@pytest.mark.parametrize("seed", range(20))
def test_no_cpu_is_given_twice_and_all_come_back(seed):
    rng, cpus = random.Random(seed), {"a": 4, "b": 8, "c": 2}
    scheduler, up = scheduler_with(**cpus), dict.fromkeys(cpus, True)
    held, owed = [], Counter()

    def decide():
        for grant in scheduler.decide():
            assert all(up[share.node] for share in grant.placement)
            owed[grant.request.id] -= 1
            held.append(grant.placement)
        for node in cpus:
            used = sum(share.cpus for placement in held for share in placement if share.node == node)
            assert used == scheduler.used(node) <= cpus[node]

    for number in range(200):
        if (roll := rng.random()) < 0.3:
            owed[number], overcommit = rng.randint(1, 3), rng.random() < 0.2
            tasks = rng.randint(1, 20 if overcommit else 10)
            add(scheduler, number, tasks, owed[number], exclusive=rng.random() < 0.2, overcommit=overcommit)
        elif roll < 0.4:
            node = rng.choice("abc")
            up[node] = not up[node]
            scheduler.set_node(node, cpus[node], up[node])
        elif held:
            scheduler.release(held.pop(rng.randrange(len(held))))
        decide()
    for node in cpus:
        up[node] = True
        scheduler.set_node(node, cpus[node], usable=True)
    decide()
    while held:
        scheduler.release(held.pop())
        decide()
    assert set(owed.values()) == {0}
    assert scheduler.has_room_for(Shape(sum(cpus.values())))
