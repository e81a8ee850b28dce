"""Both file formats, and the checks."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane import InvalidWorkload, UsageError, Workloads, load_workloads, simulate
from controlplane.workloads import text
from controlplane.workloads.faults import MAX_FAULTS
from controlplane.workloads.fields import MAX_CONTAINERS
from support.workloads import built, delay, document, faults_of, job, saved, sequence, starts, swf_line

THREE_NODES = {"type": "parallel", "cpu": [1, 1, 1]}
LOG = "; Computer: café\n; MaxProcs: 8\n" + swf_line(1, limit=20, user=3) + swf_line(2, 5, 2.5, size=-1, allocated=4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (document(nb_res=None), "nb_res must be a whole number from 1 to 100,000,000, and is missing"),
        (document(nb_res=0), "nb_res must be a whole number from 1 to 100,000,000, not 0"),
        (document([job(profile="q")]), 'jobs[0] (id "1"): there is no profile "q"'),
        (document([job(1), job("1")]), 'jobs[1]: the id "1" is that of jobs[0] too'),
        (document([job(walltime=0)]), "jobs[0]: walltime must be a number above 0"),
        (document([job(res=2.0)]), "res must be a whole number from 1 to 100,000,000, not 2.0"),
        (document([job(res=0)]), "res must be a whole number"),
        (document([job(res=True)]), "not true"),
        (document([job(subtime="5")]), "subtime must be a number from"),
        (document([job(subtime=float("nan"))]), "not NaN"),
        (document([job("other!7")]), 'the id "other!7" is not w0!ID'),
        (document([7]), "jobs[0]: it must be an object, not 7"),
        (document([job(smpi_ranks_to_hosts_mapping=[0, 2])]), "must hold numbers from 0 to 1"),
        (document(p=delay(0)), 'profile "p": delay must be a number above 0'),
        (document(p={"type": "dellay"}), 'there is no profile type "dellay"; did you mean delay?'),
        (document(p=sequence("x")), 'profile "p": its step "x" is not a profile'),
        (document(p=sequence("p")), 'it contains itself: "p" > "p"'),
        (document(p=sequence("d", "q"), q=sequence("p"), d=delay(1)), '"p" > "q" > "p"'),
        (document(p=sequence("d", nb=2, repeat=3), d=delay(1)), "disagree"),
        (document(p=THREE_NODES), 'res is 2, but profile "p" is for 3 nodes'),
        (document(p=sequence("q"), q=sequence("r"), r=THREE_NODES), 'profile "r", in "p", is for 3 nodes'),
        (document(p={"type": "parallel", "cpu": [1, 1], "com": [0] * 3}), "com must have 4 entries"),
        (document(p={"type": "parallel", "cpu": [1, -1]}), "cpu[1] must be from 0"),
        (document(p={"type": "smpi", "trace": "gone.txt"}), "gone.txt: there is no such file"),
        (json.dumps(document()).replace('"res"', '"res": 1, "res"'), '"res" is given twice'),
        (json.dumps(document()).replace('"p": {', '"p": {}, "p": {'), 'profile "p" is defined twice'),
        ('{\n"nb_res": 4,\n}', "workload.json:3: not valid JSON at column 1"),
        (b'{\n"a": "caf\xe9"}', "workload.json:2: this is not UTF-8"),
        ("[]", "a workload is an object"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        pytest.param('{"a": ' + "9" * 5000 + "}", "thousands of digits", id="long number"),
    ],
)
def test_a_fault_is_named_once_with_its_place(tmp_path, content, cause):
    (fault,) = faults_of(saved(tmp_path, content))
    assert fault.startswith(str(tmp_path)) and cause in fault


def test_every_fault_of_every_file_is_reported_together(tmp_path):
    jobs = [job(1, "gone", res=0), job(2, "wide"), job(2, "loop")]
    first = saved(tmp_path, document(jobs, wide=THREE_NODES, loop=sequence("loop", "lost")))
    second = saved(tmp_path, "1 2 3\n" + swf_line(1) + swf_line(1), "log.swf")
    assert len(faults_of(first, second, tmp_path / "absent")) == 6 + 2 + 1


def test_a_sequence_of_two_sizes_fits_no_job():
    with pytest.raises(InvalidWorkload, match='"three", in "p"'):
        built([job()], p=sequence("two", "three"), two={"type": "parallel", "cpu": [1, 1]}, three=THREE_NODES)


def test_ids_have_the_workloads_name_and_ties_go_by_id_as_text(tmp_path):
    path = saved(tmp_path, document([job(9), job("flow0"), job(10), job("w0!2")]))
    assert [each.full_id for each in load_workloads(path)] == ["w0!10", "w0!2", "w0!9", "w0!flow0"]


def test_workloads_are_named_by_position_or_by_the_user(tmp_path):
    path, odd = saved(tmp_path, document()), saved(tmp_path, LOG, "a=b.swf")
    workloads = load_workloads(path, f"night={path}", odd, day=path)
    assert [each.full_id for each in workloads] == ["w0!1", "night!1", "w2!1", "w2!2", "day!1"]
    assert workloads.nodes == 8
    with pytest.raises(UsageError, match="are called w0"):
        load_workloads(path, w0=path)


@pytest.mark.parametrize("original", [LOG, json.dumps(document([job(walltime=5)]), indent=1)])
@pytest.mark.parametrize(
    "resave",
    [
        lambda each: each.encode("utf-8-sig"),
        lambda each: each.encode("utf-16"),
        lambda each: each.encode("latin-1"),
        lambda each: each.replace("\n", "\r\n"),
        lambda each: each.replace("\n", "\r"),
        lambda each: "\n " + each.replace("\n", " \n\n").replace(" ", "\t"),
        lambda each: each.upper().replace('"P"', '"p"'),
        lambda each: gzip.compress(each.encode()),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, original, resave):
    clean, other = (load_workloads(saved(tmp_path, each, "file")) for each in (original, resave(original)))
    assert (other.by_name, other.nodes) == (clean.by_name, clean.nodes)


def test_swf_fields(tmp_path):
    first, second = load_workloads(saved(tmp_path, LOG, "log.swf"))
    assert (first.size, first.limit, first.estimate, first.user) == (2, 20, 20, "3")
    assert (second.submit, second.size, second.limit, second.estimate, second.user) == (5, 4, None, 2.5, "")


def test_swf_lines_that_are_no_jobs_are_counted_by_reason(tmp_path):
    lines = [swf_line(1), swf_line(1, status=2), swf_line(1, status=3), swf_line(2, run=0), swf_line(3, run=-1)]
    lines += [swf_line(4, size=-1), swf_line(5, size=9), swf_line(6, submit=-1)]
    workloads = load_workloads(saved(tmp_path, "; MaxProcs: 8\n" + "".join(lines), "log.swf"))
    assert len(workloads) == 1
    assert simulate(workloads).summary.dropped == {
        "part of a job that an earlier line sums up": 2,
        "no run time": 2,
        "no processors": 1,
        "more processors than the machine has": 1,
        "no submit time": 1,
    }


def test_swf_without_a_header_or_an_order(tmp_path):
    lines = swf_line(30, submit=7.5, size=6) + swf_line(9, size=6) + swf_line(10, size=6)
    results = simulate(load_workloads(saved(tmp_path, lines, "log.swf")), "fcfs")
    assert (results.nodes, starts(results)) == (6, {"9": 0, "10": 10, "30": 20})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 2 3", "18 numbers between spaces, and this has 3"),
        (swf_line(2).strip() + " 0", "this has more"),
        (swf_line(2, run="1,5"), 'field 4 (run time) is "1,5"'),
        (swf_line(2, size=1.5), "not a whole number"),
        (swf_line(2, run="nan"), "finite"),
        (swf_line(2, size="inf"), "field 5"),
        (swf_line(1), "job 1 is on line 1 already"),
        ("; MaxProcs: 1,024", "plain digits"),
    ],
)
def test_a_bad_swf_line_is_named(tmp_path, line, cause):
    (fault,) = faults_of(saved(tmp_path, swf_line(1) + line, "log.swf"))
    assert "log.swf:2: " in fault and cause in fault


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(text, "MAX_LINES", 2 * MAX_FAULTS)
    for content, cause in (
        (gzip.compress(bytes(1 << 20)) * 1000, "limit of 1 MiB"),
        (gzip.compress(LOG.encode())[:-9], "damaged"),
        ("\n" * 3 * MAX_FAULTS, "lines"),
        ("x\n" * (MAX_FAULTS + 5), "gave up here"),
        ("", "empty"),
        (b"\x7fELF\2\1\1\0\0", "neither text nor gzipped"),
        ("[" * (MAX_CONTAINERS + 1), "objects and lists"),
    ):
        assert cause in faults_of(saved(tmp_path, content, "log.swf"))[-1]


def test_an_addition_is_all_or_nothing_and_may_be_repeated():
    workloads = built([job(1)])
    assert workloads.add("w0", [job(1)], {"p": delay(10)}) == []
    with pytest.raises(InvalidWorkload) as caught:
        workloads.add("w0", [job(1, res=3), job(2, "q")], {"p": delay(11), "q": delay(1)})
    assert [fault.rpartition(": ")[2] for fault in caught.value.faults] == [
        "w0 has another profile of that name already",
        "w0 has another job with that id already",
    ]
    with pytest.raises(InvalidWorkload, match='no profile "p"'):
        workloads.add("new", [job(1)])
    assert [each.full_id for each in workloads] == ["w0!1"] and list(workloads.by_name) == ["w0"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["p", "", "a!b", "\0", "\ud800"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("p"), inner),
    max_leaves=4,
)


@given(
    st.sampled_from(["delay", "parallel", "msg_par_hg", "msg_par_hg_tot", "composed", "smpi", "TraceReplayProfile"]),
    st.dictionaries(st.sampled_from(["delay", "cpu", "com", "seq", "nb", "ret", "trace", "type"]), VALUES),
    st.dictionaries(st.sampled_from(["id", "res", "subtime", "walltime", "profile", "user", "class"]), VALUES),
)
def test_any_values_give_a_result_or_faults(kind, profile, changes):
    workloads = Workloads()
    try:
        workloads.add("w0", [{**job(), **changes}], {"p": {"type": kind, **profile}})
        assert simulate(workloads).summary.jobs == 1
    except InvalidWorkload as error:
        assert error.faults
