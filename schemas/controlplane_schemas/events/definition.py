"""A topology as it is sent and stored: declarations with counts, not yet expanded."""

from typing import TypedDict


class Definition(TypedDict):
    name: str
