"""Runs the manual's examples. test_install.py runs the README's installation, and .ci/run its test command."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.broker import require, wait_until
from support.cluster import Cluster, running_cluster
from support.manual import PAGES, ROOT, blocks_of

SHELL = ("bash", "-e", "-o", "pipefail", "-c")
INTERPRETERS = {"sh": SHELL, "bash": SHELL, "python": (sys.executable, "-c")}
NOT_RUN = {"container", "hosts"}
MARKS = {"file", "rabbitmq", "until-stopped", *NOT_RUN}
DASK_ON_THE_LOOPBACK = {
    "DASK_JOBQUEUE__SLURM__SCHEDULER_OPTIONS": repr({"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}),
    "DASK_JOBQUEUE__SLURM__WORKER_EXTRA_ARGS": repr(["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]),
}
CANNOT_START = (125, 126, 127)


def examples_of(page):
    return [
        block
        for block in blocks_of(page)
        if "file" in block.marks
        or (block.language in INTERPRETERS and not (NOT_RUN & set(block.marks) or block.installs))
    ]


def furnish(folder, examples):
    """What a reader would have: the clone, and programs and data of their own."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "tests").symlink_to(ROOT / "tests")
    (folder / "docs").mkdir()
    (folder / "sample.raw").touch()
    for name in {name for block in examples for name in re.findall(r"(?<![\w.])\./([\w-]+)(?![\w./-])", block.code)}:
        (folder / name).write_text("#!/bin/sh\n")
        (folder / name).chmod(0o755)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def run(block, cluster, folder):
    assert not re.search("amqps?://", block.code), f"{block.place} names a broker; mark it `hosts` or `rabbitmq`"
    for program in {"curl", "mpicc"}.intersection(block.code.split()):
        require(shutil.which(program), f"{program}: `apt install curl libopenmpi-dev`")
    env = {**cluster.env, "PATH": f"{Path(sys.executable).parent}:{cluster.env['PATH']}", "no_proxy": "*"}
    env.update(DASK_ON_THE_LOOPBACK)
    words, log = [*INTERPRETERS[block.language], block.code.replace("9464", free_port())], folder.parent / "output"
    print(block.place, block.code, sep="\n")
    with log.open("w") as output:
        process = subprocess.Popen(words, cwd=folder, env=env, process_group=0, stdin=subprocess.DEVNULL, stdout=output)
    try:
        if "until-stopped" in block.marks:
            wait_until(lambda: log.read_text() or process.poll() is not None, f"{block.place} to print", 30)
            assert process.poll() is None, block.place
        else:
            assert process.wait(100) == 0, f"{block.place}: {log.read_text()}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def check_jobs(cluster):
    """A submit succeeds whatever becomes of its job."""
    if cluster.broker or (cluster.home / "embedded" / "gateway.sock").exists():
        wait_until(lambda: not cluster.client.jobs(), "the page's jobs to end", 60)
        assert [job for job in cluster.client.jobs(all=True) if job.exit_code in CANNOT_START] == []


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, request):
    folder, examples = tmp_path / "work", examples_of(page)
    furnish(folder, examples)
    with contextlib.ExitStack() as stack:
        clusters = {False: stack.enter_context(Cluster(tmp_path / "home"))}
        if any("rabbitmq" in block.marks for block in examples):
            url = request.getfixturevalue("broker_url")
            clusters[True] = rabbit = stack.enter_context(running_cluster(tmp_path / "head", url, ["node1"]))
            rabbit.start("gateway", "serve", "gateway")
            wait_until(lambda: len(rabbit.client.status().components) == 3, "the gateway", 30)
        for block in examples:
            if "file" in block.marks:
                (folder / block.marks["file"]).write_text(block.code)
            else:
                run(block, clusters["rabbitmq" in block.marks], folder)
        for cluster in clusters.values():
            check_jobs(cluster)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_mark_is_known_and_each_file_is_used(page):
    blocks = list(blocks_of(page))
    assert {mark for block in blocks for mark in block.marks} <= MARKS
    code = "".join(block.code for block in examples_of(page))
    assert [block.place for block in blocks if block.marks.get("file", "") not in code] == []
