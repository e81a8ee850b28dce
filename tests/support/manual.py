"""The manual's pages and their blocks of code. CONTRIBUTING.md lists the marks that a block may have."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    place: str
    language: str
    marks: dict[str, str]
    code: str

    @property
    def installs(self):
        return self.code.startswith("python3 -m venv")


def blocks_of(page):
    text = page.read_text()
    for match in FENCE.finditer(text):
        language, *words = match[2].split() or [""]
        line = text.count("\n", 0, match.start()) + 1
        marks = dict(word.partition("=")[::2] for word in words)
        yield Block(f"{page.name}:{line}", language, marks, textwrap.dedent(match[3]))
