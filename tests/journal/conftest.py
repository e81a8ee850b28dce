"""Managers run here as services in the test's own process, on both buses."""

import pytest

from controlplane.journal import election, standby, writer
from controlplane.journal.seat import open_seat
from support.simulated import Network


async def _inline(work, *arguments):
    return work(*arguments)


@pytest.fixture(params=["memory", "rabbit"])
def network(request):
    return Network.for_test(request, request.param)


@pytest.fixture
def new_seat(tmp_path, monkeypatch):
    for module, name in ((election, "_ANSWER_SECONDS"), (standby, "_STUCK_SECONDS")):
        monkeypatch.setattr(module, name, 0.3)
    monkeypatch.setattr(writer, "LAG_SECONDS", 1.0)
    monkeypatch.setattr(standby, "in_thread", _inline)  # Tests poll a store, which its manager leaves alone meanwhile.
    seats = []

    def make(name):
        (tmp_path / name).mkdir(exist_ok=True)
        seats.append(open_seat(str(tmp_path / name)))
        seats[-1].host = name
        return seats[-1]

    yield make
    for each in seats:
        each.store.close()


@pytest.fixture
def seat(new_seat):
    return new_seat("first")


@pytest.fixture
def other(new_seat):
    return new_seat("second")
