"""Reads each of the commands that a job finds on its PATH, and `cplane run`."""

import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

from controlplane_agents.steps.invocation import Handover, Invocation, Plan, Setting, Text, request_for
from controlplane_agents.steps.mpiexec import read_mpiexec
from controlplane_agents.steps.slurm_flags import SLURM_FLAGS, exported, ignored
from controlplane_agents.steps.variables import REMOTE_SHELL
from controlplane_schemas import limits
from controlplane_schemas.errors import UsageError
from controlplane_schemas.flags import LABEL, OVERLAP, PTY, TASK_FLAGS, Flag, FlagReader, Given, cpu_count, task_count
from controlplane_schemas.units import one_of, parse_job_id, parse_nodelist, whole_number

_STEP_FLAGS = (*(flag for flag in TASK_FLAGS if flag.key != "routing"), LABEL, PTY, OVERLAP)
_SRUN_FLAGS = (
    *_STEP_FLAGS,
    *SLURM_FLAGS,
    Flag("-n --ntasks N", "how many tasks (default: as many as the job has)", task_count),
    Flag("-c --cpus-per-task N", "CPUs for each task (default: the job's)", cpu_count),
    Flag("-O --overcommit", "run even with more tasks than the job has CPUs"),
    Flag("-K --kill-on-bad-exit [0|1]", "a rank that fails ends the others", one_of("0", "1")),
    Flag("-r --relative N", "begin at the job's node N, counted from 0", whole_number(limits.MAX_NODES, 0)),
    Flag("--jobid ID", ""),
    *ignored("--cpu-bind --cpu_bind HOW", "--mpi KIND", "-u --unbuffered", "--exact", "--exclusive [WHO]"),
    *ignored("-p --partition NAME", "-X --disable-status", "--quit-on-interrupt", "-W --wait SECONDS"),
)
_SRUN_VARIABLES: dict[str, tuple[str, Callable[[str], object]]] = {
    "SLURM_NTASKS": ("ntasks", task_count),
    "SRUN_CPUS_PER_TASK": ("cpus_per_task", cpu_count),
    "SLURM_OVERLAP": ("overlap", lambda text: text != "0"),
    "SLURM_KILL_BAD_EXIT": ("kill_on_bad_exit", str),
}
"""Defaults for flags, if the script has set them."""
_NO_CPLANE = "this user cannot run the node's installation of cplane"


class _StepReader(FlagReader):
    def show_help(self) -> NoReturn:
        rows = (f"  {' '.join([*flag.names, flag.placeholder or '']):<34}{flag.help}\n" for flag in self.flags)
        raise Text(f"usage: {self.command} [options] PROGRAM [ARG ...]\n\nRun a step in this job.\n\n{''.join(rows)}")


class _RunReader(_StepReader):
    def fail(self, message: str) -> NoReturn:
        # The command has read its flags once already, as those of a job.
        flag = message.removeprefix("there is no flag ")
        raise UsageError(
            f"inside a job, `cplane run` starts a step, which takes no {flag}; use `cplane submit` for a job"
        )


_RUN, _SRUN = _RunReader("cplane run", _STEP_FLAGS), _StepReader("srun", _SRUN_FLAGS, abbreviations=True)


def _read_run(call: Invocation, setting: Setting) -> Plan:
    given, rest = _RUN.read(call.words)
    return Plan(request_for(call, setting, given, *_RUN.split_programs(rest)), "label" in given)


def _read_srun(call: Invocation, setting: Setting) -> Plan:
    given, rest = _SRUN.read(call.words)
    if given.get("jobid", setting.job).strip() != setting.job:
        raise UsageError(f"a task of job {setting.job} cannot start a step in job {given['jobid'][:40]}")
    for name, (key, convert) in _SRUN_VARIABLES.items():
        if key not in given and (value := call.environment.get(name)) and value != setting.given.get(name):
            given[key] = _SRUN.converted(name, convert, value)
    if "export" in given:
        kept = exported(call.environment, given["export"], always=("SLURM_", "CPLANE_"))
        call = call._replace(environment=kept)
    if given.get("input") == "none":
        call = call._replace(has_input=False)
    _translate(given)
    request = request_for(call, setting, given, *_SRUN.split_programs(rest))
    return Plan(request, "label" in given, "quiet" in given, worst_code=True)


def _translate(given: Given) -> None:
    """From Slurm's flags to ours."""
    if "nodes" in given:
        given["nodes"], given["most_nodes"] = given["nodes"]
    if "gres" in given:
        given["gpus_per_node"] = given["gres"]
    for key in given.keys() & {"gpus", "gpus_per_node", "gpus_per_task"}:
        given[key] = given[key][1]
    given["keep_going"] = given.get("kill_on_bad_exit", "0") == "0"
    given["append"] = given.get("open_mode") == "append"
    given["broadcast"] = given.get("input") != "0" and "pty" not in given
    if given.get("input") in ("none", "all", "0"):
        del given["input"]
    for key in given.keys() & {"input", "output", "error"}:
        if given[key].isdecimal():
            raise UsageError(f"--{key} cannot choose a task; for a file of that name, write ./{given[key][:40]}")
    for key in ("output", "error"):
        if given.get(key) == "none":
            given[key] = "/dev/null"
        elif given.get(key) == "all":
            del given[key]
    for key, name in (("cpus_per_task", "SLURM_CPUS_PER_TASK"), ("gpu_bind", "SLURM_GPU_BIND")):
        if key in given:
            given["env"] = {name: str(given[key]), **given.get("env", {})}


def _read_remote_shell(call: Invocation, setting: Setting) -> Plan:
    """As ssh, for a library's own launcher: options, a node, and a command for a shell."""
    words = list(call.words)
    while words and words[0].startswith("-"):
        del words[0]
    if len(words) < 2:
        raise UsageError("give one of the job's nodes, and a command")
    given = {"ntasks": 1, "nodelist": words[:1], "overlap": True, "name": REMOTE_SHELL}
    request = request_for(call, setting, given, ["/bin/sh", "-c", " ".join(words[1:])], [])
    return Plan({**request, "bare": True})


def _as_cplane(*words: str) -> Handover:
    return Handover([sys.executable, "-P", "-E", "-m", "controlplane", *words], _NO_CPLANE)


def _read_sbatch(call: Invocation, _: Setting) -> Plan:
    raise _as_cplane("batch", "--as-sbatch", *call.words)


def _read_scancel(call: Invocation, _: Setting) -> Plan:
    for word in call.words:
        if word.startswith("-"):
            raise UsageError(f"only job ids work here, not {word[:40]}; see `cplane cancel` and `cplane signal`")
        parse_job_id(word)
    raise _as_cplane("cancel", *call.words)


def _read_scontrol(call: Invocation, _: Setting) -> Plan:
    match [*map(str.lower, call.words[:2])], call.words[2:]:
        case ["show", "hostnames" | "hostname"], listed:
            raise Text(_lines(parse_nodelist(",".join(listed) or call.environment.get("SLURM_JOB_NODELIST", ""))))
        case ["show", "job" | "jobid"], [job]:
            raise _as_cplane("show", job)
    raise UsageError("only `scontrol show hostnames [LIST]` and `scontrol show job ID` work here")


def _lines(items: Iterable[str]) -> str:
    return "".join(f"{item}\n" for item in items)


TOOLS: dict[str, Callable[[Invocation, Setting], Plan]] = {
    "srun": _read_srun,
    "mpiexec": read_mpiexec,
    "mpirun": read_mpiexec,
    REMOTE_SHELL: _read_remote_shell,
    "sbatch": _read_sbatch,
    "scancel": _read_scancel,
    "scontrol": _read_scontrol,
}
"""Those on the PATH."""


def plan_for(call: Invocation, setting: Setting) -> Plan:
    """Raises UsageError, Text or Handover if no step is to start."""
    return TOOLS.get(call.tool, _read_run)(call, setting)
