import pytest

from support.cluster import Cluster


@pytest.fixture(scope="package")
def shared_site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("home")) as cluster:
        cluster.ok("local", "start", "--nodes", 2, "--cpus", 4, "--gpus", 2, "--memory", "16G")
        yield cluster


@pytest.fixture
def site(shared_site):
    """An embedded cluster like the Slurm that the scripts were recorded on."""
    yield shared_site
    shared_site.cancel_all()
