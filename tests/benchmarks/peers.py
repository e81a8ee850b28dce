"""Slurm and HyperQueue, where they are installed, each doing the same work as we do.

Import little here: HyperQueue's worker loads this module, and its size slows the fork of each task.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from functools import cache


@cache
def has_slurm():
    with contextlib.suppress(subprocess.TimeoutExpired):
        return shutil.which("srun") and not subprocess.run(["srun", "true"], capture_output=True, timeout=10).returncode
    return False


def has_hyperqueue():
    return importlib.util.find_spec("hyperqueue") is not None


def _printed(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout.strip()


def slurm_array(tasks, slots):
    """Its own --wait sleeps for seconds at a time, so this asks the queue."""
    cpus = max(1, int(_printed("sinfo", "-h", "-o", "%c").split()[0]) // slots)
    job = _printed("sbatch", "--parsable", f"--array=1-{tasks}", f"-c{cpus}", "-o/dev/null", "--wrap=/bin/true")
    while job in _printed("squeue", "-h", "-o", "%F").split():
        time.sleep(0.1)


def _serve_hyperqueue(folder, slots, pipe):
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with LocalCluster(folder, WorkerConfig(slots)) as cluster:
        pipe.send(cluster.cluster.server_dir)
        pipe.recv()


class _Progress(Exception):
    """Carries the first report out of HyperQueue's wait, which would sleep for a second before the next."""


class HyperQueue:
    """Its fastest set-up: no journal, and no files for the tasks' output."""

    def __init__(self, server, folder):
        import hyperqueue

        self._api, self._client, self._folder = hyperqueue, hyperqueue.Client(server), folder

    def job_of(self, tasks):
        job = self._api.Job(default_workdir=self._folder)
        for _ in range(tasks):
            job.program(["/bin/true"], stdout=None, stderr=None)
        return job

    def run(self, job, times=1, poll=0.02):
        def report(jobs):
            raise _Progress(*jobs.values())

        ids = tuple(self._client.submit(job).id for _ in range(times))
        while True:
            try:
                self._client.connection.wait_for_jobs(ids, report)
            except _Progress as progress:
                if all(each["completed"] for each in progress.args):
                    assert all(each["finished"] == each["total"] for each in progress.args)
                    return
            time.sleep(poll)


@contextlib.contextmanager
def hyperqueue(slots):
    """None if it is not installed. Its worker gets a small process of its own, because it forks for each task."""
    if not has_hyperqueue():
        yield None
        return
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        server = context.Process(target=_serve_hyperqueue, args=(folder, slots, far))
        server.start()
        try:
            yield HyperQueue(near.recv(), folder)
        finally:
            server.kill()
            server.join()
