"""Turns a batch script, its directives and the options that override them into the job that is sent."""

import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from controlplane.client.demands import parse_constraint, parse_dependencies
from controlplane.client.script import Script, read_script
from controlplane.client.spec import Origin, StrPath, absolute_folder, job_options, submission
from controlplane.errors import UsageError
from controlplane_agents.steps.slurm_flags import IGNORED, SLURM_FLAGS, exported, ignored
from controlplane_schemas.flags import JOB_FLAGS, Flag, FlagReader, Given, check_one_way_for_memory, cpu_count
from controlplane_schemas.units import one_of, parse_size

DEFAULT_OUTPUT = "slurm-%j.out"


def _checked(parse: Callable[[str], object]) -> Callable[[str], str | None]:
    """So that a fault is reported with its line. An empty value, as from an unset variable, asks for nothing."""
    return lambda text: (parse(text), text)[1] if text.strip() else None


def _help_of(name: str) -> str:
    return next(flag.help for flag in JOB_FLAGS if name in flag.names)


BATCH_FLAGS = (
    *SLURM_FLAGS,
    Flag("-d --dependency WHEN:ID", _help_of("-d"), _checked(parse_dependencies)),
    Flag("-C --constraint LABELS", _help_of("-C"), _checked(parse_constraint)),
    Flag("-o --output FILE", f"default: {DEFAULT_OUTPUT}; expands %j %A %a %x %N %u"),
    Flag("-J --job-name NAME", "default: the script's name", key="name"),
    Flag("--exclusive [user]", _help_of("--exclusive"), one_of("user", "mcs")),
    Flag("--cpus-per-gpu N", "CPUs for each GPU", cpu_count),
    Flag("--mem-per-gpu SIZE", "memory for each GPU", parse_size),
    Flag("--no-requeue", "if it is preempted, do not start it again"),
    Flag("--ignore-pbs", "take #PBS and #BSUB lines for comments"),
    Flag("-W --wait", "then wait, and exit with the job's code"),
    Flag("--parsable", ""),
    *ignored("--requeue", "--get-user-env [HOW]", "--kill-on-invalid-dep YES", "--wait-all-nodes N", "--prefer LIST"),
)
"""Besides those of any job."""
_RIVALS = ({"mem", "mem_per_cpu", "mem_per_task", "mem_per_gpu"}, {"gpus", "gpus_per_node", "gpus_per_task", "gres"})
_FROM_VARIABLES = {
    **{name: name for name in ("account", "constraint", "error", "export", "gpus", "gres", "output", "partition")},
    **{name: name for name in ("qos", "reservation", "signal", "job-name", "mem-per-cpu", "gpus-per-node")},
    "timelimit": "time",
    "mem-per-node": "mem",
    "array-inx": "array",
}
"""What follows SBATCH_ in a variable's name, with the flag that it stands for."""
_ECHOED = {
    **{key: key for key in ("ntasks_per_node", "cpus_per_task", "mem_per_cpu", "mem_per_gpu", "cpus_per_gpu")},
    **{key: key for key in ("gpus", "gpus_per_node", "gpus_per_task", "gpu_bind", "distribution")},
    **{key: f"job_{key}" for key in ("partition", "dependency")},
    **{f"{IGNORED} --{key}": f"job_{key}" for key in ("account", "qos")},
    **{f"{IGNORED} --ntasks-per-{unit}": f"ntasks_per_{unit}" for unit in ("core", "socket")},
    "mem": "mem_per_node",
    "export": "export_env",
}
"""The flags whose values a script can read, with what follows SLURM_ in the variable's name."""


class _Directives(FlagReader):
    def __init__(self) -> None:
        super().__init__("cplane batch", (*JOB_FLAGS, *BATCH_FLAGS), abbreviations=True)

    def show_help(self) -> NoReturn:
        self.fail("--help is no directive")

    def of_script(self, script: Script) -> Given:
        words, given = script.directive_words(), Given()
        rest = [word.text for word in reversed(words)]
        while rest:
            line = words[-len(rest)].line
            if not rest[-1].startswith("-") or rest[-1] in ("-", "--"):
                raise script.fault(line, f"{rest[-1][:40]!r} is not a flag; write --name=value, and quote any spaces")
            try:
                self.take_flag(rest, given)
            except UsageError as error:
                raise script.fault(line, str(error)) from None
        return given

    def of_environment(self) -> Given:
        given = Given()
        for name, flag in _FROM_VARIABLES.items():
            variable = f"SBATCH_{name.upper().replace('-', '_')}"
            try:
                if value := os.environ.get(variable):
                    self.take_flag([f"--{flag}={value}"], given)
            except UsageError as error:
                raise UsageError(f"{variable}: {error}") from None
        return given


def load_script(path: StrPath) -> Script:
    name = os.fspath(path)
    found = name if os.path.exists(name) else shutil.which(name, os.R_OK) or name
    try:
        with open(found, "rb") as file:
            return read_script(name, file)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None


def settled_flags(script: Script, overrides: Given, notify: Callable[[str], None]) -> Given:
    """The command line wins over SBATCH_* variables, and they win over directives."""
    reader, given = _Directives(), Given()
    for layer in (reader.of_script(script), reader.of_environment(), overrides):
        beaten = {key for rivals in _RIVALS if rivals & layer.keys() for key in rivals}
        environment = {**given.get("env", {}), **layer.get("env", {})}
        given = {**{key: value for key, value in given.items() if key not in beaten}, **layer, "env": environment}
    if "ignore_pbs" not in given:
        script.refuse_other_systems()
    if "quiet" not in given:
        if unused := [key.split()[1] for key in given if key.startswith(IGNORED)]:
            notify(f"ignored, since {'they do' if unused[1:] else 'it does'} nothing here: {', '.join(unused)}")
        if lines := script.passed_over():
            where = f"{script.name}, line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:10]))}"
            notify(f"{where}: not read, since a directive begins its line with #SBATCH, before the first command")
    return {key: value for key, value in given.items() if value is not None}


def batch_submission(script: Script, arguments: Sequence[StrPath], given: Given, origin: Origin) -> dict[str, Any]:
    """`given` comes from `settled_flags`."""
    options = {"output": DEFAULT_OUTPUT, **given, "exclusive": bool(given.get("exclusive"))}
    extra = {"append": given.get("open_mode") == "append", **{key: given.get(key) for key in ("input", "no_requeue")}}
    extra["most_nodes"] = _settle_nodes(options)
    _settle_gpus(options)
    if "export" in given:
        origin.environment = exported(origin.environment, given["export"])
    counted = "ntasks" in given or "ntasks_per_node" in given
    variables = {f"SLURM_{name.upper()}": _as_written(given[key]) for key, name in _ECHOED.items() if key in given}
    variables.update(SLURM_SUBMIT_DIR=absolute_folder(None), SLURM_SUBMIT_HOST=os.uname().nodename)
    for key in given.keys() & {"mem", "mem_per_cpu"}:  # The Client's may be text.
        variables[f"SLURM_{_ECHOED[key].upper()}"] = str(parse_size(str(given[key])))
    if given.get("overcommit"):
        variables["SLURM_OVERCOMMIT"] = "1"
    extra["batch"] = {"script": script.runnable, "variables": variables, "fills": not counted}
    command = [script.name, *arguments]
    request = submission(command, job_options(options), origin, **{key: value for key, value in extra.items() if value})
    if counted:
        variables.update(dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(request["spec"]["programs"][0]["tasks"])))
    return request


def _as_written(value: Any) -> str:
    return ":".join(str(part) for part in value if part != "") if isinstance(value, tuple) else str(value)


def _settle_nodes(options: Given) -> int | None:
    """Returns the most that it may have, if that is a range. As in Slurm, no node is left without a task."""
    if "nodes" not in options:
        return None
    least, most = options["nodes"] if isinstance(options["nodes"], tuple) else (options["nodes"],) * 2
    options["nodes"] = min(least, options.get("ntasks") or least)
    return most if most > least else None


def _settle_gpus(options: Given) -> None:
    if "gres" in options:
        options.setdefault("gpus_per_node", options["gres"])
    for key in sorted(options.keys() & {"gpus", "gpus_per_node", "gpus_per_task"}):
        kind, options[key] = options[key] if isinstance(options[key], tuple) else ("", options[key])
        if kind:
            terms = [
                *(parse_constraint(options["constraint"]) if "constraint" in options else ()),
                f"{kind}|gpu={kind}",
            ]
            options["constraint"] = "&".join(f"({term})" for term in terms)
    if not options.keys() & {"cpus_per_gpu", "mem_per_gpu"}:
        return
    nodes = options.get("nodes", 1)
    tasks = options.get("ntasks") or nodes * options.get("ntasks_per_node", 1)
    gpus = options.get("gpus") or nodes * options.get("gpus_per_node", 0) or tasks * options.get("gpus_per_task", 0)
    if not gpus:
        raise UsageError("--cpus-per-gpu and --mem-per-gpu need GPUs; ask for some with --gpus or --gres")
    if "cpus_per_gpu" in options:
        options.setdefault("cpus_per_task", -(-gpus * options["cpus_per_gpu"] // tasks))
    if "mem_per_gpu" in options:
        check_one_way_for_memory(options)
        options["mem_per_task"] = -(-gpus * options["mem_per_gpu"] // tasks)
