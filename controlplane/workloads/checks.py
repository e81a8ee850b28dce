"""Whether a document's profiles and jobs fit each other, and those that the workload has already."""

from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from controlplane.workloads.faults import Faults, quoted
from controlplane.workloads.model import Document, Parallel, Profile, Sequence, Trace, Unmodelled, WorkloadJob

_NAMES_IN_A_CYCLE = 8


class Needs(NamedTuple):
    """What a profile and those under it ask of a job, each with a profile that does. Two are enough to show a clash."""

    nodes: Mapping[int, str] = {}
    ranks: Mapping[int, str] = {}
    unmodelled: str | None = None


_NOTHING = Needs()


@dataclass(slots=True)
class Workload:
    name: str
    jobs: dict[str, WorkloadJob] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)
    needs: dict[str, Needs] = field(default_factory=dict)


def steps_first(
    roots: Iterable[str],
    steps_of: Callable[[str], Iterable[str]],
    done: Container[str],
    on_cycle: Callable[[list[str], int], None] = lambda path, start: None,
) -> Iterator[str]:
    """Each name that is not `done`, after its steps. The caller makes it done. Depth costs no stack."""
    for root in roots:
        if root in done:
            continue
        path, depth_of, unvisited = [root], {root: 0}, [iter(steps_of(root))]
        while path:
            step = next(unvisited[-1], None)
            if step is None:
                unvisited.pop()
                del depth_of[path[-1]]
                yield path.pop()
            elif step in depth_of:
                on_cycle(path, depth_of[step])
            elif step not in done:
                depth_of[step] = len(path)
                path.append(step)
                unvisited.append(iter(steps_of(step)))


def check(document: Document, workload: Workload, faults: Faults) -> Workload:
    """What the document adds. Whatever the workload has already, in the very same form, is left out."""
    new = Workload(workload.name)
    for name, profile in document.profiles.items():
        if name not in workload.profiles:
            new.profiles[name] = profile
        elif workload.profiles[name] != profile:
            faults.add(_profile_place(document, name), f"{workload.name} has another profile of that name already")
    _check_sequences(document, workload, new, faults)
    for job in document.jobs:
        earlier = workload.jobs.get(job.id)
        if earlier is None:
            new.jobs[job.id] = job
        elif earlier != job:
            faults.add(document.place_of(job), f"{workload.name} has another job with that id already")
        needs = new.needs.get(job.profile) or workload.needs.get(job.profile)
        if needs is not _NOTHING:
            for cause in _misfits(job, needs):
                faults.add(document.place_of(job), cause)
    return new


def _profile_place(document: Document, name: str) -> str:
    return f"{document.source}: profile {quoted(name)}"


def _check_sequences(document: Document, workload: Workload, new: Workload, faults: Faults) -> None:
    known = ChainMap(new.needs, workload.needs)

    def new_steps(name: str) -> list[str]:
        profile = new.profiles[name]
        steps = dict.fromkeys(profile.steps if isinstance(profile, Sequence) else ())
        for step in steps:
            if step not in new.profiles and step not in workload.profiles:
                faults.add(_profile_place(document, name), f"its step {quoted(step)} is not a profile")
        return [step for step in steps if step in new.profiles]

    def report_cycle(path: list[str], start: int) -> None:
        names = [*map(quoted, path[start : start + _NAMES_IN_A_CYCLE])]
        names += ["..."] * (len(path) - start > _NAMES_IN_A_CYCLE)
        faults.add(_profile_place(document, path[start]), f"it contains itself: {' > '.join([*names, names[0]])}")

    sequences = []
    for name, profile in new.profiles.items():
        if isinstance(profile, Sequence):
            sequences.append(name)
        else:
            new.needs[name] = _own_needs(name, profile)
    for name in steps_first(sequences, new_steps, new.needs, report_cycle):
        profile = new.profiles[name]
        assert isinstance(profile, Sequence)
        new.needs[name] = _joined([known.get(step, _NOTHING) for step in profile.steps])


def _own_needs(name: str, profile: Profile) -> Needs:
    if isinstance(profile, Parallel) and profile.size:
        return Needs(nodes={profile.size: name})
    if isinstance(profile, Trace):
        return Needs(ranks={len(profile.ranks): name})
    return Needs(unmodelled=name) if isinstance(profile, Unmodelled) else _NOTHING


def _joined(steps: list[Needs]) -> Needs:
    def first_two(counts: Iterable[Mapping[int, str]]) -> dict[int, str]:
        return dict(islice({count: name for each in counts for count, name in each.items()}.items(), 2))

    if all(step is _NOTHING for step in steps):
        return _NOTHING
    nodes, ranks, unmodelled = zip(*steps, strict=True)
    return Needs(first_two(nodes), first_two(ranks), next(filter(None, unmodelled), None))


def _misfits(job: WorkloadJob, needs: Needs | None) -> Iterator[str]:
    def named(profile: str) -> str:
        return f"profile {quoted(profile)}" + ("" if profile == job.profile else f", in {quoted(job.profile)},")

    if needs is None:
        if job.profile:
            yield f"there is no profile {quoted(job.profile)}"
        return
    for nodes, profile in needs.nodes.items():
        if job.size not in (0, nodes):
            yield f"res is {job.size:,}, but {named(profile)} is for {nodes:,} nodes"
    for ranks, profile in needs.ranks.items():
        if len(job.hosts) not in (0, ranks):
            yield f"it maps {len(job.hosts):,} ranks to nodes, but {named(profile)} has {ranks:,}"
