"""Reads a topology file of any format."""

from collections.abc import Mapping
from typing import NamedTuple

from controlplane.topology import fairmq_json, toml_format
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
    source.notes += [f"{path}: --var {name} has no effect" for name in variables if not _mentions(source.text, name)]
    # No TOML document starts with either of these.
    opening = source.text.lstrip()[:1]
    source.fill(variables)
    definition = fairmq_json.read(source) if opening == "{" else toml_format.read(source, variables)
    return Loaded(well_formed(definition), list(dict.fromkeys(source.notes)))


def _mentions(text: str, name: str) -> bool:
    return f"@{name}@" in text or f"${{{name}}}" in text
