"""`serve`."""

from controlplane import settings
from controlplane.cli.parsing import Parser
from controlplane.cli.policy_flags import add_policy_flags, policy_from
from controlplane_schemas.spelling import did_you_mean

_COMPONENTS = ("manager", "controller", "gateway")


def serve(words: list[str]) -> int:
    parser = Parser("serve", "Run components of the head. A second one stands by until the first is gone.")
    add = parser.add_argument
    add("components", nargs="*", metavar="COMPONENT", help="manager, controller or gateway (default: the first two)")
    add("--socket", metavar="PATH", help="the gateway's socket (default: gateway.sock in CPLANE_HOME)")
    add("--take-over", action="store_true", help="once: lead even if a store that is gone may have been newer")
    parser.add_metrics()
    add_policy_flags(parser)
    flags = parser.parse_intermixed_args(words)
    components = flags.components or ["manager", "controller", *(["gateway"] if flags.socket else ())]
    if unknown := set(components) - set(_COMPONENTS):
        remedy = did_you_mean(min(unknown), _COMPONENTS) or f"there are {', '.join(_COMPONENTS)}"
        parser.error(f"there is no component {min(unknown)!r}; {remedy}")
    if flags.socket and "gateway" not in components:
        parser.error("--socket is for the gateway, which is not among the components")
    policy = policy_from(parser, flags)
    from controlplane.daemons import serve as daemon

    options = daemon.ServeOptions(components, flags.socket, policy, flags.take_over, flags.metrics)
    daemon.serve(settings.load(flags.broker).broker, options)
    return 0
