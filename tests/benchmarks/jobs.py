"""Launch time, task rate and output rate, beside Slurm's and HyperQueue's."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import peers
from benchmarks.timing import OwnTime, cluster_on, command, compare, race, seconds
from support.cluster import CPLANE

ARRAY, SEPARATE = 5000, 2000
OUTPUT_MB = 400
IDLE_SECONDS = 0.3


def _run_everywhere(embedded, rabbit, *words):
    return {
        "cplane, embedded": command((CPLANE, "run", *words), embedded.env),
        "cplane, gateway to RabbitMQ": command((CPLANE, "run", *words), rabbit.gateway_env),
        "cplane, straight to RabbitMQ": command((CPLANE, "run", *words), rabbit.env),
        **({"srun": command(("srun", *words))} if peers.has_slurm() else {}),
    }


def launch(folder, broker):
    with cluster_on(None, folder) as embedded, cluster_on(broker, folder) as rabbit:
        for ranks in (1, 4, 32, 256):
            rivals = _run_everywhere(embedded, rabbit, "-n", ranks, *["-O"] * (ranks > 64), "true")
            for name, cluster in (("Client, embedded", embedded), ("Client, RabbitMQ", rabbit)):
                rivals[name] = partial(cluster.client.run, ["true"], ntasks=ranks, overcommit=ranks > 64)
            medians = race(f"run -n {ranks} true", rivals, 11 if ranks > 64 else 21)
            for ours in ("cplane, embedded", "cplane, gateway to RabbitMQ") if ranks > 1 else ():
                compare(medians, ours, "srun", 2)
            if ranks == 4:
                compare(medians, "cplane, straight to RabbitMQ", "srun", 1 / 1.5)


def output(folder, broker):
    script = f"yes {'x' * 79} | head -c {OUTPUT_MB // 4}000000"
    with cluster_on(None, folder) as embedded, cluster_on(broker, folder) as rabbit:
        rivals = _run_everywhere(embedded, rabbit, "-n", 4, "sh", "-c", script)
        printed = rabbit.ok("run", "-n", 4, "sh", "-c", script, text=False)
        assert printed == (b"x" * 79 + b"\n") * (OUTPUT_MB * 12_500), "a line is torn or missing"
        del printed
        medians = race("stdout of 4 ranks", rivals, 3, dict.fromkeys(rivals, OUTPUT_MB), "MB")
    for ours in [name for name in rivals if name != "srun"]:
        compare(medians, ours, "srun", 2)


def _array(client, tasks):
    assert client.wait(client.submit(["/bin/true"], array=range(tasks))).elements == {"completed": tasks}


def _separate(client, tasks):
    assert {job.state for job in client.wait_many(client.submit_many([["/bin/true"]] * tasks))} == {"completed"}


def _bare_processes(tasks):
    """With an environment and pipes, as any task has."""
    environment = dict(os.environ)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: subprocess.run(["/bin/true"], env=environment, capture_output=True), range(tasks)))


def _on_new_hyperqueue(slots, jobs, tasks_each):
    """Its worker shares a process with its server, so each fork gets slower as the history grows."""
    with peers.hyperqueue(slots) as peer:
        peer.run(peer.job_of(slots))
        job = peer.job_of(tasks_each)
        return OwnTime(seconds(lambda: peer.run(job, jobs)))


def tasks(folder, broker):
    for slots in (64, 2):
        with cluster_on(broker, folder, cpus=slots) as rabbit:
            work = {
                "an array": (ARRAY, partial(_array, rabbit.client, ARRAY)),
                "separate jobs": (SEPARATE, partial(_separate, rabbit.client, SEPARATE)),
                "the floor: subprocess alone": (SEPARATE, partial(_bare_processes, SEPARATE)),
            }
            if peers.has_hyperqueue():
                work["HyperQueue"] = (SEPARATE, partial(_on_new_hyperqueue, slots, 1, SEPARATE))
                work["HyperQueue, separate jobs"] = (SEPARATE, partial(_on_new_hyperqueue, slots, SEPARATE, 1))
            if peers.has_slurm():
                work["Slurm"] = (3 * slots, partial(peers.slurm_array, 3 * slots, slots))
            amounts, rivals = ({name: each[column] for name, each in work.items()} for column in (0, 1))
            medians = race(f"/bin/true through RabbitMQ on {slots} slots", rivals, 5, amounts, "tasks")
        compare(medians, "an array", "HyperQueue", 2)
        compare(medians, "an array", "Slurm", 25)
        compare(medians, "separate jobs", "HyperQueue", 1.5)
        compare(medians, "separate jobs", "HyperQueue, separate jobs", 1.5)


def _bare_durable_task(journal):
    """The job is on disk before it starts, and its end before anyone hears of it."""

    def record():
        os.pwrite(journal.fileno(), os.urandom(512), 0)
        os.fdatasync(journal)

    record()
    subprocess.run(["/bin/true"])
    record()


def latency(folder, _):
    with (
        cluster_on(None, folder, cpus=2) as embedded,
        peers.hyperqueue(2) as hyperqueue,
        open(folder / "journal", "wb") as journal,
    ):
        rivals = {
            "Client, embedded": partial(embedded.client.run, ["/bin/true"]),
            "the floor: two flushes and a start": partial(_bare_durable_task, journal),
        }
        if hyperqueue:
            rivals["HyperQueue"] = partial(hyperqueue.run, hyperqueue.job_of(1), poll=0.0005)
        medians = race("one task on an idle cluster, from submit to result", rivals, rest=IDLE_SECONDS)
    compare(medians, "Client, embedded", "HyperQueue", 2)
