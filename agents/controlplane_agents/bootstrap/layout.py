"""Which ranks a step has, what they run, and where."""

import bisect
import itertools
from functools import cached_property

from controlplane_schemas.events.jobs import JobSpec, Program
from controlplane_schemas.events.nodes import Launch
from controlplane_schemas.ranks import rank_map, ranks_at


class Layout:
    """One step, seen from one of its nodes."""

    def __init__(self, cluster: str, job: int, spec: JobSpec, launch: Launch, node: str) -> None:
        self.cluster = cluster
        self.job = job
        self.step = launch.get("step", 0)
        self.key = f"{cluster}-{launch['id']}"
        """Unique to this attempt at this step, in any cluster."""
        self.node = node
        self.is_script = "batch" in spec and not self.step
        self.nodes = [node] if self.is_script else launch["nodes"]
        self.counts = [1] if self.is_script else launch["counts"]
        self.position = self.nodes.index(node)
        self.size = sum(self.counts)
        self.distribution = spec.get("distribution", "block")
        self.ranks = ranks_at(self.counts, self.position, self.distribution)
        self.programs: list[Program] = [{**spec["programs"][0], "tasks": 1}] if self.is_script else spec["programs"]
        self.cwd = spec["cwd"]
        self.routing = spec.get("routing")
        self.origin = launch.get("origin")
        self.caller = launch.get("caller")
        self.slurm_step = self.step - ("batch" in spec)
        """Slurm counts from the first step after the script."""
        self.has_ranks = not (self.is_script or (self.caller and self.caller["bare"]))
        """Otherwise its process only starts others, and must not pass an identity on to them."""
        reads = spec.get("stdin") and not self.origin
        self.readers = [rank for rank in self.ranks if not rank or spec.get("broadcast")] if reads else []
        """The ranks here that take the input of whoever started the step."""
        self.job_nodes = self.origin["job_nodes"] if self.origin else launch.get("extent", launch)["nodes"]

    @cached_property
    def ranks_by_position(self) -> list[list[int]]:
        return rank_map(self.counts, self.distribution)

    @cached_property
    def positions(self) -> list[int]:
        """For each rank, the position of its node."""
        positions = [0] * self.size
        for position, ranks in enumerate(self.ranks_by_position):
            for rank in ranks:
                positions[rank] = position
        return positions

    def app_number(self, rank: int) -> int:
        if len(self.programs) == 1:
            return 0
        return bisect.bisect_right(list(itertools.accumulate(program["tasks"] for program in self.programs)), rank)
