import signal

import pytest

from controlplane.errors import UsageError
from controlplane_schemas.units import parse_job_id, parse_nodelist, parse_signal, parse_time

TIMES = {
    "90s": 90,
    "5M": 300,
    " 1h 30m ": 5400,
    "0.5s": 0.5,
    "250ms": 0.25,
    "2d": 172800,
    "10": 600,
    "1:30": 90,
    "01:02:03": 3723,
    "2-12": 216000,
    "1-00:30": 88200,
    "1-00:00:01": 86401,
    "0": 0,
    "UNLIMITED": 0,
}


@pytest.mark.parametrize("text", TIMES)
def test_times_read_as_in_slurm_or_with_units(text):
    assert parse_time(text) == TIMES[text]


@pytest.mark.parametrize("text", ["", "-5", "5x", "1,5h", "1:2:3:4", "1e9", "nan", "9999999d", "s"])
def test_other_times_are_refused(text):
    with pytest.raises(UsageError, match="time"):
        parse_time(text)


def test_job_ids_may_name_an_element():
    assert [parse_job_id(each) for each in (42, "42", "42_0\r\n")] == [(42, None), (42, None), (42, 0)]
    for text in ("", "-1", "4_", "1_2_3", "9" * 30, "1.5"):
        with pytest.raises(UsageError, match="not a job id"):
            parse_job_id(text)


def test_signals_go_by_name_or_number():
    assert {parse_signal(each) for each in ("usr1", "SIGUSR1", "10", signal.SIGUSR1)} == {10}
    for text in ("0", "65", "SIG", "_IGN", "LOUD"):
        with pytest.raises(UsageError, match="not a signal"):
            parse_signal(text)


def test_node_lists_expand_their_ranges():
    assert parse_nodelist("a, n[08-10,3] a") == ["a", "n08", "n09", "n10", "n3"]
    assert parse_nodelist("r[1-2]n[1-2]") == ["r1n1", "r1n2", "r2n1", "r2n2"]


@pytest.mark.parametrize("text", ["", "n[1-3", "n]", "n[3-1]", "n[a]", "n[1-999999999]", "[1-9999][1-9999]"])
def test_broken_or_huge_node_lists_are_refused(text):
    with pytest.raises(UsageError, match="node"):
        parse_nodelist(text)
