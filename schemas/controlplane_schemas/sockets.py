"""How a device's sockets are named, for whoever wires a topology and whoever runs it."""

from collections.abc import Iterator

from controlplane_schemas.events.members import Member, Socket


def socket_name(path: str, socket: Socket) -> str:
    """As `peers` lists it."""
    return f"{path} {socket['channel']} {socket['index']}"


def device_of(name: str) -> str:
    """The path in a socket's name."""
    return name.partition(" ")[0]


def binds(socket: Socket) -> bool:
    return socket["automatic"] or bool(socket["bind"])


def binders(member: Member) -> Iterator[str]:
    """The paths of the devices that it connects to, once for each connection."""
    return (device_of(peer) for socket in member["sockets"] for peer in socket["peers"])
