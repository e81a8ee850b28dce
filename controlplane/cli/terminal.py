"""What commands print. Users' text never reaches a terminal as a control sequence."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence

from controlplane import settings
from controlplane_schemas.names import printable

ERASE = "\x1b[K"
"""From the cursor to the end of its line."""
progress_lines: set[object] = set()
"""Those that have been drawn. They leave the cursor at their start."""


def is_capable(descriptor: int) -> bool:
    """Whether it is a terminal that takes control sequences."""
    return os.isatty(descriptor) and os.environ.get("TERM") != "dumb"


def in_foreground(descriptor: int) -> bool:
    """A background process that reads its terminal would be stopped, and one that draws on it is in the way."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    return True


def screen_size(descriptor: int) -> os.terminal_size:
    columns = lines = 0
    with contextlib.suppress(OSError):
        columns, lines = os.get_terminal_size(descriptor)
    return os.terminal_size((columns or 80, lines or 24))


def say(message: str) -> None:
    """A line or two on stderr."""
    text = "".join(f"cplane: {printable(line)}\n" for line in message.split("\n"))
    with contextlib.suppress(OSError):
        os.write(2, (ERASE + text if progress_lines else text).encode())


def print_json(value: object) -> None:
    print(json.dumps(value))


def print_json_list(items: Iterable[object]) -> None:
    """One array, written as its items come. Nothing is written if the first cannot be had."""
    separator = "["
    for item in items:
        print(separator + json.dumps(item), end="")
        separator = ",\n"
    print("[]" if separator == "[" else "]")


def table_blocks(heading: Sequence[str], rows: Iterable[Sequence[object]], cut: bool) -> Iterable[list[str]]:
    """A pipe or a file gets every cell whole, in one line for each row, and no colour."""
    from controlplane.cli.tables import Style, laid_out

    style = Style(screen_size(1).columns, settings.wants_colour(), cut) if os.isatty(1) else Style()
    return laid_out(heading, ([printable(str(cell)) for cell in row] for row in rows), style)


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]], cut: bool = False) -> None:
    for lines in table_blocks(heading, rows, cut):
        print("\n".join(lines), flush=True)


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.1f}s"
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if hours:
        return f"{days}d{hours % 24:02}h" if days else f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m{int(seconds % 60):02}s"


def size(mib: int) -> str:
    return (
        f"{mib} MiB"
        if (mib < 10240 and mib % 1024) or not mib
        else f"{round(mib / 1024, 2 if mib < 102400 else 0):,.10g} GiB"
    )


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
