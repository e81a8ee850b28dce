"""How long a job runs on a platform, and how it ends."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from controlplane.workloads.checks import Workload, steps_first
from controlplane.workloads.faults import Faults, quoted
from controlplane.workloads.model import (
    MAX_TIME,
    Delay,
    Homogeneous,
    Parallel,
    Profile,
    Sequence,
    Trace,
    Unmodelled,
    WorkloadJob,
)
from controlplane.workloads.outcomes import FAILED, SUCCEEDED, TIMED_OUT, Outcome
from controlplane.workloads.platform import Platform
from controlplane.workloads.smpi import trace_seconds

_EMPTY_TASK_SECONDS = 1e-5
"""What Batsim gives a parallel task with nothing to do."""
_MOST_TERMS_COPIED = 8


class _Cost(NamedTuple):
    """A profile, with its sequences multiplied out."""

    seconds: float
    """The part that is the same for every job."""
    terms: Mapping[str, float]
    """The profiles whose time depends on the job's nodes, and how often each runs."""
    exit_code: int
    loses_tie: bool = False


class Durations:
    """For one workload, whose profiles never change once they are added."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._costs: dict[str, _Cost] = {}
        self._seconds: dict[tuple[int, tuple[int, ...]], dict[str, float]] = {}
        """By a job's size and hosts: the time of each term."""

    def outcomes(self, jobs: Iterable[WorkloadJob], workload: Workload, new: Workload | None = None) -> list[Outcome]:
        """Each with its run time and the state in which it will end. `new` is about to be added to the workload."""
        profiles = ChainMap(new.profiles, workload.profiles) if new else workload.profiles
        needs = ChainMap(new.needs, workload.needs) if new else workload.needs
        outcomes, refused = [], set()
        with Faults() as faults:
            for job in jobs:
                profile = profiles[job.profile]
                if type(profile) is Delay:
                    seconds, exit_code, loses_tie = profile.seconds, profile.exit_code, profile.loses_tie
                elif (unmodelled := needs[job.profile].unmodelled) is not None:
                    if unmodelled not in refused:
                        refused.add(unmodelled)
                        faults.add(f"job {job.full_id}", why_unmodelled(unmodelled, profiles))
                    continue
                else:
                    seconds, terms, exit_code, loses_tie = self._cost(job.profile, profiles)
                    seconds += self._sum(terms, job, profiles)
                limit = job.limit
                if limit is not None and (seconds > limit or (seconds == limit and loses_tie)):
                    outcomes.append(Outcome(job, limit, TIMED_OUT))
                elif seconds <= MAX_TIME:
                    outcomes.append(Outcome(job, seconds, FAILED if exit_code else SUCCEEDED, exit_code))
                else:
                    faults.add(f"job {job.full_id}", f"it has no limit, and would run for over {MAX_TIME:g} seconds")
        return outcomes

    def _cost(self, root: str, profiles: Mapping[str, Profile]) -> _Cost:
        def steps_of(name: str) -> Iterable[str]:
            return profile.steps if isinstance(profile := profiles[name], Sequence) else ()

        for name in steps_first([root], steps_of, self._costs):
            profile = profiles[name]
            if isinstance(profile, Sequence):
                self._costs[name] = self._sequence_cost(profile)
            elif isinstance(profile, Delay):
                self._costs[name] = _Cost(profile.seconds, {}, profile.exit_code, profile.loses_tie)
            elif isinstance(profile, Parallel):
                seconds = self._task_seconds(profile.most_flops, profile.most_bytes, profile.all_bytes)
                self._costs[name] = _Cost(seconds, {}, profile.exit_code)
            else:
                self._costs[name] = _Cost(0.0, {name: 1.0}, profile.exit_code)
        return self._costs[root]

    def _sequence_cost(self, sequence: Sequence) -> _Cost:
        seconds = 0.0
        terms: dict[str, float] = {}
        for name in sequence.steps:
            step = self._costs[name]
            seconds += step.seconds
            # Copying many terms up through every level would cost more than the text.
            for term, times in step.terms.items() if len(step.terms) <= _MOST_TERMS_COPIED else [(name, 1.0)]:
                terms[term] = terms.get(term, 0.0) + times
            if step.exit_code:
                return _Cost(seconds, terms, step.exit_code, step.loses_tie)
        # Capped, so that a count never becomes infinite and is then multiplied by no time.
        terms = {term: min(times * sequence.repeat, 1e200) for term, times in terms.items()}
        return _Cost(seconds * sequence.repeat, terms, sequence.exit_code, step.loses_tie)

    def _sum(self, terms: Mapping[str, float], job: WorkloadJob, profiles: Mapping[str, Profile]) -> float:
        def terms_of(name: str) -> Mapping[str, float]:
            return self._costs[name].terms if isinstance(profiles[name], Sequence) else {}

        def total(terms: Mapping[str, float]) -> float:
            return sum([times * known[term] for term, times in terms.items()])

        known = self._seconds.setdefault((job.size, job.hosts), {})
        for name in steps_first(terms, terms_of, known):
            profile = profiles[name]
            if isinstance(profile, Homogeneous):
                known[name] = self._homogeneous_seconds(profile, job.size)
            elif isinstance(profile, Trace):
                hosts = job.hosts or [rank % job.size for rank in range(len(profile.ranks))]
                known[name] = trace_seconds(profile, hosts, self._platform)
            else:
                known[name] = total(terms_of(name))
        return total(terms)

    def _homogeneous_seconds(self, profile: Homogeneous, nodes: int) -> float:
        pairs = nodes * (nodes - 1)
        flops = profile.flops if profile.spread == "none" else profile.flops / nodes
        each_pair = profile.bytes / {"none": 1, "nodes": nodes, "pairs": pairs or 1}[profile.spread]
        return self._task_seconds(flops, (nodes - 1) * each_pair, pairs * each_pair)

    def _task_seconds(self, most_flops: float, most_bytes: float, all_bytes: float) -> float:
        return self._platform.seconds_for(most_flops, most_bytes, all_bytes) or _EMPTY_TASK_SECONDS


def why_unmodelled(name: str, profiles: Mapping[str, Profile]) -> str:
    profile = profiles[name]
    assert isinstance(profile, Unmodelled)
    return f"profile {quoted(name)} is of type {profile.kind}, whose duration is not modelled"
