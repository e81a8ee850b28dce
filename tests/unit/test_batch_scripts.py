"""Reading a script's directives. Where sbatch 22.05 accepts a line, it gave the result that is expected here."""

import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane.client.batch import batch_submission, settled_flags
from controlplane.client.script import read_script
from controlplane.client.spec import Origin
from controlplane.errors import UsageError
from controlplane.settings import Settings
from controlplane_agents.steps.hostlists import nodelist, tally
from controlplane_schemas.limits import MAX_SCRIPT_BYTES
from controlplane_schemas.units import parse_nodelist
from support.simulated import over_the_wire

CLEAN = "#!/bin/bash\n#SBATCH -n 2 -J é\n\n#SBATCH --time=5\necho 'a\n'\n"


def read(data, notes=None, **overrides):
    script = read_script("job.sh", io.BytesIO(data if isinstance(data, bytes) else data.encode()))
    flags = settled_flags(script, overrides, (notes if notes is not None else []).append)
    return over_the_wire({**batch_submission(script, [], flags, Origin(Settings(None, 30, None))), "id": "c"})["spec"]


def spec_of(lines, **options):
    return read("#!/bin/sh\n" + "".join(f"#SBATCH{line}\n" for line in lines.split("\n")) + "true\n", **options)


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        (" -J a#b", "a"),
        (" -J 'a#b' # c", "a#b"),
        (' -J "a\\"b"', 'a"b'),
        (" -J 'a\\b'", "ab"),
        ("-J x", "x"),
        ("\t-J\n x", "x"),
        (" --job=x --cpus-per-t 2", "x"),
        (" -J $HOME", "$HOME"),
        (" -n 2 \\\n -J x", "x"),
        (" -J a\n -J b", "b"),
    ],
)
def test_words_are_split_as_sbatch_splits_them(lines, name):
    assert spec_of(lines)["name"] == name


@pytest.mark.parametrize(
    ("lines", "fields"),
    [
        (" -N 2 -n 1", {"nodes": 1}),
        (" -N 2-4 -n 8", {"nodes": 2, "most_nodes": 4}),
        (" --time=-1 --dependency= --mem=0", {"time_limit": None, "dependencies": None, "memory_per_node": None}),
        (" --gres=gpu:a100:2 -C 'ib|eth'", {"gpus_per_node": 2, "constraint": ["ib|eth", "a100|gpu=a100"]}),
        (" -G 4 -n 2 --cpus-per-gpu 3 --mem-per-gpu 1G", {"cpus_per_task": 6, "memory_per_task": 2048}),
        (" --signal=B:SIGUSR1@90", {"warning": {"signal": 10, "seconds": 90, "script": True}}),
        (" -p a,b -x n[1-2] --exclusive=user", {"partition": ["a", "b"], "exclude": ["n1", "n2"], "exclusive": True}),
        (" -e err --no-requeue", {"output": "slurm-%j.out", "error": "err", "no_requeue": True}),
    ],
)
def test_slurms_forms_become_our_fields(lines, fields):
    spec = spec_of(lines)
    assert {name: spec.get(name) for name in fields} == fields


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (" -n 1\n --begin=now+1hour", "job.sh, line 3: there is no flag --begin"),
        (" --licenses=x", "line 2: there is no flag --licenses"),
        (" -J x stray", "line 2: 'stray' is not a flag"),
        (" \u2013ntasks=2", "line 2: '\u2013ntasks=2' is not a flag"),
        (' -J "ab', 'line 2: a " is not closed'),
        (" -n 1\n -t soon", "line 3: -t: 'soon' is not a time"),
        (" --gres=fpga:1", "line 2: --gres: .* GPUs are the only"),
        (" -d aftercorr:4", "line 2: -d: 'aftercorr:4' is not a dependency"),
        (" --nt 2", "--nt could be --ntasks or --ntasks-per"),
        (" --broker amqp://elsewhere", "there is no flag --broker"),
        (" --mem=1G\n --mem-per-cpu=1G", "in one way"),
        (" --cpus-per-gpu=2", "need GPUs"),
    ],
)
def test_a_directive_that_is_wrong_or_that_we_lack_is_refused_by_name_and_line(lines, words):
    with pytest.raises(UsageError, match=words):
        spec_of(lines)


def test_what_is_ignored_or_passed_over_is_noted():
    notes = []
    nested = "cat <<END\n#!/bin/sh\n#SBATCH -n 4\nEND\n"
    spec = read(f"#!/bin/sh\n#SBATCH -A x --mail-type=END\n #SBATCH -n 2\ntrue\n#SBATCH -n 3\n{nested}", notes)
    assert spec["programs"][0]["tasks"] == 1
    assert (notes[0].endswith("--account, --mail-type"), notes[1].startswith("job.sh, lines 3, 5: not read")) == (
        True,
        True,
    )


def test_the_command_line_wins_over_variables_and_they_win_over_directives(monkeypatch):
    monkeypatch.setenv("SBATCH_JOB_NAME", "variable")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "2")
    spec = spec_of(" -J line -t 1 -c 3 --gres gpu:1", time=180, gpus=2)
    assert [spec.get(name) for name in ("cpus_per_task", "name", "time_limit", "gpus", "gpus_per_node")] == [
        3,
        "variable",
        180,
        2,
        None,
    ]


def test_another_systems_directives_are_refused_unless_told_to_ignore_them():
    with pytest.raises(UsageError, match="line 2: #PBS directives are not read"):
        read("#!/bin/sh\n#PBS -l nodes=2\ntrue")
    assert "nodes" not in read("#!/bin/sh\n#PBS -l nodes=2\n#SBATCH --ignore-pbs\ntrue")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_script_reads_the_same_however_it_was_saved(encoding, line_end):
    assert read(CLEAN.replace("\n", line_end).encode(encoding)) == read(CLEAN)


def test_the_interpreter_comes_first_and_other_bytes_stay():
    assert read("\n \n#!/bin/sh\nx\n")["batch"]["script"] == "#!/bin/sh\n\n\nx\n"
    assert os.fsencode(read(b"echo \xe9\r.\n")["batch"]["script"]) == b"#!/usr/bin/env bash\necho \xe9\r.\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [(b" \n", "is empty"), (b"\x7fELF\0", "is not text"), (b"#" * (MAX_SCRIPT_BYTES + 1), "larger than the limit")],
    ids=["empty", "binary", "large"],
)
def test_what_is_no_script_is_refused(data, words):
    with pytest.raises(UsageError, match=words):
        read(data)


def test_lists_take_slurms_short_forms():
    assert nodelist(["n08", "n09", "n10", "n12", "head", "m1"]) == "n[08-10,12],head,m1"
    assert tally([2, 2, 2, 1]) == "2(x3),1"


@given(st.lists(st.text("n019", min_size=1, max_size=4), min_size=1, unique=True))
def test_a_node_list_reads_back_in_its_order(names):
    assert parse_nodelist(nodelist(names)) == names
