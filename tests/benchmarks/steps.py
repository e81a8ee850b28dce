"""200 steps in a row inside one batch job, beside the same script under Slurm."""

import statistics
import sys

from benchmarks import peers
from benchmarks.timing import cluster_on, command, compare, scratch_and_broker
from support.cluster import CPLANE

STEPS, ROUNDS = 200, 3
SCRIPT = f"""#!/bin/bash -e
TIMEFORMAT=%R
time for _ in $(seq {STEPS}); do srun true; done
"""


def _seconds_inside(submit, env, folder, tasks):
    """By the script's own clock, so that neither the wait for the allocation nor that for its end counts."""
    command((*submit, "--wait", "-N", 1, "-n", tasks, "-o", folder / "seconds", folder / "steps.sh"), env)()
    return float((folder / "seconds").read_text())


def in_a_row(folder, broker, tasks=1):
    (folder / "steps.sh").write_text(SCRIPT)
    with cluster_on(None, folder) as embedded, cluster_on(broker, folder) as rabbit:
        ours = {"embedded": ([CPLANE, "batch"], embedded.env), "RabbitMQ": ([CPLANE, "batch"], rabbit.gateway_env)}
        rivals = {**ours, **({"Slurm": (["sbatch"], None)} if peers.has_slurm() else {})}
        times = {name: [] for name in rivals}
        for _ in range(ROUNDS):
            for name, (submit, env) in rivals.items():
                times[name].append(_seconds_inside(submit, env, folder, tasks))
                print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"{STEPS} steps of -n {tasks} in a row, s: median of {ROUNDS}, and the range")
    for name, each in times.items():
        print(f"  {name:<34}{medians[name]:10.2f}  {min(each):.2f} to {max(each):.2f}")
    for name in ours:
        compare(medians, name, "Slurm", 2)


if __name__ == "__main__":
    with scratch_and_broker() as (scratch, private_broker):
        in_a_row(scratch, private_broker, *map(int, sys.argv[1:]))
