"""How long each kind of profile takes, and how its job ends."""

from math import inf

import pytest

from controlplane import InvalidWorkload, Platform, UsageError, load_platform, load_workloads, simulate
from support.workloads import built, delay, document, faults_of, job, run, saved, sequence, swf_line

PLATFORM = Platform(64, flops=100, bandwidth=1e6, backbone=8e6, latency=0.5)
SPREAD = {"generation_strategy": "DefinedAmountsSpreadUniformly"}


def seconds(profile, res=2, **others):
    (outcome,) = simulate(built([job(res=res)], p=profile, **others), "fcfs", PLATFORM).outcomes
    return outcome.run_time


def homogeneous(cpu, com, kind="parallel_homogeneous", **more):
    return {"type": kind, "cpu": cpu, "com": com, **more}


@pytest.mark.parametrize(
    ("profile", "res", "expected"),
    [
        ({"type": "DelayProfile", "delay": 3}, 2, 3),
        (homogeneous(300, 0), 4, 3),
        (homogeneous(300, 1e6, "msg_par_hg"), 2, 3.5),
        (homogeneous(100, 1e6, "ParallelTaskHomogeneousProfile"), 4, 3.5),
        (homogeneous(100, 1e6, "ptask_homogeneous"), 16, 30.5),
        (homogeneous(100, 1e6), 1, 1),
        (homogeneous(800, 0, "msg_par_hg_tot"), 4, 2),
        (homogeneous(0, 4e6, "parallel_homogeneous_total"), 4, 3.5),
        (homogeneous(0, 12e6, "ParallelTaskHomogeneousProfile", **SPREAD), 4, 3.5),
        (homogeneous(200, 12e6, "ParallelTaskHomogeneousProfile", **SPREAD), 1, 2),
        ({"type": "msg_par", "cpu": [100, 0], "com": [0] * 4}, 2, 1),
        ({"type": "parallel", "cpu": [0, 0], "com": [0] * 4}, 2, 1e-5),
        ({"type": "ptask", "cpu": [0] * 3, "com": [0, 1e6, 2e6, *[0] * 6]}, 3, 3.5),
        ({"type": "ParallelTaskProfile", "com": [0, 0, 0, 1e6, 0, 0, 3e6, 0, 0]}, 3, 4.5),
    ],
)
def test_the_slowest_of_node_link_and_backbone_sets_the_time(profile, res, expected):
    assert seconds(profile, res) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("count", ["nb", "repeat"])
def test_a_sequence_is_repeated_under_either_name(count):
    assert seconds(sequence("d", "h", "d", **{count: 3}), d=delay(10), h=homogeneous(100, 0)) == 63


def test_deep_and_repeated_sequences_are_not_unrolled():
    chain = {f"s{at}": sequence(f"s{at + 1}") for at in range(5000)}
    doubling = {f"s{at}": sequence(f"s{at + 1}", f"s{at + 1}") for at in range(5000, 5040)}
    leaves = {f"h{at}": homogeneous(100, 0) for at in range(16)}
    assert seconds(sequence("s0", repeat=1000), **chain, **doubling, s5040=sequence(*leaves), **leaves) == 16e3 * 2**40


def test_a_sequence_without_end_needs_a_limit():
    profiles = {f"s{at}": sequence(f"s{at + 1}", repeat=10**15) for at in range(40)} | {"s40": homogeneous(1, 0)}
    assert run([job(profile="s0", walltime=7)], **profiles).summary.makespan == 7
    with pytest.raises(InvalidWorkload, match="w0!1: it has no limit"):
        run([job(profile="s0")], **profiles)


@pytest.mark.parametrize(
    ("profile", "walltime", "state", "taken"),
    [
        (delay(10), None, "COMPLETED_SUCCESSFULLY", 10),
        (delay(10), -1, "COMPLETED_SUCCESSFULLY", 10),
        (delay(10), 4, "COMPLETED_WALLTIME_REACHED", 4),
        (delay(10), 10, "COMPLETED_WALLTIME_REACHED", 10),
        (homogeneous(1e10, 0), 10, "COMPLETED_SUCCESSFULLY", 10),
        (delay(10, ret=3), 100, "COMPLETED_FAILED", 10),
        (delay(10, ret=-1), 100, "COMPLETED_FAILED", 10),
        (sequence("good", "bad", "good", repeat=3), 100, "COMPLETED_FAILED", 20),
        (sequence("good", repeat=3, ret=1), 100, "COMPLETED_FAILED", 30),
    ],
)
def test_how_a_job_ends(profile, walltime, state, taken):
    (outcome,) = run([job(walltime=walltime)], p=profile, good=delay(10), bad=delay(10, ret=2)).outcomes
    assert (outcome.state, outcome.run_time) == (state, taken)


def test_an_swf_job_times_out_only_above_a_time_that_it_asked_for(tmp_path):
    lines = swf_line(1, limit=10) + swf_line(2, limit=9) + swf_line(3)
    outcomes = simulate(load_workloads(saved(tmp_path, lines, "log.swf"))).outcomes
    assert [(each.state.endswith("REACHED"), each.run_time) for each in outcomes] == [(0, 10), (1, 9), (0, 10)]


@pytest.mark.parametrize("kind", ["msg_par_hg_pfs0", "data_staging", "recv", "ForkJoinCompositionProfile"])
def test_a_profile_that_is_not_modelled_is_refused_by_name_if_a_job_uses_it(kind):
    assert seconds(delay(1), unused={"type": kind}) == 1
    with pytest.raises(InvalidWorkload, match=f'w0!1: profile "io" is of type {kind}, whose duration is not modelled'):
        seconds(sequence("d", "io"), d=delay(1), io={"type": kind})


def traced(folder, *ranks, res=None, **more):
    for rank, actions in enumerate(ranks):
        saved(folder, "".join(f"{rank} {action}\n" for action in actions.split(", ")), f"app/{rank}.txt")
    saved(folder, "".join(f"{rank}.txt\n" for rank in range(len(ranks))), "app/index")
    profile = {"type": "TraceReplayProfile", "trace_type": "SMPI", "filename": "app/index"}
    return saved(folder, document([job(res=res or len(ranks), **more)], p=profile))


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (["init, compute 300, finalize", "init, sleep 1, finalize"], 3 + 1),
        (["send 1 0 2e6, compute 100", "compute 300, recv 0 0 2e6"], 3 + 2.5 + 1),
        (["Send 1 2e6", "Recv 0 2e6"], 2.5),
        (["send 1 2e5 1, recv 1 0", "recv 0 2e5 1, send 0 0"], 1.3 + 0.5),
        (["init 1, send 1 0 1e6", "recv -555 -444 1e6"], 8.5),
        (["send 1 0 0, recv 1 0 0", "send 0 0 0, recv 0 0 0"], 0.5),
        (["isend 1 7 2e6, compute 200, wait 0 1 7", "irecv 0 7 2e6, compute 100, waitall"], 2.5),
        (["isend 1 1e6, wait, compute 100", "irecv 0 1e6, wait"], 2.5),
        (["isend 1 1 1e6, send 1 2 3e6", "recv 0 2 3e6, compute 100, recv 0 1 1e6"], 3.5 + 1 + 1.5),
        (["irecv 1 0 1e6, irecv 2 0 1e6, waitall", "send 0 0 1e6", "send 0 0 1e6"], 2.5),
        (["compute 200, barrier", "barrier, compute 100"], 2 + 1 + 1),
        (["bcast 1e6"] * 4, 2 * 1.5),
        (["reduce 125000 100 0 0"] * 2, 1.5 + 1),
        (["allreduce 1e6 0"] * 2, 3),
        (["alltoall 1e6 1e6"] * 3, 2.5),
        (["gather 1e6 1e6 1"] * 4, 3.5),
        (["scatter 1e6 1e6 0 1 1"] * 3, 8.5),
        (["gatherv 9e6 9e6 1e6 2e6 0", "gatherv 1e6 0 0 0 0", "gatherv 2e6 0 0 0 0"], 3.5),
        (["scatterv 9e6 1e6 2e6 9e6 0", "scatterv 0 0 0 1e6 0", "scatterv 0 0 0 2e6 0"], 3.5),
        (["allgatherv 1e6 1e6 2e6", "allgatherv 2e6 1e6 2e6"], 2.5),
        (["alltoallv 9 5e6 1e6 9 5e6 2e6", "alltoallv 9 2e6 5e6 9 1e6 5e6"], 2.5),
        (["reducescatter 1e6 2e6 100"] * 2, 2.5 + 1),
        (["m_usage 0.1 100, m_usage 0.9 200", "m_usage 1 100"], 3),
    ],
)
def test_a_trace_is_played_rank_by_rank(tmp_path, ranks, expected):
    results = simulate(load_workloads(traced(tmp_path, *ranks)), "fcfs", PLATFORM)
    assert results.summary.makespan == pytest.approx(expected)


@pytest.mark.parametrize(("mapping", "expected"), [(None, 6), ([0, 1, 1], 3)])
def test_ranks_on_one_node_share_its_speed(tmp_path, mapping, expected):
    path = traced(tmp_path, "compute 300", "compute 100", "compute 100", res=2, smpi_ranks_to_hosts_mapping=mapping)
    assert simulate(load_workloads(path), "fcfs", PLATFORM).summary.makespan == expected


@pytest.mark.parametrize(
    ("ranks", "more", "cause"),
    [
        (["init, recv 1 0 8", "init"], {}, "0.txt:2: this recv waits for ever"),
        (["barrier", "bcast 8"], {}, "1.txt:1: this bcast meets a barrier"),
        (["send 2 0 8", "init"], {}, "0.txt:1: there is no rank 2 among 2"),
        (["init", "scan 8"], {}, '1.txt:1: the action "scan" is not modelled'),
        (["compute"], {}, "too few arguments"),
        (["compute lots"], {}, "finite numbers"),
        (["compute -1"], {}, "negative"),
        (["bcast 8 0 99"], {}, "datatype 99"),
        (["init\n1 init"], {}, "0.txt:2: a line of rank 0"),
        (["init", "init"], {"smpi_ranks_to_hosts_mapping": [0]}, 'it maps 1 ranks to nodes, but profile "p" has 2'),
    ],
)
def test_a_fault_in_a_trace_is_found_on_loading(tmp_path, ranks, more, cause):
    (fault,) = faults_of(traced(tmp_path, *ranks, **more))
    assert cause in fault


def platform_file(folder, attributes="", others=""):
    master = '<cluster id="m" radical="0"><prop id="role" value="master"/></cluster>'
    cluster = f'<cluster id="c" radical="1-6, 9" speed="2Gf,1Gf" bw="8Gbps" lat="1ms" {attributes}/>'
    head = '\ufeff<?xml version="1.0"?>\r\n<!DOCTYPE platform SYSTEM "simgrid.dtd">'
    return saved(folder, f"{head}<platform><zone>{master}{cluster}{others}</zone></platform>", "platform.xml")


def test_a_simgrid_cluster_gives_the_platform(tmp_path):
    assert load_platform(platform_file(tmp_path)) == Platform(7, 2e9, 1e9, inf, 0.002)
    assert load_platform(platform_file(tmp_path, 'bb_bw="2GiBps" bb_lat="1s"')) == Platform(7, 2e9, 1e9, 2**31, 1.002)


@pytest.mark.parametrize(
    ("attributes", "others", "cause"),
    [
        ('topology="TORUS"', "", 'cluster c: topology="TORUS" is not modelled'),
        ('bb_bw="fast"', "", "'fast' is not an amount"),
        ("", '<host id="h" speed="1f"/>', "1 of those and 1 <host>"),
        ("", "<", "not valid XML"),
    ],
)
def test_another_platform_is_refused(tmp_path, attributes, others, cause):
    with pytest.raises(UsageError, match=cause):
        load_platform(platform_file(tmp_path, attributes, others))
