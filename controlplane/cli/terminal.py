"""What commands print. Users' text never reaches a terminal as a control sequence."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Sequence

_ROWS_AT_ONCE = 200


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def say(message: str) -> None:
    """A line or two on stderr."""
    with contextlib.suppress(OSError):
        os.write(2, "".join(f"cplane: {printable(line)}\n" for line in message.split("\n")).encode())


def print_json(value: object) -> None:
    print(json.dumps(value))


def print_json_list(items: Iterable[object]) -> None:
    """One array, written as its items come. Nothing is written if the first cannot be had."""
    separator = "["
    for item in items:
        print(separator + json.dumps(item), end="")
        separator = ",\n"
    print("[]" if separator == "[" else "]")


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    texts = ([printable(str(cell)) for cell in row] for row in rows)
    block = [*([heading] if heading else ()), *itertools.islice(texts, _ROWS_AT_ONCE)]
    widths = [0] * len(block[0]) if block else []
    while block:  # A long table appears as it comes, and its columns only grow.
        widths = [max(width, *map(len, column)) for width, column in zip(widths, zip(*block, strict=True), strict=True)]
        print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in block), flush=True)
        block = list(itertools.islice(texts, _ROWS_AT_ONCE))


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
    return f"{mib} MiB" if (mib < 10240 and mib % 1024) or not mib else f"{mib / 1024:.4g} GiB"


def tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
