"""Lays a table out in lines. It knows nothing of where they go."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from controlplane.tones import TONES

_ROWS_AT_ONCE = 200
_GAP = "  "
_NARROWEST = 6
_CUT_MARK = "..."
_CODES = {"good": "32", "busy": "36", "waiting": "33", "bad": "1;31", "over": "2", "heading": "1"}
_STATE_FACTS = ("state", "manager", "controller", "gateway", "agent")


class Style(NamedTuple):
    width: int | None = None
    """None for no limit."""
    colour: bool = False
    cut: bool = False
    """Shorten what does not fit, instead of going on in the next line."""


def cells_of(text: str) -> int:
    """How many places it takes on a terminal."""
    return len(text) if text.isascii() else sum(map(_cells_of_character, text))


def _cells_of_character(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _fitting(text: str, width: int) -> str:
    used = itertools.accumulate(map(_cells_of_character, text))
    return text[: sum(1 for _ in itertools.takewhile(width.__ge__, used))]


def shortened(text: str, width: int) -> str:
    return text if cells_of(text) <= width else _fitting(text, width - len(_CUT_MARK)) + _CUT_MARK[:width]


def _wrapped(text: str, width: int) -> Iterator[str]:
    while len(line := _fitting(text, width) or text[:1]) < len(text):
        line = line if text[len(line)] == " " else line[: max(map(line.rfind, " ,/")) + 1] or line
        yield line.rstrip()
        text = text[len(line) :].lstrip()
    yield text


def _shared_out(widths: list[int], room: int) -> list[int]:
    """The widest columns give way first."""
    cap, left = room, room
    for at, width in enumerate(sorted(widths)):
        if width > (cap := left // (len(widths) - at)):
            break
        left -= width
    return [min(width, max(cap, _NARROWEST)) for width in widths]


def _tones(heading: Sequence[str], row: Sequence[str]) -> list[str | None]:
    """A state is in the column STATE, or in a table with no heading it follows a name such as `state`."""
    if row is heading:
        return ["heading"] * len(row)
    if heading:
        return [TONES.get(cell) if name == "STATE" else None for name, cell in zip(heading, row, strict=True)]
    is_state = row[0].partition(" ")[0] in _STATE_FACTS
    return [None, *(TONES.get(cell.partition(";")[0], "bad") if is_state else None for cell in row[1:])]


def _row_lines(row: Sequence[str], widths: list[int], tones: list[str | None], cut: bool) -> Iterator[str]:
    columns = [
        [cell] if cells_of(cell) <= width else [shortened(cell, width)] if cut else _wrapped(cell, width)
        for cell, width in zip(row, widths, strict=True)
    ]
    for pieces in itertools.zip_longest(*columns, fillvalue=""):
        yield _GAP.join(
            (f"\x1b[{_CODES[tone]}m{piece}\x1b[0m" if tone and piece else piece) + " " * (width - cells_of(piece))
            for piece, width, tone in zip(pieces, widths, tones, strict=True)
        ).rstrip()


def laid_out(heading: Sequence[str], rows: Iterator[Sequence[str]], style: Style) -> Iterable[list[str]]:
    """Blocks of lines: a long table appears as it comes."""
    block = [*([heading] if heading else ()), *itertools.islice(rows, _ROWS_AT_ONCE)]
    needed = [0] * len(block[0]) if block else []
    plain: list[str | None] = [None] * len(needed)
    while block:
        columns = zip(*block, strict=True)
        needed = [max(width, *map(cells_of, column)) for width, column in zip(needed, columns, strict=True)]
        widths = needed if style.width is None else _shared_out(needed, style.width - len(_GAP) * (len(needed) - 1))
        if widths == needed and not style.colour and all("".join(row).isascii() for row in block):
            yield [_GAP.join(map(str.ljust, row, widths)).rstrip() for row in block]
        else:
            yield [
                line
                for row in block
                for line in _row_lines(row, widths, _tones(heading, row) if style.colour else plain, style.cut)
            ]
        block = list(itertools.islice(rows, _ROWS_AT_ONCE))
