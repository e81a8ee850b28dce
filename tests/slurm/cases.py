"""Runs a script through either system, and reduces what it leaves to what can be compared.

To record again, on an idle Slurm with the nodes node1 and node2, each of 4 CPUs and 2 GPUs, in the partition `normal`:
`python -m slurm.cases [NAME...]` in the tests folder.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support import mpi
from support.broker import wait_until

HERE = Path(__file__).parent
RECORD = HERE / "recorded.json"
NAMES = sorted(path.stem for path in HERE.glob("scripts/*.sh"))
_FLAGS = {"overridden": ["-n", "2", "--job-name", "outer", "--mem", "400"]}
_ARGUMENTS = {"serial": ["-n", "two words"]}
_MESSAGE = re.compile(r"srun: |slurmstepd|cplane: ")


def variables(build):
    return {
        "MPICH_PROGRAM": build("mpich", "allreduce"),
        "OPENMPI_PROGRAM": build("openmpi", "allreduce"),
        "KEPT": "kept",
        "DROPPED": "dropped",
    }


def outcome(name, submit, is_idle, folder, env):
    """The exit code, and each file's lines. They are sorted, since ranks print in any order."""
    words = [*submit, "--wait", "--parsable", *_FLAGS.get(name, ()), HERE / "scripts" / f"{name}.sh"]
    arguments = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run([*words, *_ARGUMENTS.get(name, ())], **arguments, timeout=60)
    job = done.stdout.strip()
    assert job.isdecimal(), done.stderr
    wait_until(is_idle, "the jobs that it submitted to end", 60)
    files = {}
    for path in Path(folder).iterdir():
        lines = [line.replace(f"job {job}", "job ID") for line in path.read_text().splitlines()]
        file = re.sub(rf"(^|(?<=slurm-)|(?<=result-)|(?<=fails\.)|(?<=list_)){job}(?=[._])", "ID", path.name)
        files[file] = sorted(line for line in lines if not _MESSAGE.match(line))
    return {"exit_code": done.returncode, "files": dict(sorted(files.items()))}


def _slurm_is_idle():
    return not subprocess.run(["squeue", "-h"], capture_output=True, check=True).stdout


def record(names):
    # Open MPI's own launcher needs these as root, and where two nodes are one machine.
    own = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_btl": "self,tcp"}
    own.update(OMPI_MCA_btl_tcp_if_include="lo", OMPI_MCA_oob_tcp_if_include="lo")
    outcomes = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        env = {**os.environ, **own, **variables(lambda *which: mpi.build(*which, Path(scratch)))}
        for name in names:
            outcomes[name] = outcome(name, ["sbatch"], _slurm_is_idle, tempfile.mkdtemp(dir=scratch), env)
            rows = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(outcomes.items()))
            RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1:] or NAMES)
