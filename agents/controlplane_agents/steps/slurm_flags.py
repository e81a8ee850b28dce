"""What `sbatch` and `srun` both take, where that is more than our own flags do."""

import re
from collections.abc import Mapping

from controlplane_schemas.errors import UsageError
from controlplane_schemas.flags import Flag, gpu_count, node_count, task_count
from controlplane_schemas.units import one_of, parse_time

_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "SHELL")
IGNORED = "ignored"
"""Begins the key of a flag that cannot change the result."""


def ignored(*spellings: str) -> list[Flag]:
    return [Flag(each, "", key=f"{IGNORED} {re.findall('--[^ ]+', each)[0]}") for each in spellings]


def parse_node_range(text: str) -> tuple[int, int]:
    least, dash, most = text.partition("-")
    counts = node_count(least), node_count(most if dash else least)
    if counts[0] > counts[1]:
        raise UsageError(f"the range {text} is empty")
    return counts


def parse_typed_gpus(text: str) -> tuple[str, int]:
    """`2` or `a100:2`."""
    kind, _, count = text.strip().rpartition(":")
    return kind, gpu_count(count)


def parse_typed_gres(text: str) -> tuple[str, int]:
    """`gpu`, `gpu:2`, `gpu:a100`, `gpu:a100:2` or `none`."""
    if text.strip().lower() == "none":
        return "", 0
    match = re.fullmatch(r"(?:gres[:/])?gpu(?::(?![0-9]+$)([\w.-]+))?(?::([0-9]+))?", text.strip(), re.IGNORECASE)
    if not match:
        raise UsageError(f"{text[:40]!r} is not gpu[:TYPE][:N], and GPUs are the only such resource here")
    return match[1] or "", gpu_count(match[2] or "1")


def _distribution(text: str) -> str:
    """What follows a colon is about sockets and cores."""
    return one_of("block", "cyclic")(re.split("[:,]", text)[0].replace("*", "block"))


def _gpu_binding(text: str) -> str:
    if (how := text.strip().lower().removeprefix("verbose,")) not in ("none", "closest"):
        raise UsageError(f"{text[:40]!r} is not none or closest; give each task its own with --gpus-per-task")
    return how


def exported(environment: Mapping[str, str], text: str, always: tuple[str, ...] = ()) -> dict[str, str]:
    """What `--export` lets through: ALL, NONE, NAME or NAME=VALUE, with commas. `always` are prefixes."""
    items = [item for item in re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+""", text) if item.strip()]
    everything = any(item.strip().upper() == "ALL" for item in items)
    named = {*_LOGIN_VARIABLES, *map(str.strip, items)}
    kept = {
        name: value for name, value in environment.items() if everything or name in named or name.startswith(always)
    }
    assignments = (item.partition("=") for item in items if "=" in item.lstrip("= "))
    return {**kept, **{name.strip(): value for name, _, value in assignments}}


SLURM_FLAGS = (
    Flag(
        "-N --nodes N[-M]", "this many nodes; of a range, a job takes the fewest and a step the most", parse_node_range
    ),
    Flag("--tasks-per-node N", "", task_count, key="ntasks_per_node"),
    Flag("-G --gpus [TYPE:]N", "GPUs in all; TYPE is a node's label", parse_typed_gpus),
    Flag("--gpus-per-node [TYPE:]N", "GPUs on each node", parse_typed_gpus),
    Flag("--gpus-per-task [TYPE:]N", "GPUs for each task, which sees only its own", parse_typed_gpus),
    Flag("--gres gpu[:TYPE][:N]", "the same as --gpus-per-node", parse_typed_gres),
    Flag("--gpu-bind HOW", "none lets each task see all of the GPUs on its node", _gpu_binding),
    Flag(
        "-t --time TIME",
        "time limit: MINUTES, HH:MM:SS, DAYS-HH, 90s, 5m or 2h",
        lambda text: 0.0 if text.strip() == "-1" else parse_time(text),
    ),
    Flag("-m --distribution HOW", "deal ranks to nodes by block (the default) or cyclic", _distribution),
    Flag("--export LIST", "which variables to pass on: ALL (the default), NONE, NAME or NAME=VALUE"),
    Flag("-i --input FILE", "read standard input from FILE"),
    Flag("--open-mode HOW", "append to the output files, or truncate them", one_of("append", "truncate")),
    Flag("-Q --quiet", "print no notes"),
    *ignored(
        "-A --account NAME",
        "--acctg-freq LIST",
        "--comment TEXT",
        "--contiguous",
        "--cpu-freq HOW",
        "--gpu-freq HOW",
        "--gres-flags HOW",
        "--hint HOW",
        "--mail-type LIST",
        "--mail-user NAME",
        "--mem-bind HOW",
        "--nice [N]",
        "--ntasks-per-core N",
        "--ntasks-per-socket N",
        "-s --oversubscribe",
        "--profile LIST",
        "-q --qos NAME",
        "--switches N",
        "--threads-per-core N",
        "--time-min TIME",
        "--use-min-nodes",
        "-v --verbose",
        "--wckey NAME",
    ),
)
