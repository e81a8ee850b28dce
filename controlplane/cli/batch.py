"""`batch`."""

import os
import sys

from controlplane import settings
from controlplane.cli.job_flags import JobParser
from controlplane.cli.launch import queue
from controlplane.cli.terminal import say
from controlplane.client.batch import BATCH_FLAGS, batch_submission, load_script, settled_flags
from controlplane.client.script import Script, read_script
from controlplane.client.spec import Origin
from controlplane_schemas.flags import Flag

_OWN_FLAGS = (Flag("--wrap COMMAND", "the script is this one line of sh"), Flag("--as-sbatch", ""))


class _BatchParser(JobParser):
    operands = "[SCRIPT [ARG ...]]"


def batch(words: list[str]) -> int:
    description = (
        "Queue a Slurm batch script, from a file or stdin, and print its id. Flags win over its #SBATCH lines."
    )
    parser = _BatchParser("batch", description, (*BATCH_FLAGS, *_OWN_FLAGS), abbreviations=True)
    flags, rest = parser.read(words)
    path, *arguments = rest[rest[:1] == ["--"] :] or ["-"]
    if "wrap" in flags and rest:
        parser.fail("give either --wrap or a script")
    if "wrap" in flags:
        script = Script("wrap", f"#!/bin/sh\n{flags['wrap']}\n")
    elif path != "-":
        script = load_script(path)
    elif os.isatty(0) and not rest:
        parser.fail("name a script, or pipe one in")
    else:
        script = read_script("the script", sys.stdin.buffer)
    chosen, given = settings.load(flags.get("broker")), settled_flags(script, flags, say)
    named = script._replace(name="sbatch") if path == "-" and "wrap" not in flags else script
    request = batch_submission(named, arguments, given, Origin(chosen))
    prefix = "Submitted batch job " if "as_sbatch" in given and "parsable" not in given else ""
    return queue(request, chosen, "wait" in given, prefix)
