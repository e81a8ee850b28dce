"""The scheduler alone, with 100,000 requests pending on 1,000 full nodes: python -m benchmarks.scheduler"""

import random
import statistics
from itertools import count

from benchmarks.timing import seconds
from controlplane.scheduling.placement import Machine, Shape, Share
from controlplane.scheduling.scheduler import POLICIES, JobClass, Request, Scheduler

CLASSES = {"normal": JobClass(), "low": JobClass(weight=50, preemptible=True)}


def requests(rng):
    for number in count():
        shape = Shape(
            rng.choice([1, 1, 1, 2, 4, 8, rng.randint(1, 200)]),
            memory_per_task=256 * rng.randint(0, 12),
            gpus=rng.choice([0] * 9 + [2]),
        )
        limit = rng.choice([None, 600, 3600, rng.randint(60, 86400)])
        yield Request(number, f"user{rng.randrange(500)}", shape, limit, rng.choice(list(CLASSES)))


def report(name, times):
    times = sorted(1000 * each for each in times)
    print(f"  {name:<24} median {statistics.median(times):8.4f} ms   99% {times[len(times) * 99 // 100]:8.4f} ms")


def crowded(policy, tasks_on_a_node):
    rng, scheduler = random.Random(1), Scheduler(policy, CLASSES)
    source, held = requests(rng), []
    for node in range(1000):
        name = f"n{node}"
        scheduler.set_node(name, Machine(16, 65536, 4 * (node % 2)), usable=True)
        for _ in range(tasks_on_a_node):
            request = next(source)._replace(shape=Shape(1, memory_per_task=65536 // tasks_on_a_node))
            share = Share(name, 1, 1, request.shape.memory_per_task)
            held.append(scheduler.hold(request, (share,), -rng.random() * 50))
    pending = [next(source) for _ in range(100_000)]
    for request in pending:
        scheduler.add(request)
    held += scheduler.decide(0)

    def add():
        scheduler.add(next(source))
        held.extend(scheduler.decide(1))

    def release():
        scheduler.release(held.pop(rng.randrange(len(held))))
        held.extend(scheduler.decide(1))

    print(f"{policy}: {len(held)} running, {sum(scheduler.free_cpus().values())} CPUs free")
    report("nothing changed", [seconds(lambda: scheduler.decide(1)) for _ in range(500)])
    report("add and decide", [seconds(add) for _ in range(500)])
    report("release and decide", [seconds(release) for _ in range(500)])
    report("successor", [seconds(lambda: scheduler.successor(rng.choice(held), 1)) for _ in range(500)])
    report("victims after a change", [seconds(lambda: scheduler.victims(1)) for _ in range(20) if not release()])
    report("explain", [seconds(lambda: scheduler.explain(rng.choice(pending))) for _ in range(1000)])
    report(
        "expected start", [seconds(lambda: scheduler.expected_start(rng.choice(pending[:200]), 1)) for _ in range(9)]
    )


if __name__ == "__main__":
    for each in POLICIES:
        crowded(each, 16)
    crowded("fairshare", 8)  # The memory is full, and half of the CPUs are free.
