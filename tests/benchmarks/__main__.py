"""Measures this project and each installed peer side by side, and says which targets are met."""

import argparse

from benchmarks import footprint, jobs, mpi, steps
from benchmarks.timing import scratch_and_broker

PARTS = {
    "tasks": jobs.tasks,
    "launch": jobs.launch,
    "latency": jobs.latency,
    "steps": steps.in_a_row,
    "mpi": mpi.programs,
    "output": jobs.output,
    "first": footprint.first_command,
    "idle": footprint.idle_node,
    "nodes": footprint.many_nodes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    with scratch_and_broker() as (folder, broker):
        for name in chosen:
            PARTS[name](folder, broker)
