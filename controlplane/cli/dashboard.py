"""`dashboard`."""

from importlib.util import find_spec

from controlplane.cli.asking import client_for, onlooker_for
from controlplane.cli.parsing import Parser, checked
from controlplane.cli.terminal import say
from controlplane.endpoints import LOOPBACK, Endpoint, parse_endpoint
from controlplane.errors import ControlPlaneError

_PATIENCE_SECONDS = 3.0
"""The page then says that nothing answers, and goes on asking."""


def dashboard(words: list[str]) -> int:
    parser = Parser("dashboard", "Serve a live, read-only page about the cluster, and print its secret address.")
    parser.add_argument(
        "--listen",
        type=checked(parse_endpoint),
        default=Endpoint(LOOPBACK, 0),
        metavar="[HOST:]PORT",
        help="default: a free port on the loopback",
    )
    flags = parser.parse_args(words)
    if not find_spec("aiohttp"):
        raise ControlPlaneError("the dashboard needs aiohttp; in the clone, run `pip install '.[dashboard]'`")
    with client_for(flags) as client:
        client.status()  # This may start the embedded cluster, and say what is wrong.
    from controlplane.dashboard.server import serve

    def announce(url: str, is_local: bool) -> None:
        print(url, flush=True)
        say("whoever has this address sees what you may see; Ctrl-C ends the dashboard")
        if not is_local:
            say("it is not encrypted; on a network that you do not trust, keep to the loopback and use `ssh -L`")

    serve(onlooker_for(flags.broker, _PATIENCE_SECONDS), flags.listen, announce)
    return 0
