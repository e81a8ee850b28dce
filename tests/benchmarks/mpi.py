"""An MPI program against each library's own launcher, and how soon a missing rank ends its job."""

import shutil
import statistics
import sys
import time

import pytest

from benchmarks.timing import cluster_on, command, compare, race
from support import mpi
from support.cluster import CPLANE, NODES

OPEN_MPI_FLAGS = ("--oversubscribe", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo")
WAYS_TO_MISS_A_FENCE = {"exits": "sys.exit()", "crashes": "os.kill(os.getpid(), 9)", "aborts": "me.abort()"}


def against_own_launcher(folder, embedded, rabbit, library, ranks):
    program, (family, _, wheel) = mpi.build(library, "allreduce", folder), library.partition("-")
    launcher = mpi.wheel_tool(family, "mpiexec") if wheel else shutil.which(f"mpiexec.{family}")
    rivals = {
        "its mpiexec": command((launcher, *(OPEN_MPI_FLAGS if family == "openmpi" else ()), "-n", ranks, program)),
        "cplane, embedded": command((CPLANE, "run", "-n", ranks, program), embedded.env),
        "Client, embedded": lambda: embedded.client.run([program], ntasks=ranks),
        "Client, RabbitMQ, two nodes": lambda: rabbit.client.run([program], ntasks=ranks, nodes=2),
    }
    medians = race(f"allreduce on {ranks} ranks, {library}", rivals, 21 if (family, ranks) == ("mpich", 4) else 7)
    compare(medians, "cplane, embedded", "its mpiexec", 1 if family == "openmpi" else 1 / 1.25)


def failure_times(cluster):
    for name, action in WAYS_TO_MISS_A_FENCE.items():
        script = f"""if 1:
            import controlplane, os, sys, time
            me = controlplane.bootstrap()
            me.fence()
            if me.rank == 3:
                print(time.time(), flush=True)
                {action}
            me.fence()"""
        times = []
        for _ in range(9):
            done = cluster.client.run([sys.executable, "-c", script], ntasks=4, nodes=2)
            assert done.job.message.startswith("rank 3 on")
            times.append(1000 * (time.time() - float(done.stdout)))
        print(f"a rank {name} before a fence, to the end: {statistics.median(times):.0f} ms, at most {max(times):.0f}")


def programs(folder, broker):
    with cluster_on(None, folder) as embedded, cluster_on(broker, folder, NODES) as rabbit:
        for library in mpi.LIBRARIES:
            try:
                for ranks in (4, 16):
                    against_own_launcher(folder, embedded, rabbit, library, ranks)
            except pytest.skip.Exception as missing:
                print(missing)
        failure_times(rabbit)
