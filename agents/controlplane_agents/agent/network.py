"""Finds the address at which other machines reach this node's ranks."""

import contextlib
import ipaddress
import socket

import psutil

from controlplane_schemas.events.keeper import Network

LOCAL_ONLY: Network = {"address": "127.0.0.1", "bind": "127.0.0.1", "interface": "lo", "chosen": False, "ports": None}


def _addresses() -> list[tuple[str, str]]:
    """Of the interfaces that are up, each IPv4 address with the interface's name."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    return [
        (each.address, name.partition(":")[0])
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name.partition(":")[0] in up
    ]


def _source_toward(host: str) -> str | None:
    """Connecting a UDP socket sends nothing, and makes the kernel choose the route."""
    with contextlib.suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def find_network(address: str | None, interface: str | None, ports: list[int] | None, broker_host: str) -> Network:
    """By default the network that leads to the broker. Raises ValueError for an address or interface that is wrong."""
    known = _addresses()
    have = ", ".join(f"{name} ({ip})" for ip, name in known)
    if interface:
        own = next((ip for ip, name in known if name == interface), None)
        if own is None:
            raise ValueError(f"--interface: {interface} is not up with an IPv4 address; this machine has {have}")
        return {"address": address or own, "bind": own, "interface": interface, "chosen": True, "ports": ports}
    if address:
        try:
            resolved = socket.gethostbyname(address)
        except (OSError, UnicodeError):
            raise ValueError(f"--address: {address} has no IPv4 address") from None
        interface = "lo" if _is_loopback(resolved) else dict(known).get(resolved)
        if interface is None:
            remedy = "if it is forwarded to here, name the interface too"
            raise ValueError(f"--address: {address} is not this machine's, which has {have}; {remedy}")
        return {"address": address, "bind": resolved, "interface": interface, "chosen": True, "ports": ports}
    # On the broker's own machine, the route to it says nothing.
    choices = (_source_toward(broker_host), *(ip for ip, _ in known))
    best = next((ip for ip in choices if ip and not _is_loopback(ip)), LOCAL_ONLY["address"])
    return {"address": best, "bind": best, "interface": dict(known).get(best), "chosen": False, "ports": ports}
