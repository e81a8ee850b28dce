"""Small topologies of puppets."""

import itertools
from pathlib import Path

from support.broker import wait_until

PUPPET = Path(__file__).with_name("puppet.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline.toml"
_numbers = itertools.count()


def device(name, *lines, receives=None, sends=None, **properties):
    """`receives` and `sends` are as "pull connect LINK", and may go on with more keys of the channel."""
    text = [f"[devices.{name}]", *lines]
    if not any(line.startswith("command") for line in lines):
        text.append(f'command = ["{PUPPET}"]')
    for channel, words in (("in", receives), ("out", sends)):
        if words:
            kind, method, link, *more = words.split(maxsplit=3)
            keys = ", ".join([f'type = "{kind}", method = "{method}", link = "{link}"', *more])
            text.append(f"channels.{channel} = {{ {keys} }}")
    return "\n".join([*text, *(f'properties.{key} = "{value}"' for key, value in properties.items()), ""])


def pipeline(*lines, workers=2, **properties):
    return (
        device("source", sends="push bind a", delay=0.001),
        device("worker", f"count = {workers}", *lines, receives="pull connect a", sends="push connect b", **properties),
        device("sink", receives="pull bind b"),
    )


def write(folder, *devices):
    path = folder / f"t{next(_numbers)}.toml"
    path.write_text("\n".join(devices))
    return path


def up(cluster, folder, *devices, **options):
    return cluster.client.topologies.up(write(folder, *devices), overcommit=True, **options)


def running(cluster, folder, *devices):
    topology = up(cluster, folder, *devices)
    topology.configure()
    topology.start()
    return topology


def values(topology, key, select=None):
    return {path: own[key] for path, own in topology.get(key, select).items()}


def numbers(topology, key, select=None):
    return {path: int(value) for path, value in values(topology, key, select).items()}


def states(topology):
    return {each.path: each.state for each in topology.state().devices}


def wait_for_flow(topology, *paths):
    """Until each has handled a message more than it has now."""
    before = numbers(topology, "count")
    wait_until(lambda: all(numbers(topology, "count")[path] > before[path] for path in paths), f"{paths} to get data")
