"""Small workloads for tests, and large ones for benchmarks."""

import csv
import json
import random

import pytest

from controlplane import InvalidWorkload, Platform, Workloads, load_workloads, simulate


def delay(seconds, **more):
    return {"type": "delay", "delay": seconds, **more}


def sequence(*steps, **more):
    return {"type": "composed", "seq": list(steps), **more}


def job(id=1, profile="p", subtime=0, res=2, **more):
    return {"id": id, "subtime": subtime, "res": res, "profile": profile, **more}


def document(jobs=None, nb_res=4, **profiles):
    return {"nb_res": nb_res, "jobs": [job()] if jobs is None else jobs, "profiles": profiles or {"p": delay(10)}}


def saved(folder, content, name="workload.json"):
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


def faults_of(*paths):
    with pytest.raises(InvalidWorkload) as caught:
        load_workloads(*paths)
    return caught.value.faults


def built(jobs, **profiles):
    workloads = Workloads()
    workloads.add("w0", jobs, profiles or {"p": delay(10)})
    return workloads


def run(jobs, policy="fcfs", nodes=4, **profiles):
    return simulate(built(jobs, **profiles), policy, Platform(nodes))


def starts(results):
    return {each.job.id: each.started for each in results.ran}


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def swf_line(number, submit=0, run=10, size=2, limit=-1, status=1, user=-1, allocated=None):
    allocated = size if allocated is None else allocated
    return f"{number} {submit} 0 {run} {allocated} -1 -1 {size} {limit} -1 {status} {user} -1 -1 -1 -1 -1 -1\n"


def synthetic_swf(jobs, nodes, seed=1, load=0.7):
    """Widths and run times spread over their orders of magnitude, and limits up to five times too long."""
    rng = random.Random(seed)
    shapes = [(int(nodes ** (rng.random() ** 1.5)), int(10 ** rng.uniform(1, 4.5))) for _ in range(jobs)]
    gap = sum(size * run for size, run in shapes) / (jobs * nodes * load)
    lines, now = [f"; MaxProcs: {nodes}\n"], 0.0
    for number, (size, run) in enumerate(shapes, 1):
        now += rng.expovariate(1 / gap)
        lines.append(swf_line(number, int(now), run, size, int(run * rng.uniform(1, 5)), user=rng.randrange(50)))
    return "".join(lines)
