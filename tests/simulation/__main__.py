"""`python -m simulation SEED` tells one seed's story, and `python -m simulation FIRST COUNT` runs many."""

import sys
from collections import Counter

from simulation.world import Broken, simulate


def tell(seed):
    story = []
    try:
        simulate(seed, story, validate=True)
    finally:
        print("\n".join(story))


def sweep(first, count):
    faults, failures = Counter(), 0
    for seed in range(first, first + count):
        try:
            faults += simulate(seed).tally
        except Broken as broken:
            failures += 1
            print(f"seed {seed}: {broken}", flush=True)
    print(f"{count - failures:,} of {count:,} seeds passed; faults: {dict(faults)}")
    return bool(failures)


numbers = [*map(int, sys.argv[1:])]
sys.exit(sweep(*numbers) if numbers[1:] else tell(*numbers))
