"""What users write to say what a job needs."""

import time
from datetime import datetime

import pytest

from controlplane.cli.job_flags import JobParser
from controlplane.client.demands import parse_constraint, parse_dependencies, read_lines
from controlplane.client.spec import Origin, submission
from controlplane.errors import UsageError
from controlplane.settings import Settings
from controlplane_schemas.units import parse_moment
from support.simulated import over_the_wire


def spec_of(flags):
    _, command, options = JobParser("submit", "").parse([*flags.split(), "true"])
    return over_the_wire({"id": "x", **submission(command, options, Origin(Settings(None, 30, None)))})["spec"]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--mem 1.5G", {"memory_per_node": 1536}),
        ("--mem-per-cpu 100 -c 3", {"memory_per_task": 300}),
        ("--mem-per-task=4gib", {"memory_per_task": 4096}),
        ("--mem 0 -G 0", {"memory_per_node": None, "gpus": None}),
        ("-G2", {"gpus": 2}),
        ("--gres GPU:3", {"gpus_per_node": 3}),
        ("--gres gpu", {"gpus_per_node": 1}),
        ("--gpus-per-task 1 -C ssd", {"gpus_per_task": 1, "constraint": ["ssd"]}),
        ("--class low --reservation r -H", {"job_class": "low", "reservation": "r", "held": True}),
    ],
)
def test_flags_become_fields(flags, fields):
    spec = spec_of(flags)
    assert {name: spec.get(name) for name in fields} == fields


@pytest.mark.parametrize(
    "flags", ["--mem 1G --mem-per-cpu 1G", "--mem -1", "--gres gpu:a100:2", "-d after:1", "-d afterok:", "-C a&b|c"]
)
def test_what_is_unclear_is_a_usage_error(flags):
    with pytest.raises(UsageError):
        spec_of(flags)


def test_dependencies_and_constraints_read_as_in_slurm():
    found = [tuple(each.values()) for each in parse_dependencies("AfterOK:1:2_3, 4")]
    assert found == [("afterok", 1, None), ("afterok", 2, 3), ("afterany", 4, None)]
    assert parse_constraint("ssd & (a | gpu=b),c") == ["ssd", "a|gpu=b", "c"]


@pytest.mark.parametrize(
    "content", [b"a\nb c\n", b"a\nb c", b"\xef\xbb\xbfa\r\nb c\r\n", b"a \rb c  \r", b"\n\na\n \t\nb c\n\n"]
)
def test_a_file_of_lines_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    assert read_lines(tmp_path / "f") == ["a", "b c"]
    assert spec_of(f"--each-line {tmp_path}/f --array %5")["array"] == "1-2%5"


@pytest.mark.parametrize(
    ("content", "words"),
    [("a\n".encode("utf-16"), "UTF-8"), (b"\n", "no lines"), (b"a\n" * 2_000_000, "limit")],
    ids=len,
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, words):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        spec_of(f"--each-line {tmp_path}/f")


def test_moments_are_local_dates_or_times_ago():
    assert parse_moment("2027-03-01 14:30") == datetime(2027, 3, 1, 14, 30).timestamp()
    assert parse_moment("1970-01-02T00:00Z") == 86400
    assert parse_moment("2H") == pytest.approx(time.time() - 7200, abs=600)
    assert parse_moment("yesterday") < parse_moment("Today") <= parse_moment("now")
    with pytest.raises(UsageError, match="not a moment"):
        parse_moment("01/02/2027")
