"""Array index lists such as `1-1000:2,2000%50`, kept as ranges."""

import bisect
import itertools
import re

from controlplane_schemas.limits import MAX_ARRAY_SIZE

_ITEM = re.compile(r"(\d{1,15})(?:-(\d{1,15})(?::(\d{1,15}))?)?", re.ASCII)
_MOST_TO_MERGE = 200_000


class Indexes:
    """A sorted set of indexes, and how many of them may run at once."""

    def __init__(self, ranges: list[range], cap: int | None = None) -> None:
        self.cap = cap
        self._ranges = ranges
        self._firsts = [each.start for each in ranges]
        self._offsets = [0, *itertools.accumulate(map(len, ranges))]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, position: int) -> int:
        which = bisect.bisect_right(self._offsets, position) - 1
        return self._ranges[which][position - self._offsets[which]]

    def without(self, others: list[int]) -> str:
        """The rest, as text that `parse_array` reads. Empty if there is none."""
        gone, items = sorted(others), []
        for span in self._ranges:
            inside = gone[bisect.bisect_left(gone, span.start) : bisect.bisect_right(gone, span[-1])]
            for before, after in itertools.pairwise([span.start - span.step, *inside, span[-1] + span.step]):
                if rest := range(before + span.step, after, span.step):
                    items.append(f"{rest[0]}-{rest[-1]}:{rest.step}" if len(rest) > 1 else str(rest[0]))
        return ",".join(items) + (f"%{self.cap}" if self.cap and items else "")

    def position(self, index: int) -> int | None:
        which = bisect.bisect_right(self._firsts, index) - 1
        if which < 0 or index not in self._ranges[which]:
            return None
        return self._offsets[which] + self._ranges[which].index(index)


PLAIN = Indexes([range(1)])


def parse_array(text: str | None) -> Indexes:
    if text is None:
        return PLAIN
    items, has_cap, cap = text.partition("%")
    if has_cap and not re.fullmatch(r"0*[1-9][0-9]{0,14}", cap.strip()):
        raise ValueError(f"the array's limit after % must be a positive number, not {cap[:40]!r}")
    ranges = sorted((_parse_item(item.strip()) for item in items.split(",")), key=lambda each: each.start)
    size = sum(map(len, ranges))
    if size > MAX_ARRAY_SIZE:
        raise ValueError(f"the array has {size:,} elements, and the limit is {MAX_ARRAY_SIZE:,}")
    if any(later.start <= earlier[-1] for earlier, later in itertools.pairwise(ranges)):
        if size > _MOST_TO_MERGE:
            raise ValueError(f"ranges may overlap only in arrays of up to {_MOST_TO_MERGE:,} elements")
        ranges = [range(index, index + 1) for index in sorted(set(itertools.chain(*ranges)))]
    return Indexes(ranges, int(cap) if has_cap else None)


def _parse_item(item: str) -> range:
    match = _ITEM.fullmatch(item)
    if not match:
        raise ValueError(f"{item[:40]!r} is not an array index or range; write them as 1-100, 1-100:2 or 1,5,7-9")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or not step:
        raise ValueError(f"the array range {item!r} is empty")
    return range(first, last + 1, step)
