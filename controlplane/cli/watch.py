"""Shows a listing again whenever it changes."""

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from controlplane.cli import terminal
from controlplane.cli.tables import shortened

_SECONDS = 1.0
_HOME, _ERASE_BELOW = "\x1b[H", "\x1b[J"
_Item = TypeVar("_Item")


def again_and_again(look: Callable[[], _Item]) -> Iterator[_Item]:
    """A look that takes long is followed by a longer pause, so that the manager has time for its work."""
    while True:
        began = time.monotonic()
        yield look()
        sys.stdout.flush()
        time.sleep(max(_SECONDS, 4 * (time.monotonic() - began)))


def changes(look: Callable[[], _Item]) -> Iterator[_Item]:
    return (item for item, _ in itertools.groupby(again_and_again(look)))


def fill_screen(
    title: Callable[[], str], heading: Sequence[str], rows: Callable[[], Iterable[Sequence[object]]]
) -> None:
    """Only as many rows are read as there is room for."""

    def look() -> list[str]:
        width, height = terminal.screen_size(1)
        room = max(2, height - 3)
        shown = list(itertools.islice(rows(), room + 1))
        table = [line for block in terminal.table_blocks(heading, shown[:room], cut=True) for line in block]
        top = shortened(f"{terminal.clock(time.time())}  {title()}", width)
        return [top, *(table if len(shown) <= room else [*table[:-1], "... and more"])]

    print(end="\n" * terminal.screen_size(1).lines)  # What was on the screen can still be scrolled back to.
    for lines in again_and_again(look):
        # Erasing first, because after a line of the full width it would take the last character.
        print(_HOME, *(f"{terminal.ERASE}{line}\n" for line in lines), _ERASE_BELOW, sep="", end="")
