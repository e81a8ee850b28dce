"""Agents on machines with several networks, or a firewall."""

import socket

import pytest

from controlplane_agents.bootstrap.environment import network_defaults


def test_the_master_port_is_a_free_one_of_the_range_and_none_is_given_twice(head):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        head.start_agent("n1", *head.as_self, "--interface", "lo", "--port-range", f"{port}-{port + 1}")
        head.wait_for_nodes("n1")
        holder = head.submit("sh", "-c", "echo $MASTER_PORT $UCX_TCP_PORT_RANGE; exec sleep 999")
        head.wait_for_output(holder, f"{port + 1} {port}-{port + 1}\n")
        refused = head.cplane("run", "true")
    assert refused.returncode == 125
    assert "widen its agent's --port-range" in refused.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--interface", "nosuch0"), "nosuch0 is not up with an IPv4 address; this machine has lo (127.0.0.1)"),
        (("--address", "203.0.113.9"), "is not this machine's"),
        (("--port-range", "9000-80"), "FIRST-LAST"),
    ],
)
def test_a_wrong_network_setting_is_refused_at_the_start(fresh, flags, words):
    done = fresh.cplane("agent", "--broker", "amqp://127.0.0.1:1", *flags)
    assert done.returncode == 2
    assert words in done.stderr


def test_libraries_are_held_to_an_interface_only_if_the_operator_chose_it():
    places = [{"machine": "a"}, {"machine": "b"}]
    network = {"address": "10.0.0.1", "interface": "ib0", "chosen": False, "ports": None}
    assert network_defaults(network, places, True) == {"GLOO_SOCKET_IFNAME": "ib0"}
    assert network_defaults({**network, "chosen": True}, places, True)["OMPI_MCA_btl_tcp_if_include"] == "ib0"
