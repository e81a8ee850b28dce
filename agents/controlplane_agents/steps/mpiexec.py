"""`mpiexec` and `mpirun` in a script. With the usual flags they are a step, which serves any MPI library.

With any other flag the library's own launcher takes over, and reaches the job's nodes through our remote shell.
"""

from controlplane_agents.steps.invocation import Handover, Invocation, Plan, Setting, request_for
from controlplane_schemas.errors import UsageError
from controlplane_schemas.flags import Given, task_count

_VALUES = {
    **dict.fromkeys(("oversubscribe", "allow-run-as-root", "genvall"), 0),
    **dict.fromkeys(("n", "np", "c", "N", "ppn", "npernode", "perhost", "wdir", "wd", "x", "map-by", "bind-to"), 1),
    **dict.fromkeys(("genv", "env", "mca"), 2),
}
"""How many each flag takes. One dash or two may come before its name."""
_MAPPINGS = {"node": "cyclic", "slot": "block", "core": "block"}


def read_mpiexec(call: Invocation, setting: Setting) -> Plan:
    segments: list[list[str]] = [[]]
    for word in call.words:
        segments.append([]) if word == ":" else segments[-1].append(word)
    (given, command), *others = (_read_segment(call, words) for words in segments)
    if others and not ("ntasks" in given and all(each.keys() == {"ntasks"} for each, _ in others)):
        raise _not_ours(call, "flags for one of several programs")
    request = request_for(call, setting, given, command, [(each["ntasks"], argv) for each, argv in others])
    if "width" in request:
        request["width"] = "slots"
    return Plan(request)


def _read_segment(call: Invocation, words: list[str]) -> tuple[Given, list[str]]:
    given: Given = {}
    while words and words[0].startswith("-"):
        flag, name = words[0], words[0].lstrip("-")
        if flag == "--":
            words = words[1:]
            break
        if name not in _VALUES or len(words) <= _VALUES[name]:
            raise _not_ours(call, flag[:40])
        values, words = words[1 : 1 + _VALUES[name]], words[1 + _VALUES[name] :]
        try:
            _take_flag(call, given, name, values)
        except UsageError as error:
            raise UsageError(f"{flag}: {error}") from None
    if not words:
        raise UsageError("name a program to run")
    return given, words


def _take_flag(call: Invocation, given: Given, name: str, values: list[str]) -> None:
    match name, *values:
        case "n" | "np" | "c", count:
            given["ntasks"] = task_count(count)
        case "N" | "ppn" | "npernode" | "perhost", count:
            given["ntasks_per_node"] = task_count(count)
        case "wdir" | "wd", folder:
            given["chdir"] = folder
        case ("oversubscribe",):
            given["overcommit"] = True
        case "x", assignment if "=" in assignment.lstrip("="):
            given.setdefault("env", {}).update([assignment.split("=", 1)])
        case "genv" | "env", variable, value if "=" not in variable:
            given.setdefault("env", {})[variable] = value
        case "mca", parameter, value:
            given.setdefault("env", {})[f"OMPI_MCA_{parameter}"] = value
        case "map-by", how if how in _MAPPINGS:
            given["distribution"] = _MAPPINGS[how]
        case "map-by" | "genv" | "env", value, *_:
            raise _not_ours(call, f"-{name} {value[:40]}")


def _not_ours(call: Invocation, what: str) -> Handover:
    return Handover([call.tool, *call.words], f"{what} needs the MPI library's own {call.tool}, and PATH has none")
