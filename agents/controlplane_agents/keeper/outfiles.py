"""The files that `-o` and `-e` name."""

import errno
import os
import re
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


def expand(pattern: str, names: Names, rank: int) -> str:
    """Slurm's patterns. A number after % pads with zeros."""
    values = {
        "%": "%",
        "j": job_label(names.job, names.element),
        "J": job_label(names.job, names.element) + ("" if names.step is None else f".{names.step}"),
        "s": "batch" if names.step is None else names.step,
        "n": names.position,
        "u": names.user,
        "A": names.job,
        "a": names.element or 0,
        "t": rank,
        "x": names.job_name.replace("/", "_").replace("\0", "_"),
        "N": names.node,
    }
    return _PATTERN.sub(lambda match: str(values[match[2]]).zfill(int(match[1] or 0) * (match[2] in "jAastn")), pattern)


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
