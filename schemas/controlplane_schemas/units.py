"""Times, job ids, signals and node lists, as people write them."""

import itertools
import re
import signal
import time
from collections.abc import Callable
from typing import Any

from controlplane_schemas import limits
from controlplane_schemas.errors import UsageError

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})\s*(ms|s|m|h|d)\s*"
_SLURM_TIME = r"(?:([0-9]{1,9})-)?([0-9]{1,12}(?:\.[0-9]{1,9})?(?::[0-9]{1,9}){0,2})"
_SLURM_FIELDS = {
    (False, 1): "m",
    (False, 2): "ms",
    (False, 3): "hms",
    (True, 1): "h",
    (True, 2): "hm",
    (True, 3): "hms",
}


def parse_time(text: str) -> float:
    """Seconds, from `90s`, `1h30m` or one of Slurm's forms, where a bare number is minutes. 0 means no limit."""
    plain = text.strip().lower()
    if plain in ("unlimited", "infinite"):
        return 0.0
    if match := re.fullmatch(_SLURM_TIME, plain):
        fields = match[2].split(":")
        units = _SLURM_FIELDS[match[1] is not None, len(fields)]
        amounts = [(match[1] or "0", "d"), *zip(fields, units, strict=True)]
    elif re.fullmatch(f"(?:{_AMOUNT}){{1,5}}", plain):
        amounts = re.findall(_AMOUNT, plain)
    else:
        raise UsageError(f"{text[:40]!r} is not a time; write 90s, 5m, 2h, MINUTES, HH:MM:SS or DAYS-HH:MM")
    seconds = sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in amounts)
    if seconds > limits.MAX_SECONDS:
        raise UsageError(f"the time {text} is longer than the limit of {limits.MAX_SECONDS // 86400:,} days")
    return seconds


def parse_moment(text: str) -> float:
    """Seconds since 1970, from a date or time in ISO form, `today`, `yesterday`, or how long ago: `2h`."""
    from datetime import date, datetime, timedelta

    plain = text.strip()
    if plain.lower() in ("today", "yesterday"):
        plain = str(date.today() - timedelta(plain.lower() == "yesterday"))
    if plain.lower() == "now":
        return time.time()
    if re.fullmatch(f"(?:{_AMOUNT}){{1,5}}", plain.lower()):
        return time.time() - parse_time(plain)
    try:
        return datetime.fromisoformat(plain).timestamp()
    except (ValueError, OverflowError):
        forms = "2027-03-01, 2027-03-01T14:30, today, yesterday, or how long ago: 90m, 2h, 7d"
        raise UsageError(f"{text[:40]!r} is not a moment; write {forms}") from None


def parse_size(text: str) -> int:
    """MiB, rounded up, from `512M`, `1.5G`, `4GB` or `4GiB`. All are binary, and a bare number is MiB."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*(?:([kmgt])(?:i?b)?)?", text.strip().lower())
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size; write 512M, 1.5G or 4GiB")
    mib = -int(-float(match[1]) * 1024.0 ** ("kmgt".index(match[2] or "m") - 1) // 1)
    if mib > limits.MAX_MEMORY_MIB:
        raise UsageError(f"the size {text} is larger than the limit of {limits.MAX_MEMORY_MIB >> 20:,} TiB")
    return mib


def whole_number(highest: int, lowest: int = 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.strip().isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
            raise UsageError(f"{text[:40]!r} is not a whole number from {lowest} to {highest:,}")
        return int(text)

    return convert


def one_of(*choices: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text.strip().lower() not in choices:
            from controlplane_schemas.spelling import did_you_mean

            raise UsageError(f"{text[:40]!r} is not {' or '.join(choices)}; {did_you_mean(text, choices)}".rstrip("; "))
        return text.strip().lower()

    return convert


parse_routing = one_of("direct", "debruijn")


def parse_assignment(text: str) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"{text[:40]!r} is not NAME=VALUE")
    return {name: value}


def parse_gres(text: str) -> int:
    match = re.fullmatch(r"gpu(?::([0-9]{1,6}))?", text.strip().lower())
    if not match:
        raise UsageError(f"{text[:40]!r} is not gpu:N; choose a kind of GPU by its node's label, with -C")
    return int(match[1] or 1)


def parse_job_id(job: int | str) -> tuple[int, int | None]:
    """The job, and the index if it names one element of an array."""
    match = re.fullmatch(r"([0-9]{1,15})(?:_([0-9]{1,15}))?", str(job).strip())
    if not match:
        raise UsageError(f"{str(job)[:40]!r} is not a job id; write 42, or 42_7 for one element of an array")
    return int(match[1]), None if match[2] is None else int(match[2])


def parse_signal(name: int | str) -> int:
    text = str(int(name) if isinstance(name, int) else name).strip().upper().removeprefix("SIG")
    if re.fullmatch(r"[0-9]{1,2}", text) and 0 < int(text) <= signal.SIGRTMAX:
        return int(text)
    if f"SIG{text}" in signal.Signals.__members__:
        return int(signal.Signals[f"SIG{text}"])
    raise UsageError(f"{str(name)[:40]!r} is not a signal; write a name such as USR1, or a number")


def parse_warning(text: str) -> dict[str, Any]:
    """`USR1@300`, or `B:USR1@300` for the batch script alone. The time is in seconds, and 60 by default."""
    match = re.fullmatch(r"(?:([br]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text.strip().lower())
    if not match:
        raise UsageError(f"{text[:40]!r} is not [B:]SIGNAL[@SECONDS]")
    return {"signal": parse_signal(match[2]), "seconds": int(match[3] or 60), "script": "b" in (match[1] or "")}


def parse_nodelist(text: str) -> list[str]:
    """`a,n[01-03,7]` names a, n01, n02, n03 and n7."""
    import math  # Loading it would slow every command.

    items = re.findall(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+", text)
    if not items or re.sub(r"[,\s]", "", "".join(items)) != re.sub(r"[,\s]", "", text):
        raise UsageError(f"{text[:60]!r} is not a list of nodes; write them as a,b or n[1-4,7]")
    names: list[str] = []
    for item in items:
        choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(re.split(r"[\[\]]", item))]
        if len(names) + math.prod(map(len, choices)) > limits.MAX_NODES:
            raise _too_many_nodes()
        names += map("".join, itertools.product(*choices))
    return list(dict.fromkeys(names))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", item.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not (match and span):
            raise UsageError(f"{item[:40]!r} is not a range of node numbers")
        if len(numbers) + len(span) > limits.MAX_NODES:
            raise _too_many_nodes()
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _too_many_nodes() -> UsageError:
    return UsageError(f"the list names more nodes than the limit of {limits.MAX_NODES:,}")
