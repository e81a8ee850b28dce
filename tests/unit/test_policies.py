import heapq
import random
from collections import Counter
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.scheduling.placement import Machine, Shape, Share
from controlplane.scheduling.scheduler import POLICIES, JobClass, Request, Scheduler

CLASSES = {"urgent": JobClass(priority=1), "spot": JobClass(preemptible=True), "heavy": JobClass(weight=300)}
NODES = {"a": Machine(4, 4096, 2, frozenset({"ib"})), "b": Machine(8, 4096), "c": Machine(2, 1024, 1)}

seeded = settings(max_examples=60, derandomize=True, deadline=None)
seeds = st.integers(0, 2**32)


class Cluster:
    """Runs the scheduler in virtual time."""

    def __init__(self, policy, nodes):
        self.scheduler, self.now = Scheduler(policy, CLASSES), 0
        self.ends, self.runs, self.starts, self.cpu_time = [], {}, {}, Counter()
        self.ids, self.ties = count(), count()
        for node, machine in nodes.items():
            self.scheduler.set_node(node, machine, usable=True)

    def submit(self, shape, run, limit=None, owner="alice", job_class="normal", times=1):
        request = Request(next(self.ids), owner, shape, limit, job_class)
        self.runs[request.id] = run
        self.scheduler.add(request, times)
        return request

    def decide(self):
        for holding in self.scheduler.decide(self.now):
            self.starts.setdefault(holding.request.id, self.now)
            heapq.heappush(self.ends, (self.now + self.runs[holding.request.id], next(self.ties), holding))

    def tick(self, seconds=1):
        for _ in range(seconds):
            self.decide()
            for _, _, holding in self.ends:
                self.cpu_time[holding.request.owner] += sum(share.cpus for share in holding.placement)
            self.now += 1
            while self.ends and self.ends[0][0] <= self.now:
                self.scheduler.release(heapq.heappop(self.ends)[2])


def any_shape(rng):
    tasks = rng.choice([1, 1, 2, 3, rng.randint(1, 14)])
    options = {
        "cpus_per_task": 2,
        "nodes": rng.randint(1, min(tasks, 3)),
        "tasks_per_node": rng.randint(1, 4),
        "nodelist": tuple(rng.sample("abc", 2)),
        "exclusive": True,
        "overcommit": True,
        "memory_per_task": 512,
        "memory_per_node": 1024,
        "constraint": (frozenset({"ib"}),),
        rng.choice(["gpus", "gpus_per_node", "gpus_per_task"]): rng.randint(1, 2),
    }
    return Shape(tasks, **{name: value for name, value in options.items() if rng.random() < 0.15})


@pytest.mark.parametrize("policy", POLICIES)
@seeded
@given(seeds)
def test_nothing_is_given_twice_all_comes_back_and_every_feasible_job_starts(policy, seed):
    rng, scheduler = random.Random(seed), Cluster(policy, NODES).scheduler
    up, held, owed, requests, preempted = dict.fromkeys(NODES, True), [], Counter(), {}, set()

    def decide(now):
        for holding in scheduler.decide(now):
            assert all(up[share.node] for share in holding.placement)
            assert sum(share.tasks for share in holding.placement) == holding.request.shape.tasks
            owed[holding.request.id] -= 1
            held.append(holding)
        for node, machine in NODES.items():
            shares = [share for holding in held for share in holding.placement if share.node == node]
            used = Share(node, *(sum(share[field] for share in shares) for field in range(1, 5)))
            assert used == scheduler.used(node)
            assert used.cpus <= machine.cpus and used.memory <= machine.memory and used.gpus <= machine.gpus

    for now in range(120):
        roll = rng.random()
        if roll < 0.4 and not scheduler.why_never(shape := any_shape(rng)):
            limit, job_class = rng.choice([None, 5, 50]), rng.choice(["normal", "spot", *CLASSES])
            requests[now], owed[now] = Request(now, rng.choice("xyz"), shape, limit, job_class), rng.randint(1, 3)
            scheduler.add(requests[now], owed[now])
        elif roll < 0.47:
            node = rng.choice("abc")
            up[node] = not up[node]
            scheduler.set_node(node, NODES[node], up[node])
        elif roll < 0.52 and (waiting := list(+owed)):
            owed[cancelled := rng.choice(waiting)] = 0
            scheduler.remove(cancelled)
        elif held and (following := scheduler.successor(holding := rng.choice(held), now)):
            owed[following.id] -= 1
            scheduler.renew(holding, following, now)
        elif held:
            scheduler.release(held.pop(rng.randrange(len(held))))
        decide(now)
        for victim in scheduler.victims(now):
            assert victim in held and victim not in preempted and victim.request.job_class == "spot"
            preempted.add(victim)
        for number in list(+owed)[-1:]:
            assert scheduler.explain(requests[number]).message
            assert (scheduler.expected_start(requests[number], now) or now) >= now
    for node, machine in NODES.items():
        up[node] = True
        scheduler.set_node(node, machine, usable=True)
    decide(120)
    while held:
        scheduler.release(held.pop())
        decide(120)
    assert not any(owed.values())
    assert scheduler.has_room_for(Shape(14))


@pytest.mark.parametrize("plain", [True, False])
@seeded
@given(seeds)
def test_easy_never_delays_the_blocked_head_past_its_reservation(plain, seed):
    rng, cluster = random.Random(seed), Cluster("easy", NODES)
    waiting, promised = [], {}
    while cluster.now < 40 or waiting:
        shape = Shape(rng.choice([1, 2, rng.randint(1, 14)])) if plain else any_shape(rng)
        if cluster.now < 40 and not cluster.scheduler.why_never(shape):
            run = rng.randint(1, 9)
            waiting.append(cluster.submit(shape, run, limit=run + rng.choice([0, 0, 7])))
        cluster.decide()
        if waiting := [request for request in waiting if request.id not in cluster.starts]:
            head = waiting[0]
            promised.setdefault(head.id, cluster.scheduler.expected_start(head, cluster.now))
        cluster.tick()
    assert {number for number, time in promised.items() if cluster.starts[number] > time} == set()


@pytest.mark.parametrize("policy", ["easy", "fairshare"])
@pytest.mark.parametrize("memory", [0, 1])
def test_a_job_passes_the_head_if_it_ends_in_time_or_fits_in_the_spare(policy, memory):
    cluster = Cluster(policy, {"a": Machine(10, 100)})
    jobs = [(6, 10), (8, 10), (3, 11), (2, None), (1, 11), (2, 10)]
    for tasks, limit in jobs:
        cluster.submit(Shape(tasks, memory_per_task=memory), 10, limit)
    cluster.tick(11)
    assert [cluster.starts[number] for number in (0, 1, 3, 5)] == [0, 10, 0, 0]
    assert cluster.starts.get(2, 10) == cluster.starts.get(4, 10) == 10


@pytest.mark.parametrize("policy", ["easy", "fairshare"])
def test_jobs_with_limits_use_the_cluster_while_the_head_waits_for_one_without(policy):
    cluster = Cluster(policy, {"a": Machine(4)})
    cluster.submit(Shape(1), 100)
    cluster.submit(Shape(4), 1)
    endless, limited = cluster.submit(Shape(1), 1), cluster.submit(Shape(1), 1, limit=5)
    cluster.tick(3)
    assert (endless.id in cluster.starts, limited.id in cluster.starts) == (False, True)


@pytest.mark.parametrize("policy", POLICIES)
@seeded
@given(seeds, st.sampled_from([[None], [9], [None, 9]]), st.integers(8, 14), st.integers(0, 1))
def test_a_wide_job_never_starves(policy, seed, limits, width, memory):
    rng, cluster = random.Random(seed), Cluster(policy, NODES)
    for now in range(60):
        if now == 5:
            wide = cluster.submit(Shape(width, memory_per_task=memory), 1, owner="wide")
        for _ in range(4):
            cluster.submit(Shape(1), rng.randint(2, 9), rng.choice(limits), owner=rng.choice("xyz"))
        cluster.tick()
    assert wide.id in cluster.starts


@pytest.mark.parametrize("job_class", ["normal", "heavy"])
def test_a_wide_job_of_a_user_who_holds_much_gets_its_turn(job_class):
    cluster = Cluster("fairshare", {"a": Machine(10)})
    cluster.submit(Shape(6), 10_000)
    cluster.submit(Shape(1), 2, owner="bob", job_class=job_class, times=10_000)
    cluster.tick()
    wide = cluster.submit(Shape(4), 5)
    cluster.tick(20)
    assert wide.id in cluster.starts


@pytest.mark.parametrize(
    ("cpus", "alice_runs", "bob_runs", "bob_class", "bob_share"),
    [
        (10, 3, 3, "normal", 0.5),
        (10, 50, 1, "normal", 0.5),
        (1, 1, 1, "normal", 0.5),
        (3, 2, 2, "normal", 0.5),
        (12, 20, 3, "heavy", 0.75),
        (1, 1, 1, "heavy", 0.75),
    ],
)
def test_users_with_unequal_queues_get_their_shares(cpus, alice_runs, bob_runs, bob_class, bob_share):
    cluster = Cluster("fairshare", {"a": Machine(cpus)})
    for _ in range(20):
        cluster.submit(Shape(1), alice_runs, times=5000)
    cluster.tick()
    cluster.submit(Shape(1), bob_runs, owner="bob", job_class=bob_class, times=5000)
    cluster.tick(alice_runs)
    cluster.cpu_time.clear()
    cluster.tick(400)
    assert cluster.cpu_time["bob"] / cluster.cpu_time.total() == pytest.approx(bob_share, rel=0.05)


def test_shares_are_of_the_resource_that_each_user_holds_most_of():
    cluster = Cluster("fairshare", {"a": Machine(9, 18)})
    cluster.submit(Shape(1, memory_per_task=4), 9, times=9)
    cluster.submit(Shape(3, memory_per_node=1), 9, owner="bob", times=9)
    cluster.tick()
    assert cluster.cpu_time == {"alice": 3, "bob": 6}


MIXED = {"gpu": Machine(1, 0, 1), "plain": Machine(4), "reserved": Machine(1, reservation="r")}


@pytest.mark.parametrize("policy", ["easy", "fairshare"])
@pytest.mark.parametrize("limit", [None, 9])
@pytest.mark.parametrize("elsewhere", [Shape(1, gpus=1), Shape(1, reservation="r")])
def test_a_queue_for_other_nodes_does_not_let_a_wide_job_starve(policy, limit, elsewhere):
    cluster = Cluster(policy, MIXED)
    cluster.submit(elsewhere, 10_000, times=2)
    cluster.tick()
    for now in range(40):
        if now == 5:
            wide = cluster.submit(Shape(4), 1, limit, owner="bob")
        cluster.submit(Shape(1), 3 + now % 3, limit, owner="carol")
        cluster.tick()
    assert wide.id in cluster.starts


def test_a_queue_for_other_nodes_does_not_keep_work_from_being_preempted():
    scheduler = Scheduler("fairshare", {"idle": JobClass(20, preemptible=True)})
    for node, machine in MIXED.items():
        scheduler.set_node(node, machine, usable=True)
    for number, owner in enumerate(("alice", "carol")):
        scheduler.add(Request(number, owner, Shape(1, gpus=1)))
    scheduler.add(Request(2, "dave", Shape(1), job_class="idle"), 100)
    assert len(scheduler.decide(0)) == 5
    scheduler.add(Request(3, "bob", Shape(1)))
    assert scheduler.decide(1) == []
    (victim,) = scheduler.victims(1)
    scheduler.release(victim)
    assert ([holding.request.id for holding in scheduler.decide(2)], scheduler.victims(2)) == ([3], [])
