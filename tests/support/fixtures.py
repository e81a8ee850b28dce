"""Fixtures for tests on real processes."""

import pytest

from support import mpi
from support.cluster import NODES, Cluster, running_cluster


@pytest.fixture(scope="module", params=["embedded", "rabbitmq"])
def shared_cluster(request, tmp_path_factory):
    """Two nodes of four CPUs, or the module's NODES, on each bus in turn. A module's tests share it."""
    url = None
    if request.param == "rabbitmq":
        broker = request.getfixturevalue("broker")
        broker.clean()
        url = broker.url
    with running_cluster(tmp_path_factory.mktemp("home"), url, getattr(request.module, "NODES", NODES)) as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """The same, cleared afterwards so that a test which fails does not starve the next ones of CPUs."""
    yield shared_cluster
    shared_cluster.cancel_all()


@pytest.fixture
def rabbit_cluster(broker_url, tmp_path):
    """The same on RabbitMQ, for one test alone."""
    with running_cluster(tmp_path / "home", broker_url) as running:
        yield running


@pytest.fixture
def head(broker_url, tmp_path):
    """A manager on RabbitMQ, with no node yet."""
    with Cluster(tmp_path / "home", broker_url) as cluster:
        cluster.start_manager()
        yield cluster


@pytest.fixture
def fresh(tmp_path):
    """A user who has never run a command."""
    with Cluster(tmp_path / "home") as unstarted:
        yield unstarted


@pytest.fixture(scope="session", params=["mpich", "openmpi"])
def mpi_program(request, build):
    """One of each family."""
    return lambda name: build(request.param, name)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    return lambda library, name: mpi.build(library, name, folder)
