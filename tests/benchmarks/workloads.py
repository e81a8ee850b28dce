"""Simulation speed, and how well it predicts a cluster: python -m benchmarks.workloads [--live] [LOG.swf...]"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import scratch_and_broker
from controlplane import load_workloads, simulate
from controlplane.scheduling.scheduler import POLICIES
from support.cluster import CPLANE, Cluster
from support.workloads import delay, document, job, saved

ROUNDS = 3


def cpu_seconds(action):
    began = time.process_time()
    action()
    return time.process_time() - began


def whole_command(*words):
    """CPU seconds, real seconds and peak MiB, of the best round."""
    rounds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        process = subprocess.Popen([CPLANE, "workload", *map(str, words)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        rounds.append((usage.ru_utime + usage.ru_stime, time.perf_counter() - began, usage.ru_maxrss / 1024))
    return "{:.2f} s of CPU, {:.2f} s, {:.0f} MiB".format(*map(min, zip(*rounds, strict=True)))


def speed(title, path, out, policies):
    print(title)
    print(f"  command, easy     {whole_command('simulate', path, '--policy', 'easy')}")
    print(f"  with --out        {whole_command('simulate', path, '--policy', 'easy', '--out', out)}")
    # In a process of its own, or the next command's peak would start from this one's.
    subprocess.run([sys.executable, "-m", __spec__.name, "--rates", path, *policies], check=True)


def rates(path, *policies):
    workloads = load_workloads(path)
    for policy in policies:
        best = min(cpu_seconds(lambda policy=policy: simulate(workloads, policy).summary) for _ in range(ROUNDS))
        print(f"  simulate, {policy:<10}{len(workloads) / best:8,.0f} jobs/s")


def generated(folder, jobs, nodes):
    code = f"from support.workloads import synthetic_swf; print(synthetic_swf({jobs}, {nodes}))"
    with open(folder / "log.swf", "w") as file:
        subprocess.run([sys.executable, "-c", code], stdout=file, check=True)
    return folder / "log.swf"


def round_trip(policy, seed):
    """200 jobs on 16 CPUs, offered at nine tenths of what those can do."""
    rng, now, jobs, profiles = random.Random(seed), 0.0, [], {}
    for number in range(200):
        now += rng.expovariate(1 / 0.125)
        profiles[str(number)] = delay(rng.uniform(0.2, 0.8))
        jobs.append(job(number, str(number), now, rng.choice([1, 2, 4, 8]), walltime=rng.uniform(1.5, 3)))
    with scratch_and_broker() as (folder, broker), Cluster(folder / "home", broker.url) as cluster:
        cluster.start_manager("--policy", policy)
        for node in ("n1", "n2"):
            cluster.start_agent(node, cpus=8)
        cluster.wait_for_nodes("n1", "n2")
        original = saved(folder, document(jobs, 16, **profiles))
        live = cluster.json("workload", "replay", original)
        exported = json.loads(cluster.ok("workload", "export"))
        recorded = {each["id"]: each["recorded_start"] for each in exported["jobs"]}
        ran = simulate(load_workloads(saved(folder, exported, "export.json"))).ran
        foreseen = simulate(load_workloads(original), policy).summary.mean_waiting_time
    errors = sorted(1000 * abs(each.started - recorded[each.job.id]) for each in ran)
    print(
        f"{policy}, {len(errors)} jobs: starts differ by {statistics.median(errors):.3f} ms (median), "
        f"{errors[189]:.3f} (95%), {errors[-1]:.3f} (most); mean wait {live['mean_waiting_time']:.3f} s live, "
        f"{foreseen:.3f} s simulated from the original"
    )


def main(words):
    if words[:1] == ["--rates"]:
        rates(*words[1:])
    elif words[:1] == ["--live"]:
        for seed, policy in enumerate(POLICIES):
            round_trip(policy, seed)
    else:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for path in words:
                speed(path, path, folder, POLICIES)
            for jobs, nodes in ((30_000, 100), (30_000, 100_000), (300_000, 100_000)):
                speed(f"{jobs:,} jobs on {nodes:,} nodes", generated(folder, jobs, nodes), folder, ["easy"])


if __name__ == "__main__":
    main(sys.argv[1:])
