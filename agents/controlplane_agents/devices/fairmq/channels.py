"""A device's sockets, as the file that FairMQ's --mq-config names."""

import json

from controlplane_agents.devices.controlled import Wired


def mq_config(device_id: str, sockets: list[Wired]) -> bytes:
    channels: dict[str, list[dict[str, str]]] = {}
    for socket in sorted(sockets, key=lambda each: each["index"]):
        bind, connect = socket["bind"], socket["connect"]
        if bind:
            method, endpoints = "bind", [*bind, *(f"+{endpoint}" for endpoint in connect)]
        elif connect:
            method, endpoints = "connect", connect
        else:
            # Its peers are all gone. FairMQ would wait for an address, or make one up.
            method, endpoints = "bind", [f"inproc://unwired-{socket['channel']}-{socket['index']}"]
        # With autoBind, a busy port is swapped for one that no peer knows.
        fixed = {"type": socket["type"], "method": method, "address": ",".join(endpoints), "autoBind": "false"}
        channels.setdefault(socket["channel"], []).append({**socket["options"], **fixed})
    device = {"id": device_id, "channels": [{"name": name, "sockets": each} for name, each in channels.items()]}
    return json.dumps({"fairMQOptions": {"devices": [device]}}, ensure_ascii=False).encode()
