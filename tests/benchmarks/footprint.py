"""What the cluster costs before it does any work: its first command, an idle node, and a thousand of them."""

import statistics
import tempfile
import time

import psutil

from benchmarks.light_agents import light_agents
from benchmarks.timing import cluster_on, judge, race, seconds
from support.broker import wait_until
from support.cluster import Cluster

IDLE_SECONDS = 20
LIGHT_AGENTS = 1000


def percent_of_a_core(*processes):
    def used():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(IDLE_SECONDS)
    return 100 * (used() - before) / IDLE_SECONDS


def first_command(folder, _):
    times = []
    for _ in range(7):
        with Cluster(tempfile.mkdtemp(dir=folder)) as cluster:
            times.append(seconds(lambda cluster=cluster: cluster.ok("run", "true")))
    print(f"`cplane run true` with no cluster and no history: from {min(times):.2f} to {max(times):.2f} s")
    judge("the median of 7", statistics.median(times), 0.7, " s")


def idle_node(folder, broker):
    with cluster_on(broker, folder) as cluster:
        cluster.client.run(["true"])
        both = psutil.Process(cluster.daemons["node"].pid), cluster.keeper("node")
        print("an idle agent with its keeper")
        judge("resident memory", sum(process.memory_info().rss for process in both) / 1e6, 70, " MB")
        judge("CPU", percent_of_a_core(*both), 0.5, "% of a core")


def many_nodes(folder, broker):
    with cluster_on(broker, folder, nodes=()) as cluster, light_agents(broker.url, LIGHT_AGENTS, 1):
        client = cluster.client
        wait_until(lambda: client.status().nodes == {"up": LIGHT_AGENTS}, "the nodes", 120)

        def job():
            assert client.wait(client.submit(["true"], nodes=LIGHT_AGENTS, name="quick")).state == "completed"

        medians = race(f"{LIGHT_AGENTS:,} light agents", {"a job on all, to its end": job}, 5)
        judge("that job", *medians.values(), 2, " s")
        judge("the idle manager", percent_of_a_core(psutil.Process(cluster.daemons["manager"].pid)), 10, "% of a core")
