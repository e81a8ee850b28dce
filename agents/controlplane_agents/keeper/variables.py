"""The environment of a part's tasks."""

import functools
import os

from controlplane_agents.bootstrap import environment as bootstrap_environment
from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.keeper.placement import Placement
from controlplane_agents.keeper.processes import MARKER
from controlplane_agents.keeper.tools import DEFAULT_PATH, with_tools
from controlplane_agents.runtime.users import user_name
from controlplane_agents.steps import variables as slurm
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.nodes import Launch


@functools.cache
def own_user() -> tuple[str, int, int]:
    """Its name, id and group."""
    return user_name(os.getuid()), os.getuid(), os.getgid()


class Variables:
    def __init__(self, spec: JobSpec, launch: Launch, layout: Layout, marker: str, placement: Placement) -> None:
        self.tools_folder: str | None = None
        self._spec = spec
        self._launch = launch
        self._layout = layout
        self._marker = marker
        self._placement = placement
        self._submitted: dict[str, str] = {}
        self._shared: dict[str, str] = {}

    @property
    def added(self) -> dict[str, str]:
        """What the tasks have from the keeper, and not from whoever asked for them."""
        return {name: value for name, value in self._shared.items() if self._submitted.get(name) != value}

    def _as_submitted(self) -> dict[str, str]:
        submitted = self._spec.get("env", {})
        if "batch" in self._spec or (MARKER in submitted and "SLURM_JOB_ID" in submitted):
            submitted = slurm.without_slurm(submitted)
        if changes := self._launch.get("changes"):
            unset = set(changes["unset"])
            submitted = {**{name: value for name, value in submitted.items() if name not in unset}, **changes["set"]}
        return bootstrap_environment.without_identity(submitted)

    def settle(self, defaults: dict[str, str], identity: dict[str, str]) -> None:
        """The user's own variables win over `defaults`, and `identity` wins over them."""
        layout, launch, spec = self._layout, self._launch, self._spec
        threads = spec.get("cpus_per_task", None if spec.get("exclusive") else 1) if layout.has_ranks else None
        if "batch" in spec:
            defaults = {**slurm.MPI_DEFAULTS, **slurm.for_job(spec, launch, layout, own_user()), **defaults}
            identity = {**slurm.for_part(spec, launch, layout, self._placement.gpus), **identity}
        self._submitted = self._as_submitted()
        self._shared = variables = {
            "PATH": DEFAULT_PATH,
            **({"OMP_NUM_THREADS": str(threads)} if threads else {}),
            **defaults,
            **self._submitted,
            **identity,
            "PWD": spec["cwd"],
            MARKER: self._marker,
            "CPLANE_JOB_ID": str(layout.job),
            "CPLANE_STEP_ID": str(layout.step),
            "CPLANE_SIZE": str(layout.size),
            "CPLANE_NODE": layout.node,
            "CPLANE_ATTEMPT": str(launch.get("attempt", 1)),
        }
        variables["PATH"] = with_tools(variables["PATH"], self.tools_folder)
        optional = {
            "CPLANE_BROKER": None,
            "CPLANE_ARRAY_INDEX": launch.get("index"),
            "CPLANE_LINE": launch.get("line"),
            "CPLANE_RESERVATION": spec.get("reservation"),
        }
        for name, value in optional.items():
            if value is None:
                variables.pop(name, None)
            else:
                variables[name] = str(value)

    def for_rank(self, rank: int, local_rank: int) -> dict[str, str]:
        shared, placement = self._shared, self._placement
        own = {"CPLANE_RANK": str(rank), "CPLANE_LOCAL_RANK": str(local_rank)}
        own["CUDA_VISIBLE_DEVICES"] = placement.visible_gpus(local_rank)
        if self._layout.has_ranks:
            own.update(bootstrap_environment.for_rank(rank, local_rank, "PMIX_NAMESPACE" in shared))
        if "batch" in self._spec:
            own.update(slurm.for_rank(rank, local_rank))
            if shared.get("SLURM_GPU_BIND") == "none":
                own["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
        return {**shared, **own}
