"""Turns a command and its options into the job that is sent."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from controlplane.errors import UsageError
from controlplane.settings import Settings
from controlplane_schemas import limits
from controlplane_schemas.units import parse_nodelist, parse_time, parse_warning
from controlplane_schemas.wire import to_json

StrPath = str | os.PathLike[str]
Command = Sequence[StrPath]
_ENVELOPE_BYTES = 1024
_DEMANDS = ("mem", "gpus", "constraint", "dependency", "each_line")
"""How the options begin that `demands` reads. A command without any does not load it."""
_ALSO_CALLED = {"cpus": "cpus_per_task", "cwd": "chdir", "memory": "mem", "timeout": "time"}
_NOT_PASSED_ON = ("CPLANE_BROKER", "CPLANE_SETTINGS")


class JobOptions(TypedDict, total=False):
    """Each is the CLI's flag of that name. None means the default."""

    ntasks: int | None
    nodes: int | None
    ntasks_per_node: int | None
    cpus_per_task: int | None
    time: float | str | None
    """Seconds, or text as the CLI takes it."""
    mem: int | str | None
    """MiB, or text as the CLI takes it. So are the next two."""
    mem_per_task: int | str | None
    mem_per_cpu: int | str | None
    gpus: int | None
    gpus_per_node: int | None
    gpus_per_task: int | None
    constraint: str | None
    name: str | None
    nodelist: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    partition: str | None
    signal: str | Mapping[str, Any] | None
    """As the CLI takes it: `USR1@60`."""
    exclusive: bool
    overcommit: bool
    distribution: Literal["block", "cyclic"] | None
    routing: Literal["direct", "debruijn"] | None
    chdir: StrPath | None
    env: Mapping[str, str] | None
    """Added to this process's environment."""
    output: StrPath | None
    error: StrPath | None
    array: str | Iterable[int] | None
    each_line: StrPath | Iterable[str] | None
    """A file, or the lines themselves."""
    dependency: str | None
    retries: int | None
    service: bool
    hold: bool
    job_class: str | None
    """The flag is --class."""
    reservation: str | None
    keep_going: bool
    also: Sequence[tuple[int, Command]]
    """More programs in the same launch, each with its number of tasks."""


def job_options(given: Mapping[str, Any]) -> JobOptions:
    """Those of a command's flags that describe the job."""
    return cast(JobOptions, {key: value for key, value in given.items() if key in JobOptions.__optional_keys__})


def _nodes(listed: str | Sequence[str] | None) -> list[str] | None:
    return parse_nodelist(listed) if isinstance(listed, str) else list(listed) if listed else None


def _logins(broker: str | None) -> set[str]:
    """The USER:PASSWORD of each URL in a list."""
    return {login for url in (broker or "").split("://")[1:] if ":" in (login := url.rpartition("@")[0])}


def _without(login: str, environment: dict[str, str]) -> dict[str, str]:
    """Under any name, a variable that holds a URL with this login, or just its password, stays here."""
    from urllib.parse import unquote

    account, _, password = login.partition(":")
    bare = {password, unquote(password)} - {account, ""}  # As with guest:guest, a user's name is no secret.
    return {name: value for name, value in environment.items() if f"{login}@" not in value and value not in bare}


class Origin:
    """What jobs take from the process that submits them, as it is at one moment."""

    def __init__(self, settings: Settings) -> None:
        self.routing = settings.routing
        self.environment = {name: value for name, value in os.environ.items() if name and name not in _NOT_PASSED_ON}
        for login in _logins(settings.broker) | _logins(os.environ.get("CPLANE_BROKER")):
            self.environment = _without(login, self.environment)
        self.environment_size = len(to_json(self.environment))
        with open("/proc/self/status", "rb") as status:  # os.umask would change it for other threads.
            self.umask = int(status.read().partition(b"Umask:")[2].split(maxsplit=1)[0], 8)


def absolute_folder(chdir: StrPath | None) -> str:
    if chdir is not None and os.path.isabs(chdir):
        return os.fspath(chdir)
    try:
        here = os.getcwd()
    except OSError:
        raise UsageError("the current folder no longer exists; change to another, or name one with -D") from None
    # Through its symbolic links, a shared folder often has the same name on every node.
    logical = os.environ.get("PWD", "")
    if os.path.isabs(logical) and os.path.realpath(logical) == here:
        here = logical
    return here if chdir is None else os.path.join(here, chdir)


def _argv(command: Command) -> list[str]:
    if isinstance(command, str | bytes) or not command:
        raise UsageError('the command must be a list of words, such as ["echo", "hello"]')
    try:
        return [os.fspath(word) for word in command]
    except TypeError as error:
        raise UsageError(f"each word of the command must be text: {error}") from None


def _array(array: str | Iterable[int] | None) -> str | None:
    if array is None or isinstance(array, str):
        return array
    if not isinstance(array, Iterable):
        raise UsageError(f'the array must be indexes, such as range({array!r:.20}), [1, 5] or "1-10"')
    if isinstance(array, range) and array:
        return f"{min(array[0], array[-1])}-{max(array[0], array[-1])}:{abs(array.step)}"
    if listed := ",".join(map(str, array)):
        return listed
    raise UsageError("the array is empty")


def check_size(value: object, what: str, besides: int = 0) -> int:
    """Its own size, if it fits in a command."""
    try:
        own = len(to_json(value))
    except (TypeError, ValueError) as fault:
        raise UsageError(f"an option has a value that cannot be sent: {fault}") from None
    if (size := own + besides + _ENVELOPE_BYTES) > limits.MAX_COMMAND_BYTES:
        excess = f"{what} take {size:,} bytes, and the limit is {limits.MAX_COMMAND_BYTES:,}"
        raise UsageError(f"{excess}; pass large input in a file")
    return own


def check_options(options: JobOptions) -> None:
    if unknown := options.keys() - JobOptions.__optional_keys__:
        from controlplane_schemas.spelling import did_you_mean

        name = min(unknown)
        guess = did_you_mean(_ALSO_CALLED.get(name, name), JobOptions.__optional_keys__)
        raise TypeError(f"unexpected job option {name!r}; {guess}".rstrip("; "))
    for name, value in (options.get("env") or {}).items():
        if not isinstance(value, str):
            raise UsageError(f"the value of {name} in env must be text, and not {value!r:.40}")


def submission(command: Command, options: JobOptions, origin: Origin, **extra: Any) -> dict[str, Any]:
    check_options(options)
    nodelist, ntasks, nodes = _nodes(options.get("nodelist")), options.get("ntasks"), options.get("nodes")
    others = [{"argv": _argv(argv), "tasks": tasks} for tasks, argv in options.get("also", ())]
    per_node = options.get("ntasks_per_node")
    if ntasks is None:
        ntasks = 1 if others else (nodes or len(nodelist or ()) or 1) * (per_node or 1)
    if nodelist and nodes is None:
        nodes = min(len(nodelist), ntasks + sum(tasks for tasks, _ in options.get("also", ())))
    time, output, error = options.get("time"), options.get("output"), options.get("error")
    warning, partition = options.get("signal"), options.get("partition")
    optional = {
        "name": options.get("name"),
        "cpus_per_task": options.get("cpus_per_task"),
        "nodes": nodes,
        "tasks_per_node": per_node,
        "nodelist": nodelist,
        "exclude": _nodes(options.get("exclude")),
        "partition": [name.strip() for name in partition.split(",")] if partition else None,
        "warning": parse_warning(warning) if isinstance(warning, str) else warning,
        "exclusive": options.get("exclusive") or None,
        "overcommit": options.get("overcommit") or None,
        "distribution": options.get("distribution"),
        "routing": options.get("routing") or origin.routing,
        "time_limit": (parse_time(time) if isinstance(time, str) else time) or None,
        "array": (array := _array(options.get("array"))),
        "output": None if output is None else os.fspath(output),
        "error": None if error is None else os.fspath(error),
        "keep_going": options.get("keep_going") or None,
        "retries": options.get("retries") or None,
        "service": options.get("service") or None,
        "held": options.get("hold") or None,
        "job_class": options.get("job_class"),
        "reservation": options.get("reservation"),
    }
    if any(name.startswith(_DEMANDS) for name in options):
        from controlplane.client import demands

        optional.update(demands.resource_fields(options))
        if (lines := options.get("each_line")) is not None:
            optional.update(demands.line_fields(lines, array))
    added = dict(options.get("env") or {})
    spec = {
        "programs": [{"argv": _argv(command), "tasks": ntasks}, *others],
        "cwd": absolute_folder(options.get("chdir")),
        "umask": origin.umask,
        "env": added,
        **{name: value for name, value in optional.items() if value is not None},
        **extra,
    }
    bulk = "lines, " * ("lines" in spec) + "script, " * ("batch" in spec)
    check_size(spec, f"the {bulk}arguments and environment", origin.environment_size)
    spec["env"] = {**origin.environment, **added} if added else origin.environment
    return {"type": "job.submit", "spec": spec}


def submissions(commands: Iterable[Command], options: JobOptions, origin: Origin) -> list[dict[str, Any]]:
    """A job for each command. Those in one request share its copy of the environment."""
    argvs = [*map(_argv, commands)]
    if not argvs:
        return []
    model = submission(argvs[0], options, origin)["spec"]
    environment, (first, *others) = model.pop("env"), model["programs"]
    shared_size, requests, room = len(to_json(environment)), list[dict[str, Any]](), 0
    for argv in argvs:
        spec = {**model, "programs": [{**first, "argv": argv}, *others]}
        size = check_size(spec, "the arguments and environment", shared_size) + 1
        if size > room or len(requests[-1]["specs"]) == limits.MAX_JOBS_A_COMMAND:
            requests.append({"type": "job.submit_many", "env": environment, "specs": []})
            room = limits.MAX_COMMAND_BYTES - _ENVELOPE_BYTES - shared_size
        requests[-1]["specs"].append(spec)
        room -= size
    return requests
