import pytest

from controlplane.scheduling.placement import Machine, Shape, Share
from controlplane.scheduling.scheduler import JobClass, Request, Scheduler

CLASSES = {
    "urgent": JobClass(priority=1),
    "spot": JobClass(preemptible=True),
    "heavy": JobClass(weight=300),
}


def scheduler_with(policy="fcfs", **nodes):
    scheduler = Scheduler(policy, CLASSES)
    for node, cpus in nodes.items():
        scheduler.set_node(node, Machine(cpus) if isinstance(cpus, int) else cpus, usable=True)
    return scheduler


def add(scheduler, number, tasks, count=1, owner="alice", limit=None, job_class="normal", **shape):
    request = Request(number, owner, Shape(tasks, **shape), limit, job_class)
    scheduler.add(request, count)
    return request


def granted(scheduler):
    return [grant.request.id for grant in scheduler.decide(0)]


def test_a_later_job_never_passes_one_that_waits_for_cpus():
    scheduler = scheduler_with(a=4)
    _, wide, narrow = add(scheduler, 1, 3), add(scheduler, 2, 2), add(scheduler, 3, 1)
    (first,) = scheduler.decide(0)
    assert [scheduler.explain(each).reason for each in (wide, narrow)] == ["resources", "priority"]
    scheduler.release(first)
    assert granted(scheduler) == [2, 3]


def test_a_job_that_needs_a_node_that_is_down_holds_nobody_up_and_keeps_its_place():
    scheduler = scheduler_with(a=2)
    scheduler.set_node("b", Machine(4), usable=False)
    wide = add(scheduler, 1, 4)
    add(scheduler, 2, 1, count=10)
    assert granted(scheduler) == [2, 2]
    assert scheduler.explain(wide).reason == "nodes_down"
    scheduler.set_node("b", Machine(4), usable=True)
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
    add(scheduler, 1, 1, count=2)
    holder, _ = scheduler.decide(0)
    following = add(scheduler, 2, tasks, owner=owner)
    add(scheduler, 3, 1)
    assert scheduler.successor(holder, 0) == (following if follows else None)


def test_an_overcommitted_job_waits_until_its_nodes_are_idle():
    scheduler = scheduler_with(a=2)
    add(scheduler, 1, 1)
    add(scheduler, 2, 9, overcommit=True)
    (first,) = scheduler.decide(0)
    scheduler.release(first)
    assert [grant.placement for grant in scheduler.decide(0)] == [(Share("a", 9, 2),)]


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (Shape(7), ["needs 7 CPUs", "has 6 CPUs on 2 nodes", "-O"]),
        (Shape(3, nodes=3), ["on 3 nodes", "on 2 nodes"]),
        (Shape(1, cpus_per_task=5), ["5 for each task", "at most 4 CPUs on one"]),
        (Shape(1, memory_per_node=512), ["512 MiB on each node", "0 MiB on 2 nodes"]),
        (Shape(1, gpus=1), ["with 1 GPU", "0 GPUs on 2 nodes"]),
        (Shape(1, constraint=(frozenset("xy"), frozenset("z"))), ["labelled x|y&z", "labels: none"]),
        (Shape(1, reservation="course"), ["reservation course has no nodes"]),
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
    scheduler.set_node("a", Machine(4), usable=False)
    assert scheduler.why_never(Shape(4)) is None


def test_a_reserved_node_serves_only_its_reservation_but_refuses_nobody():
    scheduler = scheduler_with(a=Machine(4, reservation="course"), b=1)
    outsider = add(scheduler, 1, 2)
    add(scheduler, 2, 2, reservation="course")
    assert granted(scheduler) == [2]
    assert scheduler.why_never(outsider.shape) is None
    assert scheduler.explain(outsider).reason == "nodes_down"
    assert scheduler.free_cpus() == {"b": 1}


def test_a_holding_may_be_recovered_before_its_node_joins():
    scheduler = Scheduler()
    holding = scheduler.hold(Request(1, "alice", Shape(2)), (Share("a", 2, 2, 512, 1),), 0)
    scheduler.set_node("a", Machine(4, 1024, 1), usable=True)
    waiting = add(scheduler, 2, 1, gpus=1)
    assert granted(scheduler) == []
    assert scheduler.explain(waiting) == ("resources", "it needs 1 CPU, with 1 GPU; free now: 2 CPUs, 0 GPUs on 1 node")
    scheduler.release(holding)
    assert granted(scheduler) == [2]


def test_a_wait_for_another_user_or_class_gives_the_shares_or_priorities():
    scheduler = scheduler_with("fairshare", a=4)
    alice = add(scheduler, 1, 1, count=9)
    scheduler.decide(0)
    bob = add(scheduler, 2, 1, owner="bob")
    reason, message = scheduler.explain(alice)
    assert (reason, "alice holds 100% of the cluster and bob holds 0%" in message) == ("fair_share", True)
    assert scheduler.explain(bob).reason == "resources"
    add(scheduler, 3, 1, job_class="urgent")
    reason, message = scheduler.explain(bob)
    assert (reason, "priority 1, before normal at 10" in message) == ("priority", True)


@pytest.mark.parametrize("policy", ["fcfs", "easy", "fairshare"])
def test_a_start_is_expected_only_as_far_as_time_limits_tell(policy):
    scheduler = scheduler_with(policy, a=2)
    requests = [add(scheduler, number, 2, limit=limit) for number, limit in enumerate([100, 50, None, 10])]
    scheduler.decide(0)
    assert [scheduler.expected_start(each, 5) for each in requests[1:]] == [100, 150, None]


def test_a_renewed_slot_ends_by_its_new_limit():
    scheduler = scheduler_with("easy", a=1)
    add(scheduler, 1, 1, count=2, limit=10)
    (holding,) = scheduler.decide(0)
    scheduler.renew(holding, scheduler.successor(holding, 7), 7)
    assert scheduler.expected_start(add(scheduler, 2, 1), 8) == 17


def test_a_slot_is_kept_at_equal_shares_and_given_up_to_a_user_who_has_less():
    scheduler = scheduler_with("fairshare", a=2)
    alice = add(scheduler, 1, 1, count=9)
    first, second = scheduler.decide(0)
    add(scheduler, 2, 1, count=9, owner="bob")
    assert scheduler.successor(first, 1) is None
    scheduler.release(first)
    assert granted(scheduler) == [2]
    assert scheduler.successor(second, 1) == alice


def fill(scheduler, classes):
    """One job of one CPU for each class named, started a second apart."""
    held = []
    for number, job_class in enumerate(classes):
        add(scheduler, number, 1, job_class=job_class)
        held += scheduler.decide(number)
    return held


def test_preemption_takes_the_least_invested_once_and_the_room_goes_to_the_claimant():
    scheduler = scheduler_with("fairshare", a=4)
    held = fill(scheduler, ["spot", "spot", "spot", "normal"])
    add(scheduler, 9, 2, owner="bob", job_class="urgent")
    assert scheduler.victims(10) == [held[2], held[1]]
    assert scheduler.victims(11) == []
    for victim, expected in [(held[2], []), (held[1], [9])]:
        scheduler.release(victim)
        scheduler.add(victim.request._replace(time_limit=1))
        assert [holding.request.id for holding in scheduler.decide(12)] == expected
        assert scheduler.victims(12) == []


@pytest.mark.parametrize(("policy", "tasks"), [("fairshare", 2), ("easy", 1), ("fcfs", 1)])
def test_nothing_is_preempted_in_vain_or_under_another_policy(policy, tasks):
    scheduler = scheduler_with(policy, a=2)
    fill(scheduler, ["spot", "normal"])
    add(scheduler, 9, tasks, job_class="urgent")
    assert scheduler.victims(10) == []


def test_preemption_spares_jobs_on_nodes_that_do_not_help():
    scheduler = scheduler_with("fairshare", a=2, b=1)
    held = fill(scheduler, ["spot"] * 3)
    add(scheduler, 9, 1, cpus_per_task=2, job_class="urgent")
    assert set(scheduler.victims(10)) == {holding for holding in held if holding.placement[0].node == "a"}


@pytest.mark.parametrize(
    ("cpus", "job_class", "taken"), [(8, "spot", 4), (5, "spot", 2), (1, "spot", 0), (8, "heavy", 6)]
)
def test_preemption_stops_at_the_fair_share_and_is_never_reversed(cpus, job_class, taken):
    scheduler = scheduler_with("fairshare", a=cpus)
    fill(scheduler, ["spot"] * cpus)
    add(scheduler, 99, 1, count=50, owner="bob", job_class=job_class)
    victims = scheduler.victims(10)
    for victim in victims:
        scheduler.release(victim)
        scheduler.add(victim.request)
    assert (len(victims), granted(scheduler)) == (taken, [99] * taken)
    assert scheduler.victims(11) == []


def test_an_unknown_policy_or_a_weight_of_zero_is_refused():
    with pytest.raises(ValueError, match="choose from fcfs, easy, fairshare"):
        Scheduler("lottery")
    with pytest.raises(ValueError, match="class idle"):
        Scheduler(classes={"idle": JobClass(weight=0)})
