"""A policy of one's own beside the cluster's: python examples/workload_policy.py examples/workload.json"""

import sys
from math import inf

from controlplane import load_workloads, simulate


def shortest_first(simulation):
    free = simulation.free
    for job in sorted(simulation.waiting, key=lambda job: job.estimate or inf):
        if job.size <= free:
            free -= job.size
            yield job


if __name__ == "__main__":
    workloads = load_workloads(*sys.argv[1:])
    for policy in ("fcfs", "easy", "fairshare", shortest_first):
        summary = simulate(workloads, policy).summary
        print(f"{summary.policy:<16}{summary.mean_waiting_time:12.2f} s of waiting, on average")
