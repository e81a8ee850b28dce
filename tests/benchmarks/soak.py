"""A steady load with a random fault every 20 s. It fails if a task is lost or repeated, or if anything grows."""

import argparse
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

from controlplane_schemas import routes
from support.broker import PrivateBroker, wait_until
from support.ledger import Ledger
from support.load import Load, Riders
from support.rig import MANAGERS, Rig

NODES = ("node1", "node2", "node3")
PLAIN_NODES = NODES[:2]
"""A task that may not be retried is lost with its keeper, as promised. So only the other node's keeper is killed."""
FAULT_EVERY_SECONDS = 20
MEMORY_SLACK = 1.1
MEMORY_SLACK_MIB = 4
COUNT_SLACK = 4


class Faults:
    """Each returns once it is over. The first node's agent and keeper last the whole run."""

    KILLS = ("kill_leader", "stop_leader", "kill_standby", "kill_agent", "kill_keeper")
    OTHERS = ("freeze_leader", "freeze_standby", "freeze_agent", "kill_broker", "wipe_broker", "alarm")

    def __init__(self, rig, broker, chance):
        self._rig, self._broker, self._chance = rig, broker, chance
        self._decks = {}

    def draw(self, names):
        """As from a shuffled deck, so that every kind has its turn."""
        self._decks[names] = self._decks.get(names) or self._chance.sample(names, len(names))
        return self._decks[names].pop()

    def _restart(self, name, end):
        end(name)
        time.sleep(self._chance.uniform(0, 5))
        self._rig.revive(name)

    def _freeze(self, name):
        with self._rig.frozen(name):
            time.sleep(self._chance.uniform(3, 12))

    def kill_leader(self):
        self._restart(self._rig.leader, self._rig.kill)

    def stop_leader(self):
        self._restart(self._rig.leader, self._rig.stop)

    def kill_standby(self):
        self._restart(self._rig.standby, self._rig.kill)

    def kill_agent(self):
        self._restart(self._chance.choice(NODES[1:]), self._rig.kill)

    def kill_keeper(self):
        self._rig.keeper(NODES[-1]).kill()

    def freeze_leader(self):
        self._freeze(self._rig.leader)

    def freeze_standby(self):
        self._freeze(self._rig.standby)

    def freeze_agent(self):
        self._freeze(self._chance.choice(NODES))

    def kill_broker(self):
        self._broker.kill()
        self._broker.start()

    def wipe_broker(self):
        self._broker.wipe()
        self._broker.start()

    def alarm(self):
        with self._broker.alarm(self._chance.choice(("disk", "memory"))):
            time.sleep(self._chance.uniform(2, 8))


def usage(rig, broker):
    """The least of a few samples, since work in flight comes and goes."""
    processes = {name: psutil.Process(daemon.pid) for name, daemon in rig.daemons.items()}
    processes.update({f"{node}'s keeper": rig.keeper(node) for node in NODES})
    samples = []
    for _ in range(3):
        queues = [row["messages"] for name, row in broker.queues("messages").items() if name != routes.JOURNAL]
        samples.append({("broker", "queues"): len(queues), ("broker", "messages"): sum(queues)})
        for name, process in processes.items():
            samples[-1].update({(name, "MiB"): process.memory_info().rss / 2**20, (name, "files"): process.num_fds()})
    return {key: min(sample[key] for sample in samples) for key in samples[0]}


def growth(before, after):
    """Prints both, and returns what has grown. The managers may have swapped roles."""
    grown = []
    for name, unit in sorted(after):
        base = max(before[each, unit] for each in (MANAGERS if name in MANAGERS else [name]))
        limit = base * MEMORY_SLACK + MEMORY_SLACK_MIB if unit == "MiB" else base + COUNT_SLACK
        print(f"  {name:<16}{unit:<10}{before[name, unit]:7.0f} ->{after[name, unit]:5.0f}  (limit {limit:.0f})")
        grown += [f"{name} {unit}"] * (after[name, unit] > limit)
    return grown


def inflict(faults, names, rig, load, began, slots):
    for slot in slots:
        time.sleep(max(0, began + slot * FAULT_EVERY_SECONDS - time.monotonic()))
        name = faults.draw(names)
        print(f"{time.monotonic() - began:4.0f} s  {load.acknowledged:6} tasks  {name}", flush=True)
        getattr(faults, name)()
        load.wait_for_progress()
        rig.wait_until_whole(NODES)


def soak(folder, seconds, tasks, seed):
    with PrivateBroker(folder / "broker") as broker, Rig(folder / "home", broker.url) as rig:
        rig.start_all(NODES)
        ledger, riders = Ledger(rig.home / "ledger"), Riders(rig, NODES[0])
        faults, began = Faults(rig, broker, random.Random(seed)), time.monotonic()
        slots = range(1, seconds // FAULT_EVERY_SECONDS)
        with Load(broker.url, ledger, tasks / seconds, tasks, 24, PLAIN_NODES) as load:
            # A process that was just started is flat whatever it leaks, so none is killed in the last third.
            kills_end = 2 * len(slots) // 3
            inflict(faults, Faults.KILLS + Faults.OTHERS, rig, load, began, slots[:kills_end])
            before = usage(rig, broker)
            inflict(faults, Faults.OTHERS, rig, load, began, slots[kills_end:])
            wait_until(lambda: load.is_done, "the last submit", seconds)
            rig.client.wait_many(load.jobs, seconds)
            taken, after = time.monotonic() - began, usage(rig, broker)
            riders.verify()
            load.verify(rig.client)
        rig.check_one_leader_a_term()
        retried = sum(len(starts) > 1 for starts in ledger.notes("start").values())
        print(f"{len(ledger.notes('end')):,} tasks in {len(load.jobs):,} jobs and {taken:.0f} s, {len(slots)} faults")
        print(f"none lost or started twice; {retried} retried; {len(load.refusals)} submits refused under an alarm")
        return growth(before, after)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--tasks", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    flags, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"seed {flags.seed}; after a failure the logs stay in {folder}", flush=True)
    if grown := soak(folder, flags.seconds, flags.tasks, flags.seed):
        sys.exit(f"not flat: {', '.join(grown)}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
