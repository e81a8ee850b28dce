"""`admin`: the accounts and certificates of a secured cluster."""

import argparse
import os
import re
import shlex
import socket

from controlplane.cli.parsing import Parser, checked, count
from controlplane.cli.terminal import print_json_list, print_table, say
from controlplane.deployment.site import NotTold, Site, opened
from controlplane.errors import ControlPlaneError, UsageError
from controlplane_schemas import names
from controlplane_schemas.units import parse_nodelist

_USAGE = """cplane admin init [--host NAME ...] [--port N] [--compose FILE | --ctl COMMAND]
       cplane admin add-user NAME ... | add-node NAME ... | revoke ACCOUNT | list"""


def _host(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9:][A-Za-z0-9.:_-]{0,252}", text):
        raise UsageError(f"{text[:60]!r} is not a host name or an IP address")
    return text


def _user_account(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", name):
        raise UsageError(f"{name[:70]!r} is not a user's name: use 1 to 64 letters, digits and '_.@-'")
    if names.is_node_account(name) or name.startswith(names.OWN_ACCOUNT_PREFIX) or name == "guest":
        raise UsageError(f"{name} is kept for the cluster's or the broker's own use")
    return name


def _node_account(name: str) -> str:
    if not re.fullmatch(names.NODE_NAME, name):
        raise UsageError(f"a node's name {names.NODE_NAME_RULE}")
    return names.node_account(name)


def _parse(words: list[str]) -> argparse.Namespace:
    parser = Parser("admin", "Make and change the secrets, certificates and broker accounts of a cluster.", _USAGE)
    add = parser.add_argument
    add("action", choices=["init", "add-user", "add-node", "revoke", "list"])
    add("names", nargs="*", metavar="NAME", help="nodes may be given as n[1-4]")
    add(
        "--dir", default=os.environ.get("CPLANE_ADMIN_DIR") or "cluster", help="default: CPLANE_ADMIN_DIR, or ./cluster"
    )
    add(
        "--host",
        type=checked(_host),
        action="append",
        help="a name of the broker's; may be repeated (default: this machine's)",
    )
    add("--port", type=count(65535), metavar="N", help="the broker's TLS port (default: 5671)")
    add("--compose", metavar="FILE", help="the broker runs from this compose file")
    add("--ctl", metavar="COMMAND", help="or else, how to run its rabbitmqctl (default: rabbitmqctl)")
    parser.add_json()
    flags = parser.parse_intermixed_args(words)
    if bool(flags.names) == (flags.action in ("init", "list")) or (flags.action == "revoke" and flags.names[1:]):
        parser.error(f"{flags.action} takes {'no name' if flags.action in ('init', 'list') else 'a name'}")
    if flags.action != "init" and any((flags.host, flags.port, flags.compose, flags.ctl)):
        parser.error("--host, --port, --compose and --ctl are for init, which may be run again")
    return flags


def _init(site: Site, flags: argparse.Namespace) -> None:
    record = site.record
    record["hosts"], record["port"] = flags.host or record["hosts"], flags.port or record["port"]
    if flags.compose:
        record["ctl"] = [
            "docker",
            "compose",
            "-f",
            os.path.abspath(flags.compose),
            "exec",
            "-T",
            "broker",
            "cplane-broker",
            "ctl",
        ]
    try:
        record["ctl"] = shlex.split(flags.ctl or "") or record["ctl"]
    except ValueError as error:
        raise UsageError(f"--ctl: {error}") from None
    site.save()
    site.issue_certificate()
    site.save()  # Which hands the new files to the broker's user.
    say(f"the secrets for a broker at {', '.join(record['hosts'])} are in {site.folder}; next: cplane admin add-node")


def _add(site: Site, flags: argparse.Namespace) -> None:
    is_node = flags.action == "add-node"
    given = [node for each in flags.names for node in parse_nodelist(each)] if is_node else flags.names
    accounts = [*map(_node_account if is_node else _user_account, given)]
    for account in accounts:
        site.add(account, "node" if is_node else "user")
    site.save()
    print(*map(site.folder_of, accounts), sep="\n", flush=True)
    try:
        site.tell_broker()
    except NotTold as error:
        say(f"the broker will learn this when it starts; if it is running, mend this and repeat the command: {error}")


def _revoke(site: Site, account: str) -> None:
    site.revoke(account)
    site.save()
    try:
        site.tell_broker(disconnect=account)
    except NotTold as error:
        raise ControlPlaneError(
            f"the old password works until the broker restarts, or this succeeds: {error}"
        ) from None
    if site.record["accounts"][account]["password"]:
        say(f"{account} has a new password in {site.folder_of(account)}; restart what uses it")


def admin(words: list[str]) -> int:
    flags = _parse(words)
    with opened(flags.dir, [socket.gethostname()] if flags.action == "init" else None) as site:
        if flags.action == "init":
            _init(site, flags)
        elif flags.action == "revoke":
            _revoke(site, flags.names[0])
        elif flags.action != "list":
            _add(site, flags)
        else:
            rows = [
                (name, each["kind"], site.folder_of(name))
                for name, each in site.record["accounts"].items()
                if each["password"]
            ]
            if flags.json:
                print_json_list(dict(zip(("account", "kind", "folder"), row, strict=True)) for row in rows)
            else:
                print_table(("ACCOUNT", "KIND", "FOLDER"), rows)
    return 0
