"""The options that say what a job needs and what it waits for, as fields of its spec."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from controlplane.errors import UsageError
from controlplane_schemas import limits
from controlplane_schemas.flags import check_one_way_for_memory
from controlplane_schemas.units import parse_job_id, parse_size

_CONDITIONS = ("afterok", "afternotok", "afterany")
_SINGLETON = "singleton"


def parse_dependencies(text: str) -> list[dict[str, Any]]:
    """`afterok:1:2,afterany:3_4`. As in Slurm, an id alone means afterany."""
    found = []
    for item in text.lower().split(","):
        if item.strip() == _SINGLETON:
            continue
        when, *jobs = map(str.strip, item.split(":"))
        if when[:1].isdecimal():
            when, jobs = "afterany", [when, *jobs]
        if when not in _CONDITIONS or not jobs:
            raise UsageError(
                f"{item[:40]!r} is not a dependency; write afterok:ID, afternotok:ID, afterany:ID or singleton"
            )
        found += [{"when": when, "job": job, "index": index} for job, index in map(parse_job_id, jobs)]
    if len(found) > limits.MAX_DEPENDENCIES:
        raise UsageError(f"the job has {len(found):,} dependencies, and the limit is {limits.MAX_DEPENDENCIES:,}")
    return found


def parse_constraint(text: str) -> list[str]:
    """`ssd&(a100|h100)` asks for ssd, and one of the other two. As in Slurm, a comma is the same as `&`."""
    terms = [re.sub(r"\s*\|\s*", "|", term.strip()) for term in re.split("[&,]", text)]
    label = r"[^\s|()\[\]*]+"
    choice = rf"{label}(\|{label})*"
    # Without brackets, `a&b|c` would mean one thing here and another in Slurm.
    allowed = rf"\({choice}\)|{choice if len(terms) == 1 else label}"
    if not all(re.fullmatch(allowed, term) for term in terms):
        raise UsageError(f"{text[:60]!r} is not a constraint; write ssd, gpu=a100, a&b, a|b or a&(b|c)")
    return [term.strip("()") for term in terms]


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(limits.MAX_COMMAND_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    if len(text) > limits.MAX_COMMAND_BYTES:
        raise UsageError(f"{os.fspath(path)} is larger than the limit of {limits.MAX_COMMAND_BYTES:,} bytes; split it")
    if "\0" in text:
        raise UsageError(f"{os.fspath(path)} contains NUL characters; save it as UTF-8 text")
    return [line.rstrip(" ") for line in text.split("\n") if line.strip()]


def line_fields(source: str | os.PathLike[str] | Iterable[str], array: str | None) -> dict[str, Any]:
    lines = read_lines(source) if isinstance(source, str | os.PathLike) else list(source)
    if not lines:
        raise UsageError("there are no lines to run the job for")
    if wrong := [line for line in lines if not isinstance(line, str)]:
        raise UsageError(f"each line must be text, and not {wrong[0]!r:.40}")
    return {"lines": lines, "array": array if array and array[0] != "%" else f"1-{len(lines)}{array or ''}"}


def resource_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """A count of 0 is no request."""
    asked = {
        name: parse_size(size) if isinstance(size, str) else size
        for name in ("mem", "mem_per_task", "mem_per_cpu")
        if (size := options.get(name)) is not None
    }
    check_one_way_for_memory(asked)
    constraint, dependency = options.get("constraint"), options.get("dependency")
    fields = {
        "memory_per_node": asked.get("mem"),
        "memory_per_task": asked.get("mem_per_task")
        or asked.get("mem_per_cpu", 0) * (options.get("cpus_per_task") or 1),
        **{name: options.get(name) for name in ("gpus", "gpus_per_node", "gpus_per_task")},
        "constraint": None if constraint is None else parse_constraint(constraint),
        "dependencies": None if dependency is None else parse_dependencies(dependency),
        "singleton": _SINGLETON in map(str.strip, (dependency or "").lower().split(",")),
    }
    return {name: value for name, value in fields.items() if value}
