"""The flags of `serve` that set the manager's policy."""

import argparse
import re

from controlplane.cli.parsing import Parser, checked, count
from controlplane.errors import UsageError
from controlplane.manager.policy import ADMINS_ONLY, STOCK_CLASSES, Policy
from controlplane.scheduling.scheduler import DEFAULT_POLICY, POLICIES, JobClass
from controlplane_schemas.limits import MAX_INTEGER
from controlplane_schemas.units import one_of, parse_size, parse_time, whole_number

_SHORTEST_LOST_AFTER = 10
_SHORTEST_HISTORY = 3600
_CLASS_FORM = "NAME:priority=N,weight=N,preemptible,users=A+B"


def add_policy_flags(parser: Parser) -> None:
    add, size, time = parser.add_argument, checked(parse_size), checked(parse_time)
    add("--admin", action="append", default=[], metavar="USER", help="may act on all jobs; may be repeated")
    add("--gateway-account", action="append", default=[], metavar="NAME", help="an account that may act for users")
    add("--policy", type=checked(one_of(*POLICIES)), help=f"{', '.join(POLICIES)} (default: {DEFAULT_POLICY})")
    add("--class", action="append", default=[], dest="classes", metavar="CLASS", help=f"add or change: {_CLASS_FORM}")
    add("--share-quantum", type=size, metavar="SIZE", help="memory is given out in multiples of this (256M)")
    add("--default-mem-per-cpu", type=size, metavar="SIZE", help="for jobs that ask for none (default: no limit)")
    add("--max-jobs", type=count(MAX_INTEGER), metavar="N", help="a user's pending and running jobs (250,000)")
    add("--lost-after", type=time, metavar="TIME", help="give up a silent node's tasks (5m)")
    add("--keep-history", type=time, metavar="TIME", help="forget ended jobs and events after this (90d; 0: never)")


def parse_classes(texts: list[str]) -> tuple[dict[str, JobClass], dict[str, frozenset[str]]]:
    classes, users = dict(STOCK_CLASSES), dict(ADMINS_ONLY)
    for text in texts:
        name, _, items = text.partition(":")
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise UsageError(f"{text[:40]!r} is not {_CLASS_FORM}")
        changed = classes.get(name, JobClass())
        for key, _, value in (item.strip().partition("=") for item in items.split(",") if item):
            if key == "priority":
                changed = changed._replace(priority=whole_number(1000, 0)(value))
            elif key == "weight":
                changed = changed._replace(weight=whole_number(1_000_000)(value))
            elif key == "preemptible":
                changed = changed._replace(preemptible=one_of("yes", "no")(value or "yes") == "yes")
            elif key == "users" and value == "all":
                users.pop(name, None)
            elif key == "users":
                users[name] = frozenset(value.split("+"))
            else:
                raise UsageError(f"a class has no {key[:40]!r}; write {_CLASS_FORM}")
        classes[name] = changed
    return classes, users


def policy_from(parser: Parser, flags: argparse.Namespace) -> Policy:
    try:
        classes, users = parse_classes(flags.classes)
    except UsageError as error:
        parser.error(f"--class: {error}")
    given = {
        "scheduling": flags.policy,
        "share_quantum_mib": flags.share_quantum,
        "default_mib_per_cpu": flags.default_mem_per_cpu,
        "max_jobs_a_user": flags.max_jobs,
        "lost_after": flags.lost_after,
        "keep_history": float("inf") if flags.keep_history == 0 else flags.keep_history,
    }
    policy = Policy(
        {"manager": "", "admins": flags.admin, "gateways": flags.gateway_account},
        classes=classes,
        class_users=users,
        **{name: value for name, value in given.items() if value is not None},
    )
    if policy.lost_after < _SHORTEST_LOST_AFTER:
        parser.error(f"--lost-after must be at least {_SHORTEST_LOST_AFTER}s")
    if policy.keep_history < _SHORTEST_HISTORY:
        parser.error("--keep-history must be at least 1h")
    if not policy.share_quantum_mib:
        parser.error("--share-quantum must be at least 1M")
    return policy
