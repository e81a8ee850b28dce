from hypothesis import given
from hypothesis import strategies as st

from controlplane.client.results import Output
from controlplane_agents.runtime.lines import Lines


class Screen:
    def __init__(self, label=False):
        self.text = b""
        self.lines = Lines(self._write, label, alone=False, several_ranks=True)

    def _write(self, _, data):
        self.text += data

    def feed(self, rank, data, now=0):
        self.lines.feed(Output(None, 0, rank, "stdout", data), now)


@given(st.lists(st.tuples(st.integers(0, 3), st.text("ab\n", min_size=1).map(str.encode))))
def test_each_ranks_text_comes_out_whole_however_it_was_cut(pieces):
    screen = Screen(label=True)
    for rank, data in pieces:
        screen.feed(rank, data)
    screen.lines.flush()
    for rank in range(4):
        shown = [line[3:] for line in screen.text.splitlines() if line.startswith(b"%d: " % rank)]
        assert shown == b"".join(data for writer, data in pieces if writer == rank).splitlines()


def test_an_unfinished_line_shows_after_a_moment_and_is_continued_in_place():
    screen = Screen(label=True)
    screen.feed(0, b"working...")
    screen.lines.flush(0.1)
    assert screen.text == b""
    screen.lines.flush(0.3)
    screen.feed(0, b"done\n")
    assert screen.text == b"0: working...done\n"


def test_a_line_cut_by_a_full_stdio_buffer_waits_for_its_end():
    screen = Screen()
    screen.feed(0, b"x" * 4090 + b"\nstart")
    screen.lines.flush(60)
    screen.feed(1, b"other\n", 60)
    screen.feed(0, b" end\n", 61)
    assert screen.text.splitlines()[1:] == [b"other", b"start end"]
