"""The ledger that judges the other tests notices each broken promise."""

import os
import subprocess

from support.broker import wait_until
from support.ledger import Ledger


def test_the_ledger_tells_what_was_lost_repeated_or_run_at_once(tmp_path):
    ledger = Ledger(tmp_path)

    def start(name, attempt=1, work=":"):
        variables = {"PATH": os.environ["PATH"], "CPLANE_ATTEMPT": str(attempt), "CPLANE_NODE": "n"}
        return subprocess.Popen(ledger.command(name, work), env=variables, stdin=subprocess.PIPE)

    runs = {"fine": [1], "retried": [1, 2], "plain": [1, 2], "twice": [1, 1], "late": [2, 1], "ghost": [1]}
    for name, attempts in runs.items():
        for attempt in attempts:
            start(name, attempt).communicate()
    for name in ("cut", "reported"):
        start(name, work="exit").communicate()
    with start("both", work="read line"):
        wait_until(lambda: "both.0" in ledger.notes("start"), "the first attempt")
        start("both", 2).communicate()
    plain = {"fine.0", "plain.0", "cut.0", "reported.0", "never.0"}
    assert ledger.violations(plain, {"retried.0", "twice.0", "late.0", "both.0"}, lost={"reported.0"}) == [
        "both.0 had two attempts at once",
        "cut.0 was lost",
        "ghost.0 ran, but was never acknowledged",
        "late.0 started an attempt after a later one",
        "never.0 was lost",
        "plain.0 started twice",
        "twice.0 started twice",
    ]
