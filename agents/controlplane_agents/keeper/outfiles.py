"""The files that `-o` and `-e` name."""

import errno
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from controlplane_schemas.names import job_label

_PATTERN = re.compile(r"%([0-9]{0,2})([%jJAastxNnu])")


class Names(NamedTuple):
    job: int
    element: int | None
    job_name: str
    node: str
    position: int
    step: int | None
    """None for a batch script."""
    user: str


def _filled_in(pattern: str, values: Mapping[str, object]) -> str:
    """Slurm's patterns. A number after % pads with zeros."""

    def text_for(match: re.Match[str]) -> str:
        width, letter = int(match[1] or 0), match[2]
        return str(values[letter]).zfill(width * (letter in "jAastn")) if letter in values else match[0]

    return _PATTERN.sub(text_for, pattern)


def _of_job(job: int, element: int | None, job_name: str) -> dict[str, object]:
    name = job_name.replace("/", "_").replace("\0", "_")
    return {"%": "%", "j": job_label(job, element), "A": job, "a": element or 0, "x": name}


def expand(pattern: str, names: Names, rank: int) -> str:
    values = {
        **_of_job(names.job, names.element, names.job_name),
        "J": job_label(names.job, names.element) + ("" if names.step is None else f".{names.step}"),
        "s": "batch" if names.step is None else names.step,
        "n": names.position,
        "u": names.user,
        "t": rank,
        "N": names.node,
    }
    return _filled_in(pattern, values)


def expand_for_job(pattern: str, job: int, element: int | None, job_name: str, is_whole_array: bool) -> str:
    """What differs among its tasks stays a pattern."""
    values = _of_job(job, element, job_name)
    return _filled_in(pattern, {letter: values[letter] for letter in ("%Ax" if is_whole_array else values)})


def uses(pattern: str, letters: str) -> bool:
    return any(match[2] in letters for match in _PATTERN.finditer(pattern))


def open_for_output(path: str, truncate: bool, umask: int) -> int:
    if os.path.realpath(os.path.dirname(path)) == os.path.realpath("/proc/self/fd"):
        raise OSError(errno.EBADF, "the submitter's descriptors do not reach the node")
    # Without O_NONBLOCK, a named pipe that nobody reads would block here for ever.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY | (os.O_TRUNC if truncate else 0)
    descriptor = os.open(path, flags, 0o666 & ~umask)
    os.set_blocking(descriptor, True)
    return descriptor
