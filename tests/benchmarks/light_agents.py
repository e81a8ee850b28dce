"""Many nodes in one process, each with its own connection to the broker. They speak the protocol and run nothing."""

import asyncio
import contextlib
import itertools
import multiprocessing

from controlplane.bus.address import parse_address
from controlplane.bus.rabbit import RabbitBus
from controlplane_agents.agent.service import TICK_SECONDS, until_next_tick
from controlplane_agents.runtime.port import Port
from controlplane_schemas import routes
from controlplane_schemas.timing import HEARTBEAT_SECONDS
from support.simulated import SimulatedNode


class _LightAgent(SimulatedNode):
    """Tasks of jobs named `quick` end at once, and all others when they are stopped."""

    async def connect(self, url):
        self._port = Port(await RabbitBus.connect(parse_address(url)), self.name)
        await self._port.listen(routes.node_queue(self.name), routes.node_bindings(self.name), self._take)

    def _take(self, delivery):
        self.receive(delivery.event)
        self.flush()

    def flush(self):
        for launch in self.running:
            if self.launches[launch]["spec"]["name"] == "quick" or launch in self.directives:
                self.finish(launch)
        while self.outbox:
            self._port.send(self.outbox.popleft())


async def _serve(url, count, cpus):
    agents = [_LightAgent(f"n{number}", cpus, memory_mib=65536) for number in range(count)]
    for agent in agents:
        await agent.connect(url)
    ticks_a_beat = round(HEARTBEAT_SECONDS / TICK_SECONDS)
    for tick in itertools.cycle(range(ticks_a_beat)):
        for agent in agents[tick::ticks_a_beat]:
            agent.beat() if agent.welcomed else agent.hello()
            agent.flush()
        await asyncio.sleep(until_next_tick())


@contextlib.contextmanager
def light_agents(url, count, cpus):
    process = multiprocessing.Process(target=lambda: asyncio.run(_serve(url, count, cpus)))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()
