"""How long a keeper holds the news of a part's end."""

import pytest

from controlplane_agents.keeper.batching import seconds_to_hold
from support.manager import FAILURE

WENT_WELL = {"launch": 1, "state": "ended", "elapsed": 0.004}


def test_a_failure_never_waits_and_nor_does_the_last_of_the_work():
    assert seconds_to_hold({**WENT_WELL, "cause": FAILURE}, queued=30, starting=60) == 0
    assert seconds_to_hold(WENT_WELL, queued=0, starting=1) == 0


@pytest.mark.parametrize(
    ("queued", "starting", "seconds"), [(1, 0, 0.01), (10, 1, 0.02), (0, 30, 0.021), (99, 999, 0.04)]
)
def test_good_news_waits_longer_the_more_work_there_is(queued, starting, seconds):
    assert seconds_to_hold(WENT_WELL, queued, starting) == pytest.approx(seconds)
