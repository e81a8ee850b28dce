"""XML as a tree that keeps line numbers, with DDS's variables filled in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from xml.parsers import expat

from controlplane.errors import UsageError
from controlplane.topology.source import MAX_FILE_BYTES, PLACEHOLDER, Source, choice
from controlplane_schemas import limits

_MAX_DEPTH = 16
_VARIABLE = re.compile(rf"\$\{{([^{{}}]{{1,256}})\}}|{PLACEHOLDER.pattern}")


@dataclass(slots=True)
class Element:
    tag: str
    where: str
    attributes: dict[str, str]
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def only(self, tag: str) -> "Element | None":
        found = self.all(tag)
        if len(found) > 1:
            raise UsageError(f"{found[1].where}: <{self.tag}> takes only one <{tag}>")
        return found[0] if found else None

    def attribute(self, name: str) -> str:
        if not self.attributes.get(name):
            raise UsageError(f"{self.where}: <{self.tag}> needs a {name}")
        return self.attributes[name]


Grammar = Mapping[str, tuple[tuple[str, ...], tuple[str, ...]]]
"""For each tag, its attributes and its children. The empty tag stands for the document."""


def parse(source: Source, grammar: Grammar) -> Element:
    # XML forbids anything before its declaration, even the blank line that pasting leaves.
    body = source.text.lstrip()
    skipped = source.text.count("\n", 0, len(source.text) - len(body))
    parser = expat.ParserCreate()
    parser.buffer_text = True
    document = Element("", source.path, {})
    opened: list[tuple[Element, list[str]]] = [(document, [])]

    def here() -> str:
        return source.at(parser.CurrentLineNumber + skipped)

    def start(tag: str, attributes: dict[str, str]) -> None:
        parent, where = opened[-1][0], here()
        if not grammar[parent.tag][1]:
            raise UsageError(f"{where}: <{parent.tag}> holds no elements, but here is <{tag[:60]}>")
        tag = choice(tag, grammar[parent.tag][1], f"element in <{parent.tag}>:" if parent.tag else "root", where)
        own = {
            choice(name, grammar[tag][0], f"attribute of <{tag}>:", where): value.strip()
            for name, value in attributes.items()
            if not name.lower().startswith(("xmlns", "xsi:", "xml:"))
        }
        parent.children.append(Element(tag, where, own))
        opened.append((parent.children[-1], []))

    def end(tag: str) -> None:
        element, pieces = opened.pop()
        element.text = "".join(pieces).strip()

    def refuse_doctype(*declaration: object) -> None:
        raise UsageError(f"{here()}: a topology may have no DOCTYPE or entities; use <var> for repeated text")

    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = lambda text: opened[-1][1].append(text)
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        raise UsageError(
            f"{source.at(error.lineno + skipped)}: not valid XML: {expat.ErrorString(error.code)} "
            f"at column {error.offset + 1}"
        ) from None
    return document.children[0]


class Variables:
    """A name without a value stays as it is written."""

    def __init__(self, declared: Mapping[str, str], given: Mapping[str, str]) -> None:
        self._declared = declared
        self._given = given
        self._resolved = dict(given)
        self._added = 0

    def fill_tree(self, element: Element) -> None:
        element.text = self._fill(element.text, element.where, 0).strip()
        element.attributes = {name: self._fill(text, element.where, 0) for name, text in element.attributes.items()}
        for child in element.children:
            if child.tag != "var":
                self.fill_tree(child)

    def _fill(self, text: str, where: str, depth: int) -> str:
        def replace(match: re.Match[str]) -> str:
            name = match[1]
            if name in self._declared and name not in self._resolved:
                if depth == _MAX_DEPTH:
                    raise UsageError(f"{where}: ${{{name}}} refers to itself, or through over {_MAX_DEPTH} variables")
                self._resolved[name] = self._fill(self._declared[name], where, depth + 1)
            value = self._resolved.get(name, match[0]) if name else self._given.get(match[2], match[0])
            self._added += len(value)
            if self._added > MAX_FILE_BYTES:
                raise UsageError(f"{where}: the variables add more than {MAX_FILE_BYTES // limits.MIB} MiB")
            return value

        return _VARIABLE.sub(replace, text)
