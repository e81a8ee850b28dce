"""The text of a topology file, and what its readers share."""

import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from controlplane.errors import UsageError
from controlplane_schemas import limits
from controlplane_schemas.spelling import did_you_mean

MAX_FILE_BYTES = 16 * limits.MIB
PLACEHOLDER = re.compile(r"@([A-Za-z_][A-Za-z0-9_]*)@")
_ORIGIN_PATH_LENGTH = 200
_Choice = TypeVar("_Choice", bound=str)


class Source:
    def __init__(self, path: str, notes: list[str]) -> None:
        self.path = path
        self.notes = notes
        self.stem = os.path.splitext(os.path.basename(path).removesuffix(".in"))[0]
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES // limits.MIB} MiB")
        try:
            self.text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UsageError(f"{self.at(line)}: this is not UTF-8 text; save the file as UTF-8") from None

    def at(self, line: int | None) -> str:
        path = self.path if len(self.path) <= _ORIGIN_PATH_LENGTH else f"...{self.path[-_ORIGIN_PATH_LENGTH:]}"
        return f"{path}:{line}" if line else path

    def beside(self, path: str) -> str:
        return os.path.join(os.path.dirname(self.path), path)

    def fill(self, variables: Mapping[str, str]) -> None:
        """Replaces each @NAME@ that has a value."""
        names = PLACEHOLDER.findall(self.text)
        if sum(len(variables.get(name, "")) for name in names) > MAX_FILE_BYTES:
            raise UsageError(f"{self.path}: its variables add more than {MAX_FILE_BYTES // limits.MIB} MiB")
        self.text = PLACEHOLDER.sub(lambda match: variables.get(match[1], match[0]), self.text)


def refuse_placeholder(text: str, where: str) -> None:
    if match := PLACEHOLDER.search(text) or re.search(r"\$\{([^{}]{1,64})\}", text):
        raise UsageError(f"{where}: {match[0]} has no value; pass --var {match[1]}=VALUE")


def suggestion(word: str, known: Collection[str]) -> str:
    if guess := did_you_mean(word, known):
        return guess
    return f"use one of {', '.join(known)}" if 0 < len(known) <= 24 else "check its spelling"


def choice(value: object, known: Collection[_Choice], what: str, where: str) -> _Choice:
    """The one of `known` that `value` spells, in any letter case."""
    plain = str(value).strip().lower()
    for each in known:
        if each.lower() == plain:
            return each
    raise UsageError(f"{where}: unknown {what} {value!r:.60}; {suggestion(plain, known)}")


def table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where}: expected keys with values, not {value!r:.60}")
    return value


def known_keys(value: object, known: Collection[str], where: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, item in table(value, where).items():
        name = choice(key, known, "key", where)
        if name in found:
            raise UsageError(f"{where}: {name} is given twice")
        found[name] = item
    return found


def text_of(value: object, where: str) -> str:
    if value is None or isinstance(value, list | dict):
        raise UsageError(f"{where}: expected one value, not {value!r:.60}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def whole(value: object, where: str, lowest: int = 0, highest: int = limits.MAX_DEVICES) -> int:
    text = text_of(value, where).strip()
    refuse_placeholder(text, where)
    match = re.fullmatch(r"\+?([0-9]{1,18})(?:\.0*)?", text)
    if not (match and lowest <= int(match[1]) <= highest):
        raise UsageError(f"{where}: {text!r:.60} is not a whole number from {lowest} to {highest:,}")
    return int(match[1])


def truth(value: object, where: str) -> bool:
    text = text_of(value, where).strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise UsageError(f"{where}: {text!r:.60} is not true or false")
    return text in ("true", "1")
