"""What is asked of the scheduler, and what it answers."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from controlplane.scheduling.placement import Placement, Shape


class JobClass(NamedTuple):
    priority: int = 10
    """A lower number is served first."""
    weight: int = 100
    preemptible: bool = False


class Request(NamedTuple):
    id: int
    """A lower id came earlier."""
    owner: str
    shape: Shape
    time_limit: float | None = None
    job_class: str = "normal"


@dataclass(eq=False, slots=True)
class Holding:
    """Resources that are taken until they are released. The fields after `started` are the scheduler's own."""

    request: Request
    placement: Placement
    started: float
    serial: int = 0
    ends: float = inf
    """At the latest."""
    cpus: int = 0


class Wait(NamedTuple):
    reason: str
    message: str
