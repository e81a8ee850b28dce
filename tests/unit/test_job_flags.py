import shlex

import pytest

from controlplane.cli.job_flags import JobParser
from controlplane.client.spec import Origin, submission
from controlplane.errors import UsageError
from controlplane.settings import Settings


def spec_of(line):
    _, command, options = JobParser("run", "").parse(shlex.split(line))
    return submission(command, options, Origin(Settings(None, 30, None)))["spec"]


@pytest.mark.parametrize(
    ("line", "programs"),
    [
        ("prog -n 9 --help", [(1, "prog -n 9 --help")]),
        ("-n4 -O -t 5 prog", [(4, "prog")]),
        ("-On 4 prog", [(4, "prog")]),
        ("--ntasks=4 -- -odd-name", [(4, "-odd-name")]),
        ("-N 3 --ntasks-per-node 2 prog", [(6, "prog")]),
        ("-w n[1-3] prog", [(3, "prog")]),
        ("a x : -n 2 b : -n3 -- c", [(1, "a x"), (2, "b"), (3, "c")]),
        ("cut -d : -f 1", [(1, "cut -d : -f 1")]),
        ("echo : -name", [(1, "echo : -name")]),
        ("-- echo : -n 2 b", [(1, "echo : -n 2 b")]),
        ("echo -- : -n 2 b", [(1, "echo -- : -n 2 b")]),
    ],
)
def test_flags_end_where_the_program_begins(line, programs):
    assert [(each["tasks"], " ".join(each["argv"])) for each in spec_of(line)["programs"]] == programs


def test_listed_nodes_all_get_a_task_if_there_are_enough():
    assert [spec_of(f"-w a,b -n {tasks} prog")["nodes"] for tasks in (1, 5)] == [1, 2]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "name a program"),
        ("-n 2", "name a program"),
        ("a : -n 2", "name a program"),
        ("a : -n many b", "'many' is not a whole number"),
        ("-n 0 a", "from 1 to 1,000,000"),
        ("-t soon a", "not a time"),
        ("--env A a", "not NAME=VALUE"),
        ("-J -n 2 a", "-J needs a value"),
        ("--exclusive=user a", "takes no value"),
        ("-m round a", "not block or cyclic"),
        ("--frobnicate a", "--frobnicate"),
    ],
)
def test_a_wrong_command_line_says_what_is_wrong(line, words):
    with pytest.raises(UsageError, match=words):
        spec_of(line)
