import os
import signal

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support.broker import Broker, PrivateBroker  # noqa: E402
from support.fixtures import build, cluster, fresh, head, mpi_program, rabbit_cluster, shared_cluster  # noqa: E402, F401

# The same examples on every run, and no clock in the verdict.
settings.register_profile(
    "quick", derandomize=True, max_examples=100, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all-faults", action="store_true", help="add the slow fault tests; the partition needs root")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.
    config.addinivalue_line("markers", "slow_fault: runs only with --all-faults")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:  # With -n, a file's tests share its cluster, and tests of MPI look at all of /dev/shm.
        item.add_marker(pytest.mark.xdist_group("mpi" if "build" in item.fixturenames else item.path.stem))
    if not config.getoption("--all-faults"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow_fault")])
        items[:] = [item for item in items if not item.get_closest_marker("slow_fault")]


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Shared by all tests. One that stops or crashes its broker makes a PrivateBroker of its own."""
    if url := os.environ.get("CPLANE_TEST_BROKER"):
        yield Broker(url)
    else:
        with PrivateBroker(tmp_path_factory.mktemp("rabbitmq")) as private:
            yield private


@pytest.fixture(scope="session")
def private_broker(broker, tmp_path_factory):
    """For a test that needs rabbitmqctl, and leaves the broker as it found it."""
    if isinstance(broker, PrivateBroker):
        yield broker
    else:
        with PrivateBroker(tmp_path_factory.mktemp("rabbitmq")) as private:
            yield private


@pytest.fixture
def broker_url(broker):
    """A broker on which no manager has run yet."""
    broker.clean()
    return broker.url
