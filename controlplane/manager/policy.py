"""What the admin has set."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from controlplane.scheduling.scheduler import DEFAULT_POLICY, JobClass
from controlplane_schemas.trust import Trust

DEFAULT_CLASS = "normal"
STOCK_CLASSES = MappingProxyType(
    {
        "urgent": JobClass(weight=400),
        "high": JobClass(weight=200),
        DEFAULT_CLASS: JobClass(weight=100),
        "low": JobClass(weight=50),
        "background": JobClass(priority=20, preemptible=True),
    }
)
ADMINS_ONLY = MappingProxyType({"urgent": frozenset[str](), "high": frozenset[str]()})


class Policy(NamedTuple):
    trust: Trust
    overcommit: bool = False
    """Run a job that is wider than the cluster, instead of refusing it."""
    unreachable_after: float = 5.0
    lost_after: float = 300.0
    scheduling: str = DEFAULT_POLICY
    classes: Mapping[str, JobClass] = STOCK_CLASSES
    class_users: Mapping[str, frozenset[str]] = ADMINS_ONLY
    """For the classes that are not open to all: who may use each, besides the admins."""
    share_quantum_mib: int = 256
    memory_margin_percent: int = 5
    default_mib_per_cpu: int = 0
    max_jobs_a_user: int = 250_000
    """That have not ended. An array is one."""
    keep_history: float = 90 * 86400.0

    @property
    def lifeline(self) -> float:
        """Derived, so that a node always ends a task well before the manager runs it elsewhere."""
        return self.lost_after / 2
