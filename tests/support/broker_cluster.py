"""A RabbitMQ of three nodes on loopback."""

import contextlib
import json
import os

from support.broker import PrivateBroker, free_ports, wait_until

NET_TICK_SECONDS = 8
"""How long the nodes wait for a silent peer. RabbitMQ's default is 60."""


class BrokerCluster:
    def __init__(self, folder):
        epmd_port, cookie = free_ports(1), os.urandom(16).hex()
        self.nodes = [PrivateBroker(folder / f"node{number}", epmd_port=epmd_port) for number in range(3)]
        self.url = f"amqp://guest:guest@{','.join(node.address for node in self.nodes)}/%2F"
        for node in self.nodes:
            node.folder.mkdir(parents=True)
            (node.folder / ".erlang.cookie").write_text(cookie)
            (node.folder / ".erlang.cookie").chmod(0o400)
            node.settings["net_ticktime"] = NET_TICK_SECONDS
        for node in self.nodes[1:]:
            node.settings["cluster_formation.peer_discovery_backend"] = "classic_config"
            node.settings["cluster_formation.classic_config.nodes.1"] = self.nodes[0].name
            node.settings["cluster_formation.classic_config.nodes.2"] = node.name

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(stack.enter_context(self.nodes[0].spawn_epmd()).kill)
            for node in self.nodes:
                stack.enter_context(node)
            self.wait_until_whole()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def wait_until_whole(self):
        def running():
            return json.loads(self.nodes[0].ctl("cluster_status", "--formatter", "json"))["running_nodes"]

        wait_until(lambda: len(running()) == len(self.nodes), "the nodes to form a cluster", 60)

    def home_of(self, queue):
        """The node that holds an exclusive queue, or leads a replicated one."""
        lookup = f'{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{queue}">>))'
        name = self.nodes[0].ctl("eval", f"{lookup}, case amqqueue:get_pid(Q) of {{_, N}} -> N; P -> node(P) end.")
        return next(node for node in self.nodes if node.name in name)
