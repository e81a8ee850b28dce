"""Lists of nodes and of counts, in Slurm's short forms."""

import itertools
import re
from collections.abc import Iterable


def nodelist(names: Iterable[str]) -> str:
    """`n[1-3,7],m`, in the order given."""
    items = []
    parts = ((name.rstrip("0123456789"), name) for name in names)
    for stem, group in itertools.groupby(parts, lambda part: part[0] if _is_numbered(*part) else part):
        members = [name for _, name in group]
        if isinstance(stem, str) and members[1:]:
            items.append(f"{stem}[{_ranges([name.removeprefix(stem) for name in members])}]")
        else:
            items += members
    return ",".join(items)


def _is_numbered(stem: str, name: str) -> bool:
    return bool(stem and re.fullmatch("[0-9]{1,9}", name.removeprefix(stem)))


def _ranges(numbers: list[str]) -> str:
    runs = [[numbers[0]]]
    for number in numbers[1:]:
        if number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs)


def tally(counts: Iterable[int]) -> str:
    """`4(x2),1`."""
    runs = ((count, len(list(group))) for count, group in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
