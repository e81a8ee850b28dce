"""A batch script as text, and the words of its `#SBATCH` lines."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from controlplane.errors import UsageError
from controlplane_schemas.limits import MAX_SCRIPT_BYTES

MARK = "#SBATCH"
_DEFAULT_INTERPRETER = "#!/usr/bin/env bash"
_PIECE = re.compile(
    r"""(?P<gap>\s+) | (?P<comment>\#.*) | (?P<bare>(?:\\.?|[^\s#"'\\])++)
    | "(?P<double>(?:\\.|[^"\\])*+)" | '(?P<single>(?:\\.|[^'\\])*+)'
    """,
    re.VERBOSE,
)
_LOOKS_MEANT = re.compile(r"\s*#SBATCH\s+-", re.IGNORECASE)
_OTHER_SYSTEMS = re.compile(r"#(PBS|BSUB)\s+-")


class Word(NamedTuple):
    line: int
    text: str


class Script(NamedTuple):
    name: str
    text: str
    """As it was saved, but with Unix line ends and no byte order mark."""

    @property
    def runnable(self) -> str:
        """With a #! line first. Blank lines before it move behind it, so that the others keep their numbers."""
        body = self.text.lstrip()
        if not body.startswith("#!"):
            return f"{_DEFAULT_INTERPRETER}\n{self.text}"
        first, _, rest = body.partition("\n")
        return first + "\n" * (1 + self.text.count("\n", 0, len(self.text) - len(body))) + rest

    def header(self) -> Iterator[tuple[int, str]]:
        """The lines before the first command, with their numbers."""
        for number, line in enumerate(io.StringIO(self.text), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                return
            yield number, line.rstrip("\n")

    def directive_words(self) -> list[Word]:
        lines = ((number, line) for number, line in self.header() if line.startswith(MARK))
        return [Word(number, word) for number, line in lines for word in self._split(number, line[len(MARK) :])]

    def _split(self, number: int, text: str) -> list[str]:
        """Quotes and backslashes protect, `#` begins a comment, and nothing is expanded."""
        words, at = [""], 0
        while at < len(text):
            piece = _PIECE.match(text, at)
            if not (piece and piece.lastgroup):
                raise self.fault(number, f"a {text[at]} is not closed")
            if piece.lastgroup == "gap":
                words.append("")
            elif piece.lastgroup != "comment":
                words[-1] += re.sub(r"\\(.?)", r"\1", piece[piece.lastgroup])
            at = piece.end()
        return [word for word in words if word]

    def passed_over(self) -> list[int]:
        """The lines that look like directives, but are comments to sbatch too."""
        read = {number for number, line in self.header() if line.startswith(MARK)}
        last = max((number for number, _ in self.header()), default=0)
        found = []
        for number, line in enumerate(io.StringIO(self.text), 1):
            if number > last and "#!" in line:  # What follows is another script, in a here-document.
                break
            if number not in read and _LOOKS_MEANT.match(line):
                found.append(number)
        return found

    def refuse_other_systems(self) -> None:
        for number, line in self.header():
            if match := _OTHER_SYSTEMS.match(line):
                raise self.fault(number, f"#{match[1]} directives are not read; write {MARK}, or give --ignore-pbs")

    def fault(self, line: int, message: str) -> UsageError:
        return UsageError(f"{self.name}, line {line}: {message}")


def read_script(name: str, file: BinaryIO) -> Script:
    data = file.read(MAX_SCRIPT_BYTES + 1)
    if len(data) > MAX_SCRIPT_BYTES:
        raise UsageError(f"{name} is larger than the limit of {MAX_SCRIPT_BYTES:,} bytes for a script")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16", "replace") if is_wide else data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise UsageError(f"{name} is not text; save a script as UTF-8, or run a program with `cplane submit`")
    if not text.strip():
        raise UsageError(f"{name} is empty")
    # In a file that has other line ends, a lone CR is the script's own.
    return Script(
        name, text.replace("\r\r\n", "\n").replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    )
