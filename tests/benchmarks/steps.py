"""200 steps in a row inside one batch job, beside the same script under Slurm if `sbatch` works."""

import statistics
import sys

from benchmarks.timing import command, scratch_and_broker, works
from support.cluster import CPLANE, running_cluster

STEPS = 200
ROUNDS = 3
SCRIPT = f"""#!/bin/bash -e
TIMEFORMAT=%R
time for _ in $(seq {STEPS}); do srun true; done
"""


def seconds_inside(submit, env, folder, tasks):
    """By the script's own clock, so the wait for the allocation does not count."""
    output = folder / "seconds"
    command((*submit, "--wait", "-N", 1, "-n", tasks, "-o", output, folder / "steps.sh"), env)()
    return float(output.read_text())


def main(widths):
    with (
        scratch_and_broker() as (folder, broker),
        running_cluster(folder / "embedded", None, ["node"]) as embedded,
        running_cluster(folder / "rabbit", broker.url, ["node"]) as rabbit,
    ):
        (folder / "steps.sh").write_text(SCRIPT)
        rivals = {"Slurm": (["sbatch"], None)} if works("srun", "-I5", "true") else {}
        rivals["srun, embedded"] = ([CPLANE, "batch"], embedded.env)
        rivals["srun, RabbitMQ"] = ([CPLANE, "batch"], rabbit.env)
        for tasks in widths:
            times = {name: [] for name in rivals}
            for _ in range(ROUNDS):
                for name, (submit, env) in rivals.items():
                    times[name].append(seconds_inside(submit, env, folder, tasks))
            print(f"{STEPS} steps of {tasks} tasks")
            first = statistics.median(next(iter(times.values())))
            for name, each in times.items():
                median = statistics.median(each)
                print(
                    f"  {name:<16} {median:6.2f} s ({min(each):.2f} to {max(each):.2f})  {median / first:5.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [1, 4])
