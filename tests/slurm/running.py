"""Submits a few lines as a script."""

import sys
from pathlib import Path

from support.broker import wait_until


class Batch:
    def __init__(self, cluster, folder, body, *flags):
        self.cluster, self.folder = cluster, folder
        path = f"{Path(sys.executable).parent}:{cluster.env['PATH']}"
        self.id = int(cluster.ok("batch", *flags, input=f"#!/bin/bash\n{body}\n", cwd=folder, env={"PATH": path}))

    @property
    def output(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def wait(self):
        return self.cluster.client.wait(self.id, 60)

    def finished_output(self):
        assert self.wait().state == "completed", self.output
        return self.output

    def wait_for(self, text, times=1):
        wait_until(lambda: self.output.count(text) >= times, f"{text!r} from job {self.id}", 30)

    @property
    def step_states(self):
        return [step.state for step in self.cluster.client.show(self.id).steps]
