"""Takes typed values from a JSON object. A wrong one is noted, and a harmless one stands in so that reading goes on."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from controlplane.workloads.faults import Faults, fault, quoted
from controlplane.workloads.model import MAX_AMOUNT
from controlplane_schemas.limits import MAX_PATH_LENGTH

MAX_CONTAINERS = 5_000_000
"""Objects and lists. Each takes twenty times the memory of its text, or more."""
_NUMBERS = (int, float)


class _WithRepeats(dict[str, Any]):
    repeated: list[str]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = dict(pairs)
    if len(plain) == len(pairs):
        return plain
    marked = _WithRepeats(plain)
    marked.repeated = [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]
    return marked


def repeated_keys(value: object) -> list[str]:
    return value.repeated if isinstance(value, _WithRepeats) else []


def parse_json(text: str, source: str) -> object:
    if (at := text.find("\ufffd")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise fault(f"{source}:{line}", "this is not UTF-8 text; save the file as UTF-8")
    if text.count("{") + text.count("[") > MAX_CONTAINERS:
        raise fault(source, f"it has more than the limit of {MAX_CONTAINERS:,} objects and lists")
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise fault(f"{source}:{error.lineno}", f"not valid JSON at column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise fault(source, "its JSON is nested hundreds of levels deep, which no workload needs") from None
    except ValueError:
        raise fault(source, "it has a number of thousands of digits") from None


class Fields:
    """Keys match in any letter case, and null counts as absent."""

    __slots__ = ("_faults", "place", "values")

    def __init__(self, values: Mapping[str, Any], place: str, faults: Faults) -> None:
        self.values = {key.strip().lower(): value for key, value in values.items()}
        self.place = place
        self._faults = faults
        for key in repeated_keys(values):
            self.refuse(f"{quoted(key)} is given twice")
        if len(self.values) < len(values):
            self.refuse("two of its keys differ only in letter case or spaces")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, cause: str) -> None:
        self._faults.add(self.place, cause)

    def wrong(self, key: str, wanted: str) -> None:
        found = f"not {quoted(self.values[key])}" if self.has(key) else "and is missing"
        self.refuse(f"{key} must be {wanted}, {found}")

    def number(self, key: str, low: float = 0, high: float = MAX_AMOUNT) -> float:
        value: Any = self.values.get(key)
        if type(value) in _NUMBERS and low <= value <= high:
            return float(value)
        self.wrong(key, f"a number from {low:g} to {high:g}")
        return low

    def positive(self, key: str, high: float) -> float:
        value: Any = self.values.get(key)
        if type(value) in _NUMBERS and 0 < value <= high:
            return float(value)
        self.wrong(key, f"a number above 0 and at most {high:g}")
        return high

    def whole(self, key: str, low: int, high: int) -> int:
        """0 stands in for a wrong one."""
        value = self.values.get(key)
        if type(value) is int and low <= value <= high:
            return value
        self.wrong(key, f"a whole number from {low:,} to {high:,}")
        return 0

    def name(self, key: str) -> str:
        """Empty stands in for a wrong one."""
        value = self.values.get(key)
        if type(value) in (str, int) and 0 < len(text := str(value)) <= MAX_PATH_LENGTH and "\0" not in text:
            return text
        self.wrong(key, f"a whole number or text of 1 to {MAX_PATH_LENGTH:,} characters")
        return ""

    def list_of(self, key: str, kinds: tuple[type, ...], what: str) -> list[Any]:
        value = self.values.get(key)
        if not isinstance(value, list | tuple) or not value:
            self.wrong(key, f"a list of {what}, at least one")
        elif set(map(type, value)).issubset(kinds):
            return list(value)
        else:
            at = next(at for at, item in enumerate(value) if type(item) not in kinds)
            self.refuse(f"{key} must hold only {what}, and {key}[{at}] is {quoted(value[at])}")
        return []

    def amounts(self, key: str) -> list[float]:
        values = self.list_of(key, _NUMBERS, "numbers")
        for at, value in enumerate(values):
            if not 0 <= value <= MAX_AMOUNT:
                self.refuse(f"{key}[{at}] must be from 0 to {MAX_AMOUNT:g}, not {quoted(value)}")
                return [0.0] * len(values)
        return values
