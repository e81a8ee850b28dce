"""What the benchmarks share."""

import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from support.broker import Broker, PrivateBroker


@contextlib.contextmanager
def scratch_and_broker():
    with tempfile.TemporaryDirectory() as folder:
        url = os.environ.get("CPLANE_TEST_BROKER")
        with contextlib.nullcontext(Broker(url)) if url else PrivateBroker(Path(folder, "broker")) as broker:
            broker.clean()
            yield Path(folder), broker


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def command(words, env=None):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    return lambda: subprocess.run(list(map(str, words)), env=env, check=True, **streams)


def works(*words):
    """Whether a peer is installed and running, so that it can be measured too."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return shutil.which(words[0]) and not subprocess.run(words, capture_output=True, timeout=10).returncode
    return False


def race(title, actions, rounds=21):
    """Medians, with the rivals taking turns so that they meet the same machine."""
    times = {name: [] for name in actions}
    for _ in range(rounds + 1):
        for name, action in actions.items():
            times[name].append(seconds(action))
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    print(title)
    for name, median in medians.items():
        print(f"  {name:<32} {1000 * median:8.1f} ms  {median / next(iter(medians.values())):6.2f}x")
    return medians
