"""Run by the client as `python -m controlplane.daemons.embedded_main FOLDER [NODES CPUS MEMORY GPUS]`.

It says on stdout how the start went, and closes it. The lock comes before the slow imports: of many commands that
start at once, all but one lose it.
"""

import os
import sys

from controlplane.client.embedded import READY, SHAPE, TAKEN
from controlplane.errors import ControlPlaneError
from controlplane_agents.runtime.files import save_json, try_lock


def _answer(text: str) -> None:
    os.write(1, text.encode())
    os.dup2(2, 1)


def main(folder: str, *shape: str) -> None:
    if os.fork():
        os._exit(0)
    lock = try_lock(os.path.join(folder, "lock"))
    if lock is None:
        _answer(TAKEN)
        return
    os.ftruncate(lock, 0)
    os.write(lock, str(os.getpid()).encode())
    from controlplane.daemons.embedded import EmbeddedCluster
    from controlplane.daemons.running import run_daemon

    os.chdir("/")
    if shape:
        sizes = zip(("nodes", "cpus", "memory", "gpus"), shape, strict=False)
        save_json(os.path.join(folder, SHAPE), {name: int(size) if size else None for name, size in sizes})

    async def serve() -> None:
        await EmbeddedCluster(folder).run(lambda: _answer(READY))

    try:
        run_daemon(serve())
    except ControlPlaneError as error:
        os.write(1, str(error).encode())  # The client waits for this process's end, which frees the store for a remedy.


if __name__ == "__main__":
    main(*sys.argv[1:])
