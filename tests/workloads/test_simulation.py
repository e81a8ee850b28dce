"""The simulation, policies and callbacks of one's own, and the results."""

import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane import InvalidWorkload, JobClass, Platform, UsageError, load_workloads, simulate
from controlplane.workloads.numbering import numbered
from controlplane.workloads.replaying import MARGIN_SECONDS, stand_in
from support.workloads import built, delay, document, job, rows_of, run, saved, starts, swf_line, synthetic_swf

EXAMPLES = Path(__file__).parents[2] / "examples"
BLOCKED = [job("a", res=3, walltime=20), job("b", subtime=1, res=4), job("c", subtime=2, res=1, walltime=15)]


def test_easy_lets_a_short_job_pass_and_fcfs_does_not():
    assert starts(run(BLOCKED, "fcfs")) == {"a": 0, "b": 10, "c": 20}
    assert starts(run(BLOCKED, "easy")) == {"a": 0, "c": 2, "b": 12}


def test_fair_share_goes_by_the_jobs_users():
    jobs = [job(name, res=2, user=name[0]) for name in ("a1", "a2", "a3", "b1")]
    assert starts(run(jobs, "fairshare")) == {"a1": 0, "b1": 0, "a2": 10, "a3": 10}


def test_a_preempted_job_starts_again_from_the_beginning():
    workloads = built([job("low", res=4, **{"class": "spare"}), job("high", subtime=4, res=2)])
    results = simulate(workloads, "fairshare", classes={"spare": JobClass(priority=20, preemptible=True)})
    assert starts(results) == {"low": 14, "high": 4}
    assert (results.summary.preemptions, results.summary.node_seconds) == (1, 4 * 4 + 20 + 40)


def test_an_instant_has_its_ends_then_its_arrivals_then_one_decision():
    seen = []

    def in_order(simulation):
        seen.append((simulation.now, simulation.free, [each.id for each in simulation.waiting]))
        return simulation.waiting

    run([job("a", res=4), job("b", subtime=10), job("c", subtime=10)], in_order)
    assert seen == [(0, 4, ["a"]), (10, 4, ["b", "c"])]


def test_a_negative_submit_time_is_zero_but_keeps_its_place():
    results = run([job("a", res=4), job("b", subtime=-5, res=4)])
    assert [(each.job.id, each.submitted, each.started) for each in results.outcomes] == [("b", 0, 0), ("a", 0, 10)]


@pytest.mark.parametrize("jobs", [[], [job(res=5)]])
def test_a_run_in_which_nothing_starts_still_has_results(tmp_path, jobs):
    results = run(jobs)
    results.write(tmp_path)
    assert (results.summary.rejected, results.summary.mean_waiting_time) == (len(jobs), 0)
    rows = [list(row.values())[7:16] for row in rows_of(tmp_path / "jobs.csv")]
    assert rows == [["REJECTED", *[""] * 8]] * len(jobs)


def test_a_job_stopped_at_its_limit_is_charged_until_then():
    assert run([job(walltime=3)]).summary.node_seconds == 2 * 3


@pytest.mark.parametrize("policy", ["fcfs", "easy", "fairshare"])
def test_the_schedule_does_not_depend_on_the_unit_of_size(tmp_path, policy):
    small = load_workloads(saved(tmp_path, synthetic_swf(500, 64, load=1.1), "log.swf"))
    jobs = [
        job(each.id.zfill(3), each.profile, each.submit, each.size, walltime=each.limit, user=each.user)
        for each in small
    ]
    profiles = {name: delay(each.seconds) for name, each in small.by_name["w0"].profiles.items()}
    wide = [{**each, "res": each["res"] * 2048} for each in jobs]
    assert starts(run(wide, policy, 64 * 2048, **profiles)) == starts(run(jobs, policy, 64, **profiles))


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 6), st.integers(1, 5), st.booleans()), max_size=20),
    st.sampled_from(["fcfs", "easy", "fairshare"]),
)
def test_every_job_runs_and_no_node_has_two_at_once(shapes, policy):
    jobs = [
        job(at, str(time), submit, size, walltime=4, user=at % 3, **{"class": "background" if weak else "normal"})
        for at, (submit, size, time, weak) in enumerate(shapes)
    ]
    results = run(jobs, policy, 6, **{str(time): delay(time) for time in range(1, 6)})
    taken = [
        (node, second)
        for each, ranges in numbered(results.ran, 6)
        for first, end in ranges
        for node in range(first, end)
        for second in range(int(each.started), int(each.finished))
    ]
    assert len(set(taken)) == len(taken) == sum(size * min(time, 4) for _, size, time, _ in shapes)
    assert all(node < 6 for node, _ in taken) and all(each.waiting_time >= 0 for each in results.outcomes)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (lambda simulation: simulation.waiting, "started w0!b on 2 nodes; it needs 4"),
        (lambda simulation: [next(iter(simulation.waiting))] * 2, "w0!a, which is not a waiting job"),
        (lambda simulation: ["a"], "'a', which is not a waiting job"),
        (lambda simulation: [], "has not started w0!a"),
        (lambda simulation: simulation.wake_at(0), "cannot be woken"),
        ("sjf", "there is no policy 'sjf'"),
    ],
)
def test_a_policy_that_breaks_the_rules_is_told_how(policy, cause):
    with pytest.raises(UsageError, match=cause):
        run([job("a"), job("b", res=4)], policy)


def test_a_policy_may_ask_to_be_woken():
    def each_minute(simulation):
        if simulation.now % 60 == 0:
            return simulation.waiting
        return simulation.wake_at(simulation.now // 60 * 60 + 60)

    assert starts(run([job("a", subtime=1), job("b", subtime=61)], each_minute)) == {"a": 60, "b": 120}


def test_a_callback_adds_jobs_to_its_run_alone():
    def follow_up(simulation, happening, outcome):
        if happening == "ended":  # For the added jobs' own ends, this is a repeat.
            simulation.add("extra", [job("past"), job("later", subtime=50)], {"p": delay(1)})

    workloads = built([job("a")])
    assert starts(simulate(workloads, on_event=follow_up)) == {"a": 0, "past": 10, "later": 50}
    assert len(workloads) == 1


def test_a_refused_addition_leaves_nothing_behind():
    def task(flops):
        return {"type": "parallel_homogeneous", "cpu": flops, "com": 0}

    def add_twice(simulation, happening, outcome):
        if happening == "started" and outcome.job.id == "a":
            with pytest.raises(InvalidWorkload, match="not modelled"):
                simulation.add("w0", [job("b", "q"), job("c", "io")], {"q": task(1e9), "io": {"type": "send"}})
            simulation.add("w0", [job("b", "q")], {"q": task(5e9)})

    results = simulate(built([job("a")]), "easy", Platform(4), on_event=add_twice)
    assert [(each.job.id, each.finished) for each in results.outcomes] == [("a", 10), ("b", 5)]


def test_the_csv_files(tmp_path):
    run(BLOCKED, "easy").write(tmp_path / "new")
    assert (tmp_path / "new/jobs.csv").read_text().splitlines()[2] == (
        "c,w0,p,2.000000,1,15.000000,1,COMPLETED_SUCCESSFULLY,2.000000,10.000000,12.000000,0.000000,10.000000,"
        "1.000000,3,-1.000000,"
    )
    last, (schedule,) = rows_of(tmp_path / "new/jobs.csv")[2], rows_of(tmp_path / "new/schedule.csv")
    assert (last["requested_time"], last["stretch"], last["allocated_resources"]) == ("-1.000000", "2.100000", "0-3")
    wanted = {"makespan": "22.000000", "mean_waiting_time": "3.666667", "nb_jobs": "3", "time_idle": "8.000000"}
    assert wanted.items() <= schedule.items() and len(schedule) == 26


def test_stretch_survives_a_job_that_takes_no_time(tmp_path):
    saved(tmp_path, "0 init\n", "0.txt")
    instant = {"type": "smpi", "trace": str(saved(tmp_path, "0.txt\n", "index"))}
    run([job(1, res=4), job(2, res=4)], p=instant).write(tmp_path)
    assert [(row["stretch"], row["allocated_resources"]) for row in rows_of(tmp_path / "jobs.csv")] == [
        ("1.000000", "0-3")
    ] * 2


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2", "@SUM(A1)", " =x", "\tx", '=a,"b"\n;=c'])
def test_names_that_look_like_formulas_stay_text(tmp_path, name):
    run([job(name, name)], **{name: delay(1)}).write(tmp_path)
    (row,) = rows_of(tmp_path / "jobs.csv")
    assert (row["job_id"], row["profile"], row["success"]) == (f"'{name}", f"'{name}", "1")


def test_plots(tmp_path):
    pytest.importorskip("matplotlib")
    run([*BLOCKED, job("$\\frac$")]).plot(tmp_path)
    assert [(tmp_path / name).read_bytes()[:4] for name in ("gantt.png", "utilisation.png")] == [b"\x89PNG"] * 2


def test_a_stand_in_has_a_limit_only_if_the_file_gave_one(tmp_path):
    lines = swf_line(1) + swf_line(2, limit=10) + swf_line(3, limit=5) + swf_line(4, limit=100)
    outcomes = simulate(load_workloads(saved(tmp_path, lines, "log.swf"))).outcomes
    planned = [(float(command[1]), options["time"]) for command, options in (stand_in(each, 10) for each in outcomes)]
    assert planned == [(1, None), (1, 1 + MARGIN_SECONDS), (0.5 + MARGIN_SECONDS, 0.5), (1, 10)]


def test_the_example_policy_shortens_the_wait(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["workload_policy.py", str(EXAMPLES / "workload.json")])
    runpy.run_path(str(EXAMPLES / "workload_policy.py"), run_name="__main__")
    waits = {line.split()[0]: float(line.split()[1]) for line in capsys.readouterr().out.splitlines()}
    assert waits["shortest_first"] < waits["fcfs"]


def test_the_command_sets_runs_side_by_side(fresh, tmp_path):
    path = saved(tmp_path, document(BLOCKED))
    assert fresh.json("workload", "simulate", path, "--policy", "fcfs")["mean_waiting_time"] == 9
    table = fresh.ok("workload", "simulate", path, "--policy", "fcfs,EASY", "--nodes", "4,8", "--out", tmp_path / "out")
    assert "mean wait (s) 9.00 3.67 0.00 0.00" in " ".join(table.split())
    assert len(rows_of(tmp_path / "out/easy-8/jobs.csv")) == 3


def test_the_command_checks_each_file(fresh, tmp_path):
    good = saved(tmp_path, swf_line(1) + swf_line(2, run=0), "log.swf")
    bad = saved(tmp_path, document([job(at, "gone") for at in range(30)]))
    assert "SWF lines dropped: 1 (no run time: 1)" in fresh.ok("workload", "check", good)
    done = fresh.cplane("workload", "check", good, bad, "--json")
    assert (done.returncode, [len(each["faults"]) for each in json.loads(done.stdout)]) == (1, [0, 30])
    done = fresh.cplane("workload", "simulate", bad)
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (1, "", "cplane: and 20 more")
