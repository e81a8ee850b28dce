"""Transitions of 200 real devices and of 10,000 simulated ones, the cost of teardown, and a Device's send rate."""

import asyncio
import statistics
import threading
import time

import zmq

from benchmarks.timing import cluster_on, command, scratch_and_broker, seconds
from controlplane.bus.address import parse_address
from controlplane.bus.rabbit import RabbitBus
from controlplane_agents.devices.channels import Gate, SubChannel
from controlplane_schemas import routes
from support import topologies
from support.cluster import CPLANE
from support.topologies import device

NODES = ("n1", "n2", "n3", "n4")
VERBS = ("configure", "start", "stop", "reset")


def cycles(title, actions, rounds=5):
    samples = [[seconds(action) for action in actions.values()] for _ in range(rounds)]
    medians = (statistics.median(each) for each in zip(*samples, strict=True))
    print(title + ":", ", ".join(f"{name} {1000 * each:.0f} ms" for name, each in zip(actions, medians, strict=True)))


def real_devices(cluster, folder):
    began = time.perf_counter()
    source = device("source", sends="push bind a", delay=0.01)
    topology = topologies.up(cluster, folder, source, *topologies.pipeline(workers=198)[1:], timeout=120)
    print(f"200 Python devices: up {time.perf_counter() - began:.1f} s")
    cycles("  Client", {verb: getattr(topology, verb) for verb in VERBS})
    gateway = cluster.gateway_env
    cycles("  cplane, by a gateway", {verb: command((CPLANE, "topo", verb, topology.name), gateway) for verb in VERBS})
    topology.down()


class Tap:
    """Counts every message on the broker."""

    def __init__(self, url):
        self.messages = self.bytes = 0
        self._url, self._ready = url, threading.Event()
        threading.Thread(target=asyncio.run, args=[self._listen()], daemon=True).start()
        self._ready.wait()

    async def _listen(self):
        def count(message):
            self.messages, self.bytes = self.messages + 1, self.bytes + len(message.body)

        bus = await RabbitBus.connect(parse_address(self._url))
        await bus.consume("cplane.tap", [(exchange, "#") for exchange in routes.EXCHANGES], count)
        self._ready.set()
        await bus.wait_closed()


def simulated(cluster, folder, count):
    """Plain processes: the keeper takes each through the states, and the rest is as for any device."""
    idle = device("idle", f"count = {count}", 'kind = "process"', 'command = "sleep 9999"', "cpus = 0")
    return topologies.up(cluster, folder, idle, timeout=120)


def many_devices(cluster, folder):
    began = time.perf_counter()
    topology = simulated(cluster, folder, 10_000)
    print(f"10,000 simulated devices: up {time.perf_counter() - began:.1f} s")
    cycles("  Client", {verb: getattr(topology, verb) for verb in (*VERBS, "state")})
    print(f"  down {seconds(lambda: topology.down(120)):.1f} s")
    tap = Tap(cluster.broker)
    for count in (100, 1000, 4000):
        topology = simulated(cluster, folder, count)
        tap.messages = tap.bytes = 0
        topology.down()
        print(f"teardown of {count}: {tap.messages} messages, {tap.bytes / count:.0f} bytes for each device")


def send_rate(size, count=300_000):
    """Into a queue that never fills, so that only the sender is measured."""

    def rate(wrap):
        with zmq.Context() as context, context.socket(zmq.PUSH) as sender, context.socket(zmq.PULL) as receiver:
            sender.sndhwm = receiver.rcvhwm = sender.linger = 0
            sender.connect(f"tcp://127.0.0.1:{receiver.bind_to_random_port('tcp://127.0.0.1')}")
            send, data, began = wrap(sender).send, bytes(size), time.perf_counter()
            for _ in range(count):
                send(data)
            return count / (time.perf_counter() - began)

    samples = [(rate(lambda socket: socket), rate(lambda socket: SubChannel("c", socket, Gate()))) for _ in range(7)]
    bare, ours = map(statistics.median, zip(*samples, strict=True))
    print(f"sends of {size} bytes a second: pyzmq {bare:,.0f}, Device {ours:,.0f} ({ours / bare:.2f}x)")


if __name__ == "__main__":
    send_rate(64)
    send_rate(4096, 50_000)
    with scratch_and_broker() as (folder, broker), cluster_on(broker, folder, NODES) as cluster:
        real_devices(cluster, folder)
        many_devices(cluster, folder)
