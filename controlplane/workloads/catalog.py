"""Named workloads, loaded from files and added to."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from controlplane.errors import UsageError
from controlplane.workloads import batsim, swf
from controlplane.workloads.checks import Workload, check
from controlplane.workloads.faults import Faults, InvalidWorkload
from controlplane.workloads.fields import parse_json
from controlplane.workloads.model import Document, WorkloadJob
from controlplane.workloads.text import read_bytes, text_of
from controlplane_schemas.events.workloads import WORKLOAD_NAME, WORKLOAD_NAME_RULE

StrPath = str | os.PathLike[str]
Reader = Callable[[str, Faults], Document]
"""Takes the workload's name."""


def check_name(name: str) -> str:
    if not re.fullmatch(WORKLOAD_NAME, name):
        raise UsageError(f"the workload name {name[:70]!r} {WORKLOAD_NAME_RULE}")
    return name


def file_reader(data: bytes, path: str, whole: bool) -> Reader:
    def read(name: str, faults: Faults) -> Document:
        text = text_of(data, path)
        if text.lstrip().startswith(("{", "[")) or path.lower().removesuffix(".gz").endswith(".json"):
            return batsim.read(parse_json(text, path), path, os.path.dirname(path), name, faults, whole)
        return swf.read(text, path, name, faults)

    return read


def object_reader(jobs: Iterable[Mapping[str, Any]], profiles: Mapping[str, Mapping[str, Any]] | None) -> Reader:
    content = {"jobs": list(jobs), "profiles": profiles}
    return lambda name, faults: batsim.read(content, name, "", name, faults, whole=False)


class Workloads:
    """Iterating gives every job. Those with equal submit times come in the order in which they are served."""

    def __init__(self) -> None:
        self.by_name: dict[str, Workload] = {}
        self.nodes = 0
        """The most that any file gives as its machine's size."""
        self.policy: str | None = None
        """That of the cluster, if a file is an export."""
        self.recorded_waits: list[float] = []
        """How long the jobs of exports really waited."""
        self.dropped: Counter[str] = Counter()
        """SWF lines, by the reason."""

    def __iter__(self) -> Iterator[WorkloadJob]:
        return (job for workload in self.by_name.values() for job in workload.jobs.values())

    def __len__(self) -> int:
        return sum(len(workload.jobs) for workload in self.by_name.values())

    def copy(self) -> "Workloads":
        copy = Workloads()
        copy.nodes, copy.policy, copy.dropped = self.nodes, self.policy, self.dropped.copy()
        copy.recorded_waits = self.recorded_waits.copy()
        for name, each in self.by_name.items():
            copy.by_name[name] = Workload(name, dict(each.jobs), dict(each.profiles), dict(each.needs))
        return copy

    def add(
        self, name: str, jobs: Iterable[Mapping[str, Any]] = (), profiles: Mapping[str, Mapping[str, Any]] | None = None
    ) -> list[WorkloadJob]:
        """Both as Batsim's JSON has them. Returns the jobs that are new. After a fault, nothing is added."""
        new, document = self.read(name, object_reader(jobs, profiles))
        self.accept(new, document)
        return list(new.jobs.values())

    def read(self, name: str, reader: Reader) -> tuple[Workload, Document]:
        """What a document would add, once it has passed every check."""
        with Faults() as faults:
            document = reader(check_name(name), faults)
            return check(document, self.by_name.get(name) or Workload(name), faults), document

    def accept(self, new: Workload, document: Document) -> None:
        workload = self.by_name.setdefault(new.name, Workload(new.name))
        workload.jobs.update(new.jobs)
        workload.profiles.update(new.profiles)
        workload.needs.update(new.needs)
        self.nodes = max(self.nodes, document.nodes)
        self.policy = self.policy or document.policy
        if new.jobs or not workload.jobs:
            self.recorded_waits += document.recorded_waits
            self.dropped += document.dropped


def named_files(paths: Iterable[StrPath]) -> dict[str, str]:
    """`NAME=FILE` names a workload. The others are w0, w1 and so on, by their position, as in Batsim."""
    files: dict[str, str] = {}
    for at, given in enumerate(os.fspath(path) for path in paths):
        name, _, path = given.partition("=")
        if not (path and re.fullmatch(WORKLOAD_NAME, name)) or os.path.exists(given):
            name, path = f"w{at}", given
        if name in files:
            raise UsageError(f"both {files[name]} and {path} are called {name}; name them with NAME=FILE")
        files[name] = path
    return files


def load_workloads(*paths: StrPath, **named: StrPath) -> Workloads:
    """Batsim JSON or SWF, plain or gzipped. Raises InvalidWorkload with the faults of all the files."""
    workloads = Workloads()
    faults: list[str] = []
    for name, path in named_files([*paths, *(f"{check_name(name)}={path}" for name, path in named.items())]).items():
        try:
            workloads.accept(*workloads.read(name, file_reader(read_bytes(path), path, whole=True)))
        except InvalidWorkload as error:
            faults += error.faults
    if faults:
        raise InvalidWorkload(faults)
    return workloads
