"""Who may say what. The manager and the agents apply the same rules."""

from typing import TypedDict

from controlplane_schemas import names
from controlplane_schemas.names import is_node_account, node_account


class Trust(TypedDict):
    manager: str
    """The manager's broker account. It is also an admin and a gateway, and may speak for any node."""
    admins: list[str]
    gateways: list[str]


class Forbidden(Exception):
    """The sender is not allowed to say this."""


def trust_of(manager: str, admins: list[str], gateways: list[str]) -> Trust:
    if manager == names.MANAGER_ACCOUNT:
        admins, gateways = [*admins, names.ADMIN_ACCOUNT, names.CONTROLLER_ACCOUNT], [*gateways, names.GATEWAY_ACCOUNT]
    return {"manager": manager, "admins": admins, "gateways": gateways}


def caller(trust: Trust, account: str, acting_for: str | None) -> str:
    """The user behind a request that the broker took from `account`."""
    if is_node_account(account) and account != trust["manager"]:
        raise Forbidden(f"{account} is a node's account, and cannot give commands")
    if acting_for is None:
        return account
    if account != trust["manager"] and account not in trust["gateways"]:
        raise Forbidden(f"{account} may not act for others; list it with `cplane serve --gateway-account`")
    return acting_for


def is_admin(trust: Trust, user: str) -> bool:
    return user == trust["manager"] or user in trust["admins"]


def may_act_on(trust: Trust, user: str, owner: str) -> bool:
    return user == owner or is_admin(trust, user)


def speaks_for_node(trust: Trust, account: str, node: str) -> bool:
    return account == trust["manager"] or account == node_account(node)
