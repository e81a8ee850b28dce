"""Reads a topology file of any format."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from controlplane.topology import dds, fairmq_json, toml_format
from controlplane.topology.checks import well_formed
from controlplane.topology.source import Source
from controlplane_schemas.events.definition import Definition, Format

_BY_OPENING: dict[str, Format] = {"<": "dds", "{": "fairmq"}  # No TOML document starts with either.
_BY_EXTENSION: dict[str, Format] = {".xml": "dds", ".json": "fairmq"}


class Loaded(NamedTuple):
    definition: Definition
    notes: list[str]
    """What was read but has no effect."""


def load(path: str, variables: Mapping[str, str] | None = None) -> Loaded:
    """`variables` fill each @NAME@, and override a DDS `var`. Whether the devices fit together is for `expand`."""
    variables = variables or {}
    source = Source(path, [])
    form = _format(source)
    for name in variables:
        if f"@{name}@" not in source.text and not (form == "dds" and f"${{{name}}}" in source.text):
            source.notes.append(f"{path}: the file does not use the variable {name}")
    if form == "dds":
        definition = dds.read(source, variables)
    else:
        source.fill(variables)
        definition = fairmq_json.read(source) if form == "fairmq" else toml_format.read(source, variables)
    return Loaded(well_formed(definition), list(dict.fromkeys(source.notes)))


def _format(source: Source) -> Format:
    extension = os.path.splitext(source.path.lower().removesuffix(".in"))[1]
    return _BY_OPENING.get(source.text.lstrip()[:1]) or _BY_EXTENSION.get(extension, "toml")
