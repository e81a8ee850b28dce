"""A busy manager: many nodes, a long queue, a huge array and a long history. The nodes run nothing."""

import statistics

import psutil

from benchmarks.light_agents import light_agents
from benchmarks.timing import command, race, scratch_and_broker, seconds
from support.broker import wait_until
from support.cluster import CPLANE, Cluster

NODES, CPUS, PENDING, HISTORY = 1000, 4, 100_000, 10_000


def manager_mb(cluster):
    return psutil.Process(cluster.daemons["manager"].pid).memory_info().rss / 1e6


def history(cluster):
    for batch in range(1, 11):
        for _ in range(HISTORY // 1000):
            cluster.client.wait_many(cluster.client.submit_many([["true"]] * 1000, name="quick"))
        if batch in (1, 10):
            print(f"manager's memory with {batch * HISTORY:,} jobs in the history: {manager_mb(cluster):.0f} MB")


def queue(cluster):
    client = cluster.client
    client.submit(["true"], array=range(NODES), cpus_per_task=CPUS, time="2h")
    before = manager_mb(cluster)
    taken = seconds(lambda: client.submit(["true"], array=range(1_000_000)))
    print(f"an array of 1,000,000: accepted in {1000 * taken:.1f} ms, and adds {manager_mb(cluster) - before:.1f} MB")
    for shape in range(100):
        client.submit_many([["true"]] * (PENDING // 100), ntasks=1 + shape % 7, mem=256 * (shape % 5), time=60 + shape)
    print(f"with {client.status().jobs} on {NODES:,} nodes, the manager has {manager_mb(cluster):.0f} MB")
    times = sorted(seconds(lambda: client.submit(["true"], time="1m")) for _ in range(300))
    print(f"submit: median {1000 * statistics.median(times):.1f} ms, 99% within {1000 * times[296]:.1f} ms")
    last, gateway = client.submit(["true"]), {**cluster.env, "CPLANE_BROKER": f"unix:{cluster.home}/gateway.sock"}
    first_page = ("sh", "-c", f"{CPLANE} jobs | head -50")
    rivals = {
        "first page, Client": lambda: next(client.iter_jobs()),
        "first page, CLI, gateway": command(first_page, gateway),
        "first page, CLI, RabbitMQ": command(first_page, cluster.env),
        "show of the last job, Client": lambda: client.show(last),
        "status, Client": client.status,
    }
    race("queries", rivals, 7)
    print(f"the whole list, CLI: {seconds(command((CPLANE, 'jobs'), gateway)):.1f} s")
    cluster.kill("manager")
    restart = seconds(lambda: (cluster.start_manager("--socket", cluster.home / "gateway.sock"), client.status()))
    print(f"from starting the manager again to its first answer: {restart:.2f} s")


def main():
    with scratch_and_broker() as (folder, broker), Cluster(folder / "home", broker.url) as cluster:
        cluster.start_manager("--socket", cluster.home / "gateway.sock")
        cluster.client.status()
        try:
            with light_agents(broker.url, NODES, CPUS):
                wait_until(lambda: cluster.client.status().nodes == {"up": NODES}, "the nodes", 120)
                history(cluster)
                queue(cluster)
        finally:
            cluster.kill("manager")


if __name__ == "__main__":
    main()
