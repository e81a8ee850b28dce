"""What commands print. Users' text never reaches a terminal as a control sequence."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Sequence

_ROWS_TO_MEASURE = 1000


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
    first = [*([heading] if heading else ()), *itertools.islice(texts, _ROWS_TO_MEASURE)]
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for row in itertools.chain(first, texts):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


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
