"""The time from the leader's end until the standby answers, in a cluster that runs 40 tasks a second."""

import argparse
import signal
import statistics
import sys
import time

from benchmarks.timing import scratch_and_broker
from support.rig import trial_on

TARGETS = {signal.SIGKILL: 1.0, signal.SIGSTOP: 7.5, signal.SIGTERM: 1.0}
_ASK_EVERY_SECONDS = 0.02


def seconds_to_take_over(rig, number):
    """It asks afresh all the time, since a request that the old leader took with it is repeated only after 2 s."""
    session, epoch, calls = rig.client.session, rig.client.status().epoch, []
    leader = rig.daemons[rig.leader]
    began = due = time.monotonic()
    leader.send_signal(number)
    while not any(call.done and call.result()["status"]["epoch"] > epoch for call in calls):
        if time.monotonic() >= due:
            calls.append(session.start({"type": "cluster.status"}))
            due = time.monotonic() + _ASK_EVERY_SECONDS
        session.pump(due - time.monotonic())
    taken = time.monotonic() - began
    for call in calls:
        session.drop(call)
    return taken


def measure(trial, number):
    rig, victim = trial.rig, trial.rig.leader
    taken = seconds_to_take_over(rig, number)
    rig.kill(victim)
    rig.revive(victim)
    trial.recover()
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, missed = parser.parse_args().rounds, False
    with scratch_and_broker() as (folder, broker), trial_on(broker.url, folder) as trial:
        for number, target in TARGETS.items():
            times = [measure(trial, number) for _ in range(rounds)]
            missed |= max(times) > target
            figures = f"median {statistics.median(times):.2f} s, worst of {rounds} {max(times):.2f} s"
            print(f"{number.name}: {figures}, target {target:g} s{', MISSED' * (max(times) > target)}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
