"""Reads a topology file of any format."""

from collections.abc import Mapping
from typing import NamedTuple

from controlplane.topology import dds, fairmq_json, toml_format
from controlplane.topology.checks import well_formed
from controlplane.topology.source import Source
from controlplane_schemas.events.definition import Definition


class Loaded(NamedTuple):
    definition: Definition
    notes: list[str]
    """What was read but has no effect."""


def load(path: str, variables: Mapping[str, str] | None = None) -> Loaded:
    """`variables` fill each @NAME@, and override a DDS `var`. Whether the devices fit together is for `expand`."""
    variables = variables or {}
    source = Source(path, [])
    opening = source.text.lstrip()[:1]  # No TOML document starts with < or {.
    for name in variables:
        if f"@{name}@" not in source.text and not (opening == "<" and f"${{{name}}}" in source.text):
            source.notes.append(f"{path}: the file does not use the variable {name}")
    if opening == "<":
        definition = dds.read(source, variables)
    else:
        source.fill(variables)
        definition = fairmq_json.read(source) if opening == "{" else toml_format.read(source, variables)
    return Loaded(well_formed(definition), list(dict.fromkeys(source.notes)))
