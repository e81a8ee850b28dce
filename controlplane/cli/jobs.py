"""The commands that list jobs, wait for them and act on them."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, get_args, get_type_hints

from controlplane.cli.asking import ask_for_each, client_for
from controlplane.cli.attach import outcome
from controlplane.cli.parsing import Parser, checked, short_text
from controlplane.cli.terminal import duration, is_capable, print_json, print_json_list, print_table, say, tally
from controlplane.cli.waiting import wait_with_progress
from controlplane.client.client import Client, target
from controlplane.client.connecting import as_onlooker
from controlplane.client.results import Failure, Job
from controlplane.errors import Refused
from controlplane_schemas.units import one_of, parse_moment, parse_signal, parse_size, parse_time

_HEADING = ("ID", "NAME", "OWNER", "STATE", "TASKS", "TIME", "NODES", "NOTE")
_NODES_SHOWN = 3
_LONGEST_NAME = 32
_FAILURES_SHOWN = 20
_state = one_of(*get_args(get_type_hints(Job)["state"]))


def job_json(job: Job | Failure) -> dict[str, Any]:
    return {"index" if name == "element" else name: value for name, value in job._asdict().items()}


def wait(words: list[str]) -> int:
    parser = Parser("wait", "Wait for jobs to end. The exit code is that of the first listed job that failed.")
    parser.add_argument("jobs", nargs="*", metavar="ID")
    parser.add_argument("--all", action="store_true", help="all of your jobs that have not ended yet")
    parser.add_json()
    flags = parser.parse_intermixed_args(words)
    if bool(flags.jobs) == flags.all:
        parser.error("give either job ids or --all")
    with client_for(flags) as client:
        ended = wait_with_progress(client.session, client.settings, [*map(target, flags.jobs)], known=False)
        while flags.all and (live := client.jobs(own=True)):
            ended += wait_with_progress(client.session, client.settings, [target(job.id) for job in live], known=True)
    if not ended:
        say("you have no job that is pending or running; for those that have ended, see `cplane jobs --all`")
    if flags.json:
        print_json_list(map(job_json, ended))
    failed = [job for job in ended if job.state != "completed"]
    codes = [outcome(job) for job in failed[:_FAILURES_SHOWN]]
    if len(failed) > len(codes):
        say(f"{len(failed) - len(codes)} more did not complete; see `cplane jobs --all`")
    return codes[0] if codes else 0


def elapsed(job: Job) -> str:
    return "-" if job.started is None or job.state == "pending" else duration((job.ended or time.time()) - job.started)


def _row(job: Job) -> list[object]:
    more = len(job.nodes) - _NODES_SHOWN
    nodes = ",".join(job.nodes[:_NODES_SHOWN]) + (f",+{more}" if more > 0 else "")
    counts = tally(job.elements) if job.elements and job.state != "pending" else ""
    note = "; ".join(filter(None, (counts, job.message)))
    name = job.name if len(job.name) <= _LONGEST_NAME else job.name[: _LONGEST_NAME - 3] + "..."
    return [job.id, name, job.owner, job.state, job.ntasks, elapsed(job), nodes or "-", note]


def _states(text: str) -> list[str]:
    return [*map(_state, text.split(","))]


def jobs(words: list[str]) -> int:
    parser = Parser("jobs", "List the jobs that are pending or running.")
    parser.add_argument("-a", "--all", action="store_true", help="and those that have ended")
    parser.add_argument("--me", action="store_true", help="only your own")
    add, moment = parser.add_argument, checked(parse_moment)
    add("-u", "--user", type=short_text, help="only this user's")
    add(
        "-n",
        "--name",
        type=short_text,
        metavar="PATTERN",
        help="only those of this name, in which * and ? are wildcards",
    )
    add("-t", "--state", "--states", type=checked(_states), metavar="LIST", help="only those in these states")
    add("-S", "--since", type=moment, metavar="WHEN", help="not those that ended before: 2h, 7d, today, 2027-03-01")
    add("-E", "--until", type=moment, metavar="WHEN", help="not those that were submitted after")
    add("-w", "--watch", action="store_true", help="keep the list up to date, newest first; with --json, one a line")
    parser.add_json()
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        if flags.watch:
            client.status()  # This may start the embedded cluster, and say what is wrong.
            _watch(Client(as_onlooker(client.settings).broker, notify=say), flags)
        elif flags.json:
            print_json_list(map(job_json, _listed(client, flags)))
        else:
            print_table(_HEADING, map(_row, _listed(client, flags)), cut=True)
    return 0


def _listed(client: Client, flags: argparse.Namespace) -> Iterator[Job]:
    only = {"owner": flags.user, "name": flags.name, "states": flags.state, "since": flags.since, "until": flags.until}
    return client.iter_jobs(flags.all, flags.me, newest_first=flags.watch, **only)


def _watch(client: Client, flags: argparse.Namespace) -> None:
    from controlplane.cli import watch

    def title() -> str:
        status = client.status()
        return f"jobs: {tally(status.jobs)}; {status.cpus_used} of {status.cpus} CPUs in use"

    if is_capable(1) and not flags.json:
        watch.fill_screen(title, _HEADING, lambda: map(_row, _listed(client, flags)))
    for found in watch.changes(lambda: list(_listed(client, flags))):
        if flags.json:
            print_json([*map(job_json, found)])
        else:
            print_table(_HEADING, map(_row, found))
            print()


def cancel(words: list[str]) -> int:
    parser = Parser("cancel", "End jobs. Their tasks get SIGTERM, and SIGKILL 5 s later.")
    parser.add_argument("jobs", nargs="+", metavar="ID")
    parser.add_argument("-s", "--signal", type=checked(parse_signal), default="TERM", help="send this first instead")
    flags = parser.parse_intermixed_args(words)
    requests = [{"type": "job.cancel", **target(job), "signal": flags.signal} for job in flags.jobs]
    return ask_for_each(flags, requests, harmless="ended")


def _whole_jobs(command: str, description: str, words: list[str]) -> int:
    parser = Parser(command, description)
    parser.add_argument("jobs", nargs="+", metavar="ID")
    flags = parser.parse_intermixed_args(words)
    targets = [*map(target, flags.jobs)]
    if any(each["index"] is not None for each in targets):
        parser.error(f"{command} takes a whole array, not one element")
    return ask_for_each(
        flags, [{"type": f"job.{command}", "job": each["job"]} for each in targets], harmless="not_held"
    )


def hold(words: list[str]) -> int:
    return _whole_jobs("hold", "Start nothing more of these jobs until they are released.", words)


def release(words: list[str]) -> int:
    return _whole_jobs("release", "Let held jobs start.", words)


def rerun(words: list[str]) -> int:
    parser = Parser("rerun", "Submit an ended job again, with the environment that it had, and print the new id.")
    parser.add_argument("job", metavar="ID")
    parser.add_argument("--failed", action="store_true", help="only the elements that did not complete")
    parser.add_argument("--force", action="store_true", help="do not ask if a lost task may still be running")
    parser.add_argument("-t", "--time", type=checked(parse_time), help="a new time limit")
    parser.add_argument(
        "--mem", type=checked(parse_size), metavar="SIZE", help="a new limit for the memory on each node"
    )
    parser.add_argument("-W", "--wait", action="store_true", help="then wait, and exit with the job's code")
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        again = partial(client.rerun, flags.job, flags.failed, time=flags.time, mem=flags.mem)
        try:
            job = again(force=flags.force)
        except Refused as refusal:
            if not _is_wanted_all_the_same(refusal):
                return 1
            job = again(force=True)
        print(job, flush=True)
        return outcome(wait_with_progress(client.session, client.settings, [target(job)], True)[0]) if flags.wait else 0


def _is_wanted_all_the_same(refusal: Refused) -> bool:
    if refusal.code != "may_be_alive":
        raise refusal
    if not os.isatty(0):
        raise Refused(refusal.code, f"{refusal}; add --force to run it again all the same") from None
    say(f"{refusal}\nrun it again all the same? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def signal(words: list[str]) -> int:
    parser = Parser("signal", "Send a signal to the process group of each of a job's tasks.")
    parser.add_argument("signal", type=checked(parse_signal), metavar="SIGNAL", help="such as USR1, SIGUSR1 or 10")
    parser.add_argument("job", metavar="ID")
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        client.signal(flags.job, flags.signal)
    return 0
