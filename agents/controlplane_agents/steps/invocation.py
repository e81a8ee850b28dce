"""What a command inside a job has been told, and the step that its flags ask for."""

import posixpath
import re
from typing import Any, NamedTuple, cast

from controlplane_schemas import limits
from controlplane_schemas.errors import UsageError
from controlplane_schemas.events.calls import StepRequest
from controlplane_schemas.events.jobs import JobSpec, Program, Window
from controlplane_schemas.flags import Given, check_one_way_for_memory
from controlplane_schemas.names import NODE_NAME
from controlplane_schemas.wire import to_json

_FIELDS = {
    **{name: name for name in ("name", "cpus_per_task", "nodes", "nodelist", "exclude", "overcommit", "distribution")},
    **{name: name for name in ("gpus", "gpus_per_node", "gpus_per_task", "output", "error", "input", "keep_going")},
    "ntasks_per_node": "tasks_per_node",
    "mem": "memory_per_node",
    "mem_per_task": "memory_per_task",
    "time": "time_limit",
    "signal": "warning",
    "most_nodes": "most_nodes",
    "append": "append",
    "broadcast": "broadcast",
}
"""Each flag's key, with its field in a spec."""
_LONGEST = {
    **dict.fromkeys(("cwd", "output", "error", "input"), limits.MAX_PATH_LENGTH),
    "name": limits.MAX_NAME_LENGTH,
}


class Invocation(NamedTuple):
    tool: str
    words: list[str]
    cwd: str
    umask: int
    has_input: bool
    window: Window
    environment: dict[str, str]


class Setting(NamedTuple):
    """Of the task that runs the command."""

    job: str
    spec: JobSpec
    """Its step's, with the job's environment."""
    given: dict[str, str]
    """The variables that the keeper added for it. A step gets its own in their place."""


class Plan(NamedTuple):
    request: StepRequest
    label: bool = False
    quiet: bool = False
    worst_code: bool = False
    """It exits with the highest code of any rank, and not that of the first to fail."""


class Text(Exception):
    """The command only prints this."""


class Handover(Exception):
    """The command is another program's to carry out."""

    def __init__(self, argv: list[str], failure: str) -> None:
        super().__init__(failure)
        self.argv = argv


def request_for(
    call: Invocation, setting: Setting, given: Given, command: list[str], others: list[tuple[int, list[str]]]
) -> StepRequest:
    """All of it is checked here, since one invalid request would spoil the report that carries it."""
    programs: list[Program] = [{"argv": command, "tasks": given.get("ntasks", 1)}]
    programs += [{"argv": argv, "tasks": tasks} for tasks, argv in others]
    spec: dict[str, Any] = {field: given[key] for key, field in _FIELDS.items() if key in given}
    spec.update(programs=programs, cwd=posixpath.join(call.cwd, given.get("chdir", "")).rstrip("/") or "/")
    spec.update(umask=call.umask, stdin="pty" in given or (call.has_input and "input" not in given))
    if "pty" in given:
        spec["terminal"] = call.window
    check_one_way_for_memory(given)
    if "mem_per_cpu" in given:
        cpus = given.get("cpus_per_task") or setting.spec.get("cpus_per_task", 1)
        spec["memory_per_task"] = min(given["mem_per_cpu"] * cpus, limits.MAX_MEMORY_MIB)
    base = setting.spec.get("env", {})
    wanted = {**call.environment, **given.get("env", {})}
    changed = {name: value for name, value in wanted.items() if value not in (base.get(name), setting.given.get(name))}
    request: StepRequest = {
        "spec": cast(JobSpec, spec),
        "changes": {"set": {**changed, **given.get("env", {})}, "unset": [name for name in base if name not in wanted]},
        "overlap": given.get("overlap", False),
        "first_node": given.get("relative", 0),
    }
    if not (others or "ntasks" in given):
        request["width"] = "tasks"
    _check(request)
    return request


def _check(request: StepRequest) -> None:
    spec: Any = request["spec"]
    for field, longest in _LONGEST.items():
        if field in spec and not 0 < len(spec[field]) <= longest:
            raise UsageError(f"the step's {field.replace('cwd', 'folder')} must have 1 to {longest:,} characters")
    for name in (*spec.get("nodelist", ()), *spec.get("exclude", ())):
        if not re.fullmatch(NODE_NAME, name):
            raise UsageError(f"{name[:70]!r} is not the name of a node")
    if (
        len(spec["programs"]) > limits.MAX_PROGRAMS
        or sum(each["tasks"] for each in spec["programs"]) > limits.MAX_TASKS
    ):
        raise UsageError(f"a step takes at most {limits.MAX_PROGRAMS:,} programs and {limits.MAX_TASKS:,} tasks")
    if (size := len(to_json(request))) > limits.MAX_STEP_BYTES:
        excess = f"the step's arguments and new variables take {size:,} bytes"
        raise UsageError(f"{excess}, and the limit is {limits.MAX_STEP_BYTES:,}; pass large input in a file")
