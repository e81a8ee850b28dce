"""The manager's core, store and queries are tested here against simulated nodes."""

import pytest

from support.simulated import SimulatedCluster


@pytest.fixture
def cluster():
    simulated = SimulatedCluster(unreachable_after=5, lost_after=20)
    yield simulated
    simulated.store.close()


@pytest.fixture
def n1(cluster):
    return cluster.add_node("n1", 2)


@pytest.fixture
def n2(cluster, n1):
    return cluster.add_node("n2", 2)
