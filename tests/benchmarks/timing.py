"""What the benchmarks share."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from controlplane_agents.runtime.users import user_name
from support.broker import Broker, PrivateBroker, wait_until
from support.cluster import running_cluster


@contextlib.contextmanager
def scratch_and_broker():
    with tempfile.TemporaryDirectory() as folder:
        url = os.environ.get("CPLANE_TEST_BROKER")
        with contextlib.nullcontext(Broker(url)) if url else PrivateBroker(Path(folder, "broker")) as broker:
            broker.clean()
            yield Path(folder), broker


@contextlib.contextmanager
def cluster_on(broker, folder, nodes=("node",), cpus=64):
    """Embedded if `broker` is None. Otherwise `gateway_env` selects its gateway, at which this user is an admin."""
    if broker:
        broker.clean()
    flags = ("--admin", user_name(os.getuid()))
    with running_cluster(tempfile.mkdtemp(dir=folder), broker and broker.url, nodes, cpus, flags) as cluster:
        if broker:
            cluster.start("gateway", "serve", "gateway")
            wait_until((cluster.home / "gateway.sock").exists, "the gateway")
            cluster.gateway_env = {**cluster.env, "CPLANE_BROKER": f"unix:{cluster.home}/gateway.sock"}
        yield cluster


class OwnTime(float):
    """An action returns this if only some of its time counts."""


def seconds(action):
    began = time.perf_counter()
    result = action()
    return result if isinstance(result, OwnTime) else time.perf_counter() - began


def command(words, env=None):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    return lambda: subprocess.run(list(map(str, words)), env=env, check=True, **streams)


def race(title, actions, rounds=21, amounts=None, unit="", rest=0.0):
    """Medians, with the rivals taking turns so that they meet the same machine. The first turn only warms up.

    The result is in seconds, or with `amounts` in seconds for each unit of a rival's work.
    """
    times = {name: [] for name in actions}
    for _ in range(rounds + 1):
        for name, action in actions.items():
            time.sleep(rest)
            times[name].append(seconds(action) / (amounts[name] if amounts else 1))
    print(f"{title}, {f'{unit} a second' if amounts else 'ms'}: median of {rounds}, and the quartiles")
    for name, (_, *each) in times.items():
        low, median, high = statistics.quantiles([1 / t if amounts else 1000 * t for t in each], method="inclusive")
        print(f"  {name:<34}{median:10,.1f}  {low:,.1f} to {high:,.1f}", flush=True)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def judge(what, value, limit, unit):
    print(f"  {'met   ' if value <= limit else 'MISSED'}  {what}: {value:,.2f}{unit}, at most {limit:g}", flush=True)


def compare(medians, ours, peer, speedup):
    """`speedup` is how many times as fast as the peer we aim to be."""
    if peer not in medians:
        print(f"  {peer} is not installed or not running, so {ours} has no ratio")
        return
    ratio = medians[peer] / medians[ours]
    verdict = "met   " if ratio >= speedup else "MISSED"
    print(f"  {verdict}  {ours}: {ratio:.2f} times as fast as {peer}, at least {speedup:.3g}", flush=True)
