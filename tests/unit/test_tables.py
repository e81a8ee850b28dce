from hypothesis import given
from hypothesis import strategies as st

from controlplane.cli.tables import Style, cells_of, laid_out

rows_of_text = st.lists(st.tuples(*[st.text("ab ,/é漢\u0301", max_size=60)] * 3), max_size=4)


def lines(heading, rows, **style):
    return [line for block in laid_out(heading, iter(rows), Style(**style)) for line in block]


@given(rows_of_text, st.integers(22, 100), st.booleans())
def test_no_line_is_wider_than_the_terminal(rows, width, cut):
    found = lines(("A", "B", "C"), rows, width=width, cut=cut)
    assert max(map(cells_of, found)) <= width
    assert not cut or len(found) == len(rows) + 1


@given(rows_of_text, st.integers(1, 100))
def test_wrapping_loses_only_spaces(rows, width):
    assert sorted("".join(lines((), rows, width=width)).replace(" ", "")) == sorted(
        "".join(map("".join, rows)).replace(" ", "")
    )


def test_the_widest_column_gives_way_at_a_space():
    assert lines(("ID", "NOTE"), [("1", "it needs four CPUs")], width=16) == [
        "ID  NOTE",
        "1   it needs",
        "    four CPUs",
    ]


def test_wide_characters_keep_the_columns_in_line():
    assert lines((), [("漢字", "a"), ("e\u0301", "b")]) == ["漢字  a", "e\u0301     b"]


def test_only_a_state_is_coloured_and_not_a_name_that_looks_like_one():
    assert lines(("NAME", "STATE"), [("failed", "failed")], colour=True)[1] == "failed  \x1b[1;31mfailed\x1b[0m"
    assert lines((), [("name", "failed"), ("state", "completed")], colour=True) == [
        "name   failed",
        "state  \x1b[32mcompleted\x1b[0m",
    ]
