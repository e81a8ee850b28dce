"""Each script leaves the same files and exit code here as it did under Slurm 22.05."""

import json

import pytest

from slurm import cases
from support.cluster import CPLANE

RECORDED = json.loads(cases.RECORD.read_text())
DIFFERENCES = {
    "differences": {
        "slurm-ID.out": {
            "tasks: 3,1": "tasks: 2(x2)",
            "not found: 2": "not found: 127",
            "threads: unset": "threads: 1",
        },
        "labelled.txt": {"0: text": "text"},
    }
}
"""By script and file: Slurm's line, and ours. The manual lists each."""


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_script_does_what_it_did_under_slurm(site, build, tmp_path, name):
    expected, env = RECORDED[name], {**site.env, **cases.variables(build)}
    env.pop("OMP_NUM_THREADS", None)
    for file, changes in DIFFERENCES.get(name, {}).items():
        assert changes.keys() <= set(expected["files"][file])
        expected["files"][file] = sorted(changes.get(line, line) for line in expected["files"][file])
    assert cases.outcome(name, [CPLANE, "batch"], lambda: not site.client.jobs(), tmp_path, env) == expected
