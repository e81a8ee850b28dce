"""MPI programs for tests, built once with each library's own compiler."""

import functools
import shutil
import subprocess
from pathlib import Path

from support.broker import require

SOURCES = {
    "allreduce": Path(__file__).parents[2] / "examples" / "allreduce.c",
    "misbehave": Path(__file__).with_name("misbehave.c"),
}
_PACKAGES = {"mpich": "mpich libmpich-dev"}


@functools.cache
def build(family, name, folder):
    compiler = shutil.which(f"mpicc.{family}")
    require(compiler and shutil.which("gcc"), f"{family}: `apt install gcc {_PACKAGES[family]}`")
    program = folder / f"{name}-{family}"
    subprocess.run([compiler, SOURCES[name], "-o", program], check=True)
    return str(program)
