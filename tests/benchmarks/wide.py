"""Each kind of input at two sizes, through a gateway to RabbitMQ. Ten times as much should cost ten times as much."""

import argparse
import subprocess
from concurrent.futures import ThreadPoolExecutor

from benchmarks import devices, workloads
from benchmarks.light_agents import light_agents
from benchmarks.timing import cluster_on, command, scratch_and_broker, seconds
from support.broker import wait_until
from support.cluster import CPLANE

MOST_GROWTH = 13
IDS_A_COMMAND = 50_000


def cli(cluster, *words, env=None):
    return command((CPLANE, *words), {**cluster.gateway_env, **(env or {})})


def jobs(cluster, count):
    client, ids = cluster.client, []

    def on_all(verb, *flags):
        for start in range(0, count, IDS_A_COMMAND):
            words = [CPLANE, verb, *flags, *map(str, ids[start : start + IDS_A_COMMAND])]
            done = subprocess.run(words, env=cluster.gateway_env, capture_output=True, text=True)
            assert done.returncode == 0 or verb == "wait", done.stderr

    yield "Client.submit_many", lambda: ids.extend(client.submit_many([["true"]] * count, hold=True))
    yield "Client.jobs", client.jobs
    for words in (
        "jobs",
        "jobs --json",
        "jobs --name none",
        "status",
        "show 7",
        "events",
        "submit -H true",
        "run true",
    ):
        yield words, cli(cluster, *words.split())
    yield "Client.backup", lambda: client.backup(cluster.home / "backup")
    yield "cancel, all of them", lambda: on_all("cancel")
    yield "wait, all of them", lambda: on_all("wait")
    yield "Client.wait_many", lambda: client.wait_many(ids)
    for words in ("jobs --all", "jobs", "workload export"):
        yield f"{words}, once they have ended", cli(cluster, *words.split())


def elements(cluster, count):
    (cluster.home / "lines").write_text("".join(f"input-{number}.dat\n" for number in range(count)))
    yield "submit --each-line --wait", cli(cluster, "submit", "-W", "--each-line", cluster.home / "lines", "echo", "{}")
    for words in ("show 1", "show 1_500", "logs 1", "logs 1_500", "events", "workload export", "rerun 1"):
        yield words, cli(cluster, *words.split())
    yield "cancel", cli(cluster, "cancel", 2)


def output(cluster, megabytes):
    script = f"yes {'x' * 79} | head -c {megabytes}000000"
    yield "submit --wait", cli(cluster, "submit", "-W", "sh", "-c", script)
    yield "logs", cli(cluster, "logs", 1)
    yield "Client.logs", lambda: sum(len(each.data) for each in cluster.client.logs(1))
    yield "show", cli(cluster, "show", 1)
    yield "run", cli(cluster, "run", "sh", "-c", script)
    yield "run -l", cli(cluster, "run", "-l", "sh", "-c", script)
    yield "run, as input", command(("sh", "-c", f"{script} | {CPLANE} run wc -c"), cluster.gateway_env)


def environment(cluster, kilobytes):
    env = {f"VARIABLE_{number}": "v" * 85 for number in range(10 * kilobytes)}
    for words in ("run true", "run -n 32 true", "submit -W --array 1-200 true", "show 1", "jobs --all"):
        yield words, cli(cluster, *words.split(), env=env)
    client = cluster.client
    yield "200 jobs from the Client", lambda: client.wait_many(client.submit_many([["true"]] * 200, env=env))


def ranks(cluster, count):
    yield "run true", cli(cluster, "run", "-O", "-n", count, "true")
    yield "run echo", cli(cluster, "run", "-O", "-n", count, "echo", "hello")
    yield "show", cli(cluster, "show", 1)
    yield "logs", cli(cluster, "logs", 2)


def topology(cluster, count):
    made = []
    yield "Client, up", lambda: made.append(devices.simulated(cluster, cluster.home, count))
    for verb in ("configure", "start", "state", "stop", "reset", "down"):
        yield f"topo {verb}", cli(cluster, "topo", verb, made[0].name)


def trace(cluster, count):
    log = workloads.generated(cluster.home, count, 1000)
    yield "workload check", cli(cluster, "workload", "check", log)
    yield "workload simulate", cli(cluster, "workload", "simulate", log, "--policy", "easy")


def clients(cluster, count):
    def at_once(action):
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda _: action(), range(10 * count)))

    yield "10 `run true` each", lambda: at_once(cli(cluster, "run", "true"))
    yield "10 Client.run each", lambda: at_once(lambda: cluster.client.run(["true"]))


def nodes(cluster, count):
    with light_agents(cluster.broker, count, 1):
        wait_until(lambda: cluster.client.status().nodes == {"up": len(devices.NODES) + count}, "the nodes", 120)
        yield "Client.nodes", cluster.client.nodes
        yield "a job on all", cli(cluster, "submit", "-W", "-J", "quick", "-w", f"n[0-{count - 1}]", "true")
        for words in ("nodes", "status", "show 1", "drain n[10-99]"):
            yield words, cli(cluster, *words.split())


INPUTS = {
    jobs: (100_000, "jobs"),
    elements: (10_000, "elements of an array"),
    output: (1000, "MB of output"),
    environment: (1000, "kB of environment"),
    ranks: (2000, "ranks"),
    topology: (10_000, "devices"),
    trace: (1_000_000, "jobs in a trace"),
    clients: (50, "clients at once"),
    nodes: (1000, "nodes"),
}


def measure(folder, broker, scenario, size):
    names = [f"node-{name}" for name in devices.NODES] if scenario in (topology, nodes) else ["node"]
    with cluster_on(broker, folder, names) as cluster:
        return {name: seconds(action) for name, action in scenario(cluster, size)}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.wide", description=__doc__)
    parser.add_argument("inputs", nargs="*", help=f"of {', '.join(each.__name__ for each in INPUTS)} (default: all)")
    chosen = parser.parse_args().inputs
    with scratch_and_broker() as (folder, broker):
        for scenario, (size, unit) in INPUTS.items():
            if chosen and scenario.__name__ not in chosen:
                continue
            small, large = (measure(folder, broker, scenario, each) for each in (size // 10, size))
            print(f"{size // 10:,} and {size:,} {unit}, in seconds")
            for name, taken in large.items():
                growth = taken / small[name]
                note = "  GROWS TOO FAST" * (growth > MOST_GROWTH)
                print(f"  {name:<42}{small[name]:8.3f}{taken:8.3f}{growth:6.1f}x{note}", flush=True)


if __name__ == "__main__":
    main()
