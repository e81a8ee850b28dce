"""How nodes, accounts and jobs are named."""

from functools import lru_cache

NODE_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
NODE_NAME_RULE = "must be 1 to 64 letters, digits, '.', '_' or '-', and start with a letter or digit"

OWN_ACCOUNT_PREFIX = "cplane."
MANAGER_ACCOUNT, CONTROLLER_ACCOUNT, GATEWAY_ACCOUNT, ADMIN_ACCOUNT = (
    OWN_ACCOUNT_PREFIX + role for role in ("manager", "controller", "gateway", "admin")
)
"""The accounts that `cplane admin init` makes."""

_NODE_ACCOUNT_PREFIX = "node."
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-")


@lru_cache(1024)
def escape(name: str) -> str:
    """Make `name` one literal word of a routing key or a path: no dot, wildcard or slash survives."""
    return "".join(chr(byte) if byte in _PLAIN else f"%{byte:02X}" for byte in name.encode(errors="surrogatepass"))


def node_account(node: str) -> str:
    return _NODE_ACCOUNT_PREFIX + node


def node_of_account(account: str) -> str:
    return account.removeprefix(_NODE_ACCOUNT_PREFIX)


def is_node_account(account: str) -> bool:
    return account.startswith(_NODE_ACCOUNT_PREFIX)


def relay_address(token: str) -> str:
    """The abstract socket at which a keeper passes its tasks' commands on to the manager."""
    return f"\0cplane-{token}-relay"


def job_label(job: int, index: int | None) -> str:
    return str(job) if index is None else f"{job}_{index}"


def printable(text: str) -> str:
    """With escapes for whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
