"""Settles what a job leaves to the cluster: its name, what its partition means, and which nodes may serve."""

import posixpath

from controlplane.manager.ledger import Refusal
from controlplane.manager.model import shape_of
from controlplane.manager.state import State
from controlplane_schemas import limits
from controlplane_schemas.events.jobs import Dependency, JobSpec

_LABELS_NAMED = 12


def settle_partition(state: State, spec: JobSpec) -> None:
    """A name is a class, or a node's label NAME or partition=NAME. Of a list, those that exist count."""
    names = spec.pop("partition", None)
    if not names:
        return
    labels = {label for node in state.nodes.values() for label in node.row.get("labels", ())}
    found = [label for name in names for label in (name, f"partition={name}") if label in labels]
    if job_class := next((name for name in names if name in state.policy.classes), None):
        spec.setdefault("job_class", job_class)
    if found:
        spec["constraint"] = [*spec.get("constraint", ()), "|".join(found)]
    elif not job_class:
        known = f"the classes are {', '.join(state.policy.classes)}"
        known += f", and the labels {', '.join(sorted(labels)[:_LABELS_NAMED])}" if labels else ""
        remedy = f"choose one with -p, or start its nodes' agents with --label partition={names[0]}"
        raise Refusal("unknown_partition", f"the partition {','.join(names)} is no class or label: {known}\n{remedy}")


def settle_singleton(state: State, user: str, spec: JobSpec) -> None:
    if spec.pop("singleton", False):
        name = name_of(spec)
        namesakes = [job.id for job in state.jobs.values() if job.row["name"] == name and job.row["owner"] == user]
        waits: list[Dependency] = [{"when": "afterany", "job": job} for job in namesakes]
        waits += spec.get("dependencies", ())
        if len(waits) > limits.MAX_DEPENDENCIES:
            raise Refusal("too_large", f"the job would wait for more than {limits.MAX_DEPENDENCIES:,} others")
        if waits:
            spec["dependencies"] = waits


def name_of(spec: JobSpec) -> str:
    return spec.get("name") or posixpath.basename(spec["programs"][0]["argv"][0])[: limits.MAX_NAME_LENGTH] or "job"


def settle_nodes(state: State, spec: JobSpec) -> None:
    if excluded := set(spec.pop("exclude", ())):
        spec["nodelist"] = [name for name in spec.get("nodelist", state.nodes) if name not in excluded]
        if not spec["nodelist"]:
            raise Refusal("too_wide", "the job excludes every node that it could run on")
    most, shape = spec.pop("most_nodes", None), shape_of(spec)
    if most and shape.nodes:
        for count in range(shape.nodes, min(most, shape.tasks, len(state.nodes)) + 1):
            if not state.scheduler.why_never(shape._replace(nodes=count, overcommit=False)):
                spec["nodes"] = count
                return
