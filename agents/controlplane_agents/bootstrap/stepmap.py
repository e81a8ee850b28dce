"""Where a step's ranks are. Any rank of the job can get it, as JSON."""

from typing import TypedDict


class Place(TypedDict):
    """What each node tells the others before their ranks start."""

    host: str
    machine: str
    """The same for nodes that share a kernel and a network namespace."""
    address: str
    port: int | None
    """From the first node: one that is free there."""
    pmix: int | None
    """The major version of its libpmix."""


class StepMap(TypedDict):
    step: int
    key: str
    nodes: list[str]
    counts: list[int]
    earlier: list[int]
    distribution: str
    app_sizes: list[int]
    places: list[Place]


def map_name(step: int) -> str:
    return f"step:{step}"


def user_name(name: str) -> str:
    """Keeps the names that ranks choose apart from the maps."""
    return f"name:{name}"
