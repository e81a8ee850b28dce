"""How long news may wait for company. Each batch of it costs the manager a commit."""

from controlplane_schemas.events.nodes import PartReport

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.01, 0.04
_SECONDS_A_START = 0.0007


def seconds_to_hold(report: PartReport, queued: int, starting: int) -> float:
    """For a part that has ended. Only good news waits, and only while there is other work.

    That is `queued` in its slot or `starting` anywhere, and the manager must have time to send more before it runs out.
    """
    if "cause" in report or "elapsed" not in report or not (queued or starting > 1):
        return 0.0
    spare = max(starting * _SECONDS_A_START, queued * report["elapsed"] / 2)
    return min(max(spare, _SHORTEST_SECONDS), _LONGEST_SECONDS)
