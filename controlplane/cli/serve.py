"""`serve`."""


from controlplane import settings
from controlplane.cli.parsing import Parser, checked
from controlplane.units import parse_time

_COMPONENTS = ("manager", "controller", "gateway")
_SHORTEST_LOST_AFTER = 10


def serve(words: list[str]) -> int:
    parser = Parser("serve", "Run components of the head. A second one stands by until the first is gone.")
    add = parser.add_argument
    add("components", nargs="*", metavar="COMPONENT", help="manager, controller or gateway (default: the first two)")
    add("--socket", metavar="PATH", help="the gateway's socket (default: gateway.sock in CPLANE_HOME)")
    add("--admin", action="append", default=[], metavar="USER", help="may act on all jobs; may be repeated")
    add(
        "--gateway-account", action="append", default=[], metavar="NAME", help="a broker account that may act for users"
    )
    add(
        "--lost-after",
        type=checked(parse_time),
        default="5m",
        metavar="TIME",
        help="give up a silent node's tasks (5m)",
    )
    flags = parser.parse_intermixed_args(words)
    components = flags.components or ["manager", "controller", *(["gateway"] if flags.socket else ())]
    if unknown := set(components) - set(_COMPONENTS):
        parser.error(f"there is no component {min(unknown)!r}; there are {', '.join(_COMPONENTS)}")
    if flags.socket and "gateway" not in components:
        parser.error("--socket is for the gateway, which is not among the components")
    if flags.lost_after < _SHORTEST_LOST_AFTER:
        parser.error(f"--lost-after must be at least {_SHORTEST_LOST_AFTER}s")
    from controlplane.daemons import serve as daemon

    options = daemon.ServeOptions(components, flags.socket, flags.admin, flags.gateway_account, flags.lost_after)
    daemon.serve(settings.load(flags.broker).broker, options)
    return 0
