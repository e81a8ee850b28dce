"""`health`."""

import glob
import json
import os

from controlplane import settings
from controlplane.cli.parsing import Parser
from controlplane.cli.terminal import print_json, print_table
from controlplane.errors import ControlPlaneError
from controlplane_agents.runtime.sockets import connect_to

_ANSWER_SECONDS = 3.0


def _ask(path: str) -> dict[str, str]:
    try:
        with connect_to(path) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            answer: dict[str, str] = json.load(connection.makefile())
            return answer
    except (OSError, ValueError) as error:
        daemon = os.path.basename(path).removesuffix(".sock")
        return {daemon: "it is not running" if isinstance(error, ConnectionRefusedError) else "it does not answer"}


def health(words: list[str]) -> int:
    parser = Parser("health", "Ask the daemons of this CPLANE_HOME how they are. Exit with 0 only if all are well.")
    parser.add_json()
    flags = parser.parse_args(words)
    sockets = sorted(glob.glob(os.path.join(glob.escape(settings.health_folder()), "*.sock")))
    found = {name: state for path in sockets for name, state in _ask(path).items()}
    if not found:
        raise ControlPlaneError(f"no daemon runs in {settings.home()}; for the whole cluster, see `cplane status`")
    if flags.json:
        print_json(found)
    else:
        print_table((), found.items())
    return int(set(found.values()) != {"ok"})
