"""Comparisons with Batsim and pyss on public workloads, which may not be redistributed.

CPLANE_TEST_WORKLOADS names a folder with swf/, batsim/ and expected/.
"""

import csv
import gzip
import os
from pathlib import Path

import pytest

from controlplane import InvalidWorkload, load_platform, load_workloads, simulate
from support.workloads import built, job, rows_of, starts

DATA = Path(os.environ.get("CPLANE_TEST_WORKLOADS", ""))
pytestmark = pytest.mark.skipif(not DATA.name, reason="set CPLANE_TEST_WORKLOADS to the public workloads' folder")


def batsim_runs(platform):
    found = sorted(DATA.glob(f"expected/batsim-4.2.1-fcfs/*.{platform}.csv"))
    assert found
    for path in found:
        workloads = load_workloads(DATA / "batsim/v4.2.1" / f"{path.name.partition('.')[0]}.json")
        yield simulate(workloads, "fcfs"), {row["job_id"]: row for row in rows_of(path)}


@pytest.mark.parametrize(("policy", "column"), [("fcfs", "start_fcfs"), ("easy", "start_easy_batched")])
@pytest.mark.parametrize(("name", "log"), [("kth", "KTH-SP2"), ("nasa", "NASA-iPSC-1993-3.1-cln")])
def test_every_start_in_the_archives_logs(name, log, policy, column):
    with gzip.open(DATA / f"expected/{name}_starts.csv.gz", "rt") as file:
        expected = {row["job_id"]: float(row[column]) for row in csv.DictReader(file)}
    assert starts(simulate(load_workloads(DATA / f"swf/{log}.swf.gz"), policy)) == expected


def test_every_cell_of_batsims_runs_without_latency(tmp_path):
    for results, expected in batsim_runs("zero-latency"):
        results.write(tmp_path)
        ours = {row["job_id"]: row for row in rows_of(tmp_path / "jobs.csv")}
        for name, row in expected.items():
            for derived in ("waiting_time", "turnaround_time", "stretch"):  # The last digit may be rounded otherwise.
                assert float(ours[name].pop(derived)) == pytest.approx(float(row.pop(derived)), abs=1.5e-6)
        assert ours == expected


def test_the_run_times_and_states_of_batsims_runs_on_a_cluster():
    for results, expected in batsim_runs("cluster512"):
        for each in results.outcomes:
            row = expected[each.job.id]
            precision = max(1.5e-6, each.submitted * 4e-16)  # Batsim subtracts two readings of its clock.
            assert each.state == row["final_state"]
            assert each.run_time == pytest.approx(float(row["execution_time"]), abs=precision), each.job


def test_homogeneous_durations():
    platform = load_platform(DATA / "batsim/platforms/cluster512.xml")
    for row in rows_of(DATA / "expected/homogeneous_durations_cluster512.csv"):
        profile = {"type": "parallel_homogeneous", "cpu": float(row["cpu"]), "com": float(row["com"])}
        results = simulate(built([job(res=int(row["res"]))], p=profile), "fcfs", platform)
        assert f"{results.summary.makespan:f}" == row["execution_time"]


def test_each_of_batsims_own_files_loads_and_runs_unless_it_needs_storage_or_messages():
    paths = sorted(DATA.glob("batsim/**/*.json"))
    assert paths
    for workloads in map(load_workloads, paths):
        try:
            assert simulate(workloads).summary.jobs == len(workloads)
        except InvalidWorkload as error:
            assert all(any(word in fault.lower() for word in ("pfs", "storage", "send")) for fault in error.faults)
