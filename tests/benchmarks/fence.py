"""A fence between many agents on a real broker, direct and by the overlay.

Each agent is light: a connection, a Port that validates, and the real bootstrap, with no keeper or ranks. They share
one process, so a fence takes the sum of everyone's work. On a cluster, the busiest agent's share would set the pace.
"""

import asyncio
import statistics
import time

from benchmarks.timing import scratch_and_broker
from controlplane.bus.address import parse_address
from controlplane.bus.rabbit import RabbitBus
from controlplane_agents.bootstrap.host import Host
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.runtime.port import Port
from controlplane_schemas import routes

SIZES = (16, 64, 256)
ROUNDS = 21
PIECE = bytes(200)  # About what an MPI library brings from each node.


class LightAgent(Port):
    def __init__(self, bus, name):
        super().__init__(bus, "agent")
        self.name, self.steps, self.messages, self.busy = name, {}, 0, 0.0

    def _receive(self, message, handle):
        began = time.thread_time()
        super()._receive(message, handle)
        self.messages += 1
        self.busy += time.thread_time() - began

    async def join(self):
        def handle(delivery):
            self.steps[delivery.event["launch"]].receive(delivery.event)

        await self.listen(routes.node_queue(self.name), [(routes.TRAFFIC, routes.node_key(self.name))], handle)

    def add_step(self, launch, names, routing):
        def transmit(event, nodes):
            self.send({**event, "cluster": "c", "launch": launch, "node": self.name}, *map(routes.node_key, nodes))

        spec = {"programs": [{"argv": ["x"], "tasks": len(names)}], "cwd": "/", "routing": routing}
        layout = Layout("c", 1, spec, {"id": launch, "nodes": names, "counts": [1] * len(names)}, self.name)
        host = Host(transmit, print, lambda _: None, asyncio.get_running_loop().call_later)
        self.steps[launch] = Bootstrap(layout, Hub(names, self.name, routing, host), host)


async def one_fence(agents, launch):
    results = [asyncio.get_running_loop().create_future() for _ in agents]
    for agent in agents:
        agent.messages, agent.busy = 0, 0.0
    began = time.perf_counter()
    for agent, result in zip(agents, results, strict=True):
        agent.steps[launch].exchange("f", None, PIECE, result.set_result)
    assert await asyncio.gather(*results) == [[PIECE] * len(agents)] * len(agents)
    busiest = max(agents, key=lambda agent: agent.messages)
    return time.perf_counter() - began, busiest.messages, busiest.busy


async def measure(url):
    agents = [LightAgent(await RabbitBus.connect(parse_address(url)), f"n{at}") for at in range(max(SIZES))]
    await agents[0].bus.declare()
    for agent in agents:
        await agent.join()
    for size in SIZES:
        members, launches = agents[:size], {"direct": 2 * size, "debruijn": 2 * size + 1}
        for routing, launch in launches.items():
            for agent in members:
                agent.add_step(launch, [each.name for each in members], routing)
        rounds = [[await one_fence(members, launch) for launch in launches.values()] for _ in range(ROUNDS)]
        for routing, samples in zip(launches, zip(*rounds, strict=True), strict=True):
            taken, messages, busy = map(statistics.median, zip(*samples, strict=True))
            print(
                f"{size:4} agents, {routing:<9} {1000 * taken:6.1f} ms;",
                f"busiest: {messages:3} messages, {1000 * busy:.1f} ms",
            )
    for agent in agents:
        await agent.bus.close()


if __name__ == "__main__":
    with scratch_and_broker() as (_, broker):
        asyncio.run(measure(broker.url))
