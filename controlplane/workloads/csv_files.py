"""Writes results in the two CSV files of Batsim 4."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from controlplane.workloads.numbering import numbered
from controlplane.workloads.outcomes import SUCCEEDED, Outcome
from controlplane.workloads.results import Results, slowdown

_JOB_COLUMNS = (
    "job_id,workload_name,profile,submission_time,requested_number_of_resources,requested_time,success,final_state,"
    "starting_time,execution_time,finish_time,waiting_time,turnaround_time,stretch,allocated_resources,"
    "consumed_energy,metadata"
)
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
_SEPARATOR = re.compile(r'[",;\t\r\n]')


@lru_cache(4096)
def _text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, so that gets an apostrophe."""
    if _FORMULA.match(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _SEPARATOR.search(text) else text


def _job_row(outcome: Outcome, run: str) -> str:
    job = outcome.job
    return (
        f"{job.id if job.id.isalnum() else _text(job.id)},{_text(job.workload)},{_text(job.profile)},"
        f"{outcome.submitted:f},{job.size},{job.limit or -1:f},{outcome.state == SUCCEEDED:d},{outcome.state},"
        f"{run},{_text(outcome.note)}"
    )


def _job_rows(results: Results) -> Iterator[str]:
    yield _JOB_COLUMNS
    for each, ranges in numbered(results.ran, results.nodes):
        nodes = " ".join([f"{first}-{end - 1}" if end - first > 1 else str(first) for first, end in ranges])
        finished = each.finished
        yield _job_row(
            each,
            f"{each.started:f},{each.run_time:f},{finished:f},{each.waiting_time:f},{finished - each.submitted:f},"
            f"{slowdown(each):f},{nodes},-1.000000",
        )
    yield from (_job_row(each, "," * 7) for each in results.outcomes if not each.started >= 0)


def _schedule_rows(results: Results) -> Iterator[str]:
    summary, finished = results.summary, len(results.ran)
    cells = {
        "batsim_version": "controlplane",
        "consumed_joules": 0.0,
        "makespan": summary.makespan,
        "max_slowdown": summary.max_slowdown,
        "max_turnaround_time": summary.max_turnaround_time,
        "max_waiting_time": summary.max_waiting_time,
        "mean_slowdown": summary.mean_slowdown,
        "mean_turnaround_time": summary.mean_turnaround_time,
        "mean_waiting_time": summary.mean_waiting_time,
        "nb_computing_machines": summary.nodes,
        "nb_grouped_switches": 0,
        "nb_jobs": summary.jobs,
        "nb_jobs_finished": finished,
        "nb_jobs_killed": finished - summary.succeeded,
        "nb_jobs_rejected": summary.rejected,
        "nb_jobs_success": summary.succeeded,
        "nb_machine_switches": 0,
        "scheduling_time": results.deciding_seconds,
        "simulation_time": results.real_seconds,
        "success_rate": summary.succeeded / (summary.jobs or 1),
        "time_computing": summary.node_seconds,
        "time_idle": max(0.0, summary.makespan * summary.nodes - summary.node_seconds),
        "time_sleeping": 0.0,
        "time_switching_off": 0.0,
        "time_switching_on": 0.0,
        "time_unavailable": 0.0,
    }
    yield ",".join(cells)
    yield ",".join(f"{cell:f}" if isinstance(cell, float) else str(cell) for cell in cells.values())


def _write(path: str, rows: Iterable[str]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(f"{row}\n" for row in rows)


def write_csv_files(results: Results, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    _write(os.path.join(folder, "jobs.csv"), _job_rows(results))
    _write(os.path.join(folder, "schedule.csv"), _schedule_rows(results))
