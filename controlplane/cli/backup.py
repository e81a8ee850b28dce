"""`backup` and `restore`."""

import os

from controlplane import settings
from controlplane.cli.asking import client_for
from controlplane.cli.parsing import Parser
from controlplane.cli.terminal import say
from controlplane.client import embedded


def backup(words: list[str]) -> int:
    parser = Parser("backup", "Copy the running cluster's store to a file. It holds every job's environment.")
    parser.add_argument("file", metavar="FILE")
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        client.backup(flags.file)
    return 0


def restore(words: list[str]) -> int:
    parser = Parser("restore", "Make a backup the store of this machine's manager, which must not be running.")
    parser.add_argument("file", metavar="FILE")
    flags = parser.parse_args(words)
    is_embedded = settings.load(flags.broker).broker is None
    from controlplane.journal.restoring import restore_into

    kept = restore_into(embedded.folder() if is_embedded else os.path.join(settings.home(), "manager"), flags.file)
    say(
        f"restored the store of {'the embedded cluster' if is_embedded else 'the manager'}"
        + (f"; the old one is in {kept}" if kept else "")
    )
    if not is_embedded:
        say("start `cplane serve`; if no other manager's store is left, add --take-over")
    return 0
