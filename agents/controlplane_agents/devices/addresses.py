"""Channel addresses. Each is a name in the job's key store on its binder's node, so no one node's loss takes all."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.collective.gather import Gather
from controlplane_schemas.events.members import Placed, Socket
from controlplane_schemas.sockets import binds, device_of, socket_name

_SHARE_OF_TIMEOUT = 0.9
"""A device gives up a little before its controller, so that it can say why."""


class Reservations(Protocol):
    bind_host: str
    public_host: str

    def reserve(self, key: str) -> int:
        """A port that stays this key's until it is released."""

    def release(self, key: str) -> None: ...


def _key(member: Placed, socket: Socket) -> str:
    return socket_name(member["path"], socket)


def _name(key: str, bound: bool) -> str:
    return f"{'bound' if bound else 'reserved'}:{key}"


class Addresses:
    def __init__(self, hub: Hub, node: str, ports: Reservations) -> None:
        self._hub = hub
        self._node = node
        self._ports = ports
        self._operation = ""
        self._lookups: dict[str, str | list[Callable[[str], None]]] = {}
        """Within one operation, each address is asked for once: its value, or those who wait for it."""

    def _bind(self, member: Placed, socket: Socket) -> list[str]:
        if socket["automatic"]:
            return [f"tcp://{self._ports.bind_host}:{self._ports.reserve(_key(member, socket))}", *socket["bind"]]
        return socket["bind"]

    def _public(self, member: Placed, socket: Socket) -> str:
        if socket["automatic"]:
            return f"tcp://{self._ports.public_host}:{self._ports.reserve(_key(member, socket))}"
        best = max(socket["bind"], key=lambda endpoint: endpoint.startswith("tcp:"))
        return re.sub(r"^tcp://(\*|0\.0\.0\.0):", f"tcp://{self._ports.public_host}:", best)

    def _binding(self, member: Placed) -> list[Socket]:
        return [socket for socket in member["sockets"] if binds(socket)]

    def publish(self, member: Placed, bound: bool = True) -> None:
        for socket in self._binding(member):
            name, value = _name(_key(member, socket), bound), self._public(member, socket).encode()
            self._tell({"type": "name.publish", "name": name, "mode": "replace", "data": value})

    def withdraw(self, member: Placed) -> None:
        for socket in self._binding(member):
            self._tell({"type": "name.unpublish", "name": _name(_key(member, socket), True)})

    def release(self, member: Placed, successor: Placed | None) -> None:
        """A socket that its successor has too keeps its port, so that its peers need not notice."""
        kept = {_key(successor, socket) for socket in self._binding(successor)} if successor else set()
        for key in {_key(member, socket) for socket in self._binding(member)} - kept:
            self._ports.release(key)
            self._tell({"type": "name.unpublish", "name": _name(key, False)})

    def _tell(self, letter: dict[str, Any]) -> None:
        self._hub.ask(self._node, letter, lambda *_: None)

    def wired(self, member: Placed, found: dict[str, str]) -> list[dict[str, Any]]:
        wired = []
        for socket in member["sockets"]:
            peers = [found[key] for key in socket["peers"] if key in found]
            fixed = {name: socket[name] for name in ("channel", "index", "type", "options")}
            addresses = {"bind": self._bind(member, socket), "connect": socket["connect"] + peers}
            wired.append({**fixed, **addresses, "peers": len(peers)})
        return wired

    def find(
        self,
        member: Placed,
        skip: set[str],
        bound: bool,
        timeout: float,
        operation: str,
        done: Callable[[dict[str, str], list[str]], None],
    ) -> None:
        """`done` gets the addresses of the member's peers, and the keys that were not published in time."""
        if operation != self._operation:
            self._operation, self._lookups = operation, {}
        keys = [key for socket in member["sockets"] for key in socket["peers"] if device_of(key) not in skip]
        gather: Gather[str, str] = Gather(keys)

        def take(key: str, address: str) -> None:
            if gather.add(key, address) and gather.complete:
                done(gather.answers, [key for key, address in gather.answers.items() if not address])

        if not keys:
            done({}, [])
        for key in gather.missing:
            node = member["peer_nodes"][device_of(key)]
            self._look_up(node, _name(key, bound), timeout * _SHARE_OF_TIMEOUT, partial(take, key))

    def _look_up(self, node: str, name: str, wait: float, then: Callable[[str], None]) -> None:
        lookups, slot = self._lookups, f"{node} {name}"
        known = lookups.get(slot)
        if isinstance(known, str):
            then(known)
        elif known is not None:
            known.append(then)
        else:
            waiting = lookups[slot] = [then]

            def answer(_: str, value: bytes) -> None:
                lookups[slot] = value.decode()
                if not value:
                    del lookups[slot]
                for each in waiting:
                    each(value.decode())

            self._hub.ask(node, {"type": "name.lookup", "name": name, "wait": wait}, answer)
