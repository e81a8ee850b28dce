"""When a part must end, and when its tasks are warned of that."""

from collections.abc import Callable, Iterator
from functools import partial

from controlplane_schemas import causes
from controlplane_schemas.events.fields import Cause
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.nodes import Launch
from controlplane_schemas.timing import GRACE_SECONDS, warning_time

_SLACK_SECONDS = 1.0
"""The job's first step must be the one to reach the job's limit, or a script would go on without its step."""


def deadlines_of(
    spec: JobSpec, launch: Launch, fail: Callable[[Cause, float], None], warn: Callable[[int], None]
) -> Iterator[tuple[str, float, Callable[[], None]]]:
    """A name, the seconds from now, and what to do then. A step with a caller has its own, and its job's."""
    limit = spec.get("time_limit")
    left = launch["origin"].get("time_left") if "origin" in launch else limit
    if limit and left is not None:
        cause = causes.cause("timeout", "time_limit", causes.TIME_LIMIT, f"it reached its time limit of {limit:g} s")
        yield "limit", left, partial(fail, cause, min(GRACE_SECONDS, limit / 4))
        warning, is_script = spec.get("warning"), "batch" in spec and "step" not in launch
        is_meant = warning and ("batch" not in spec or "caller" in launch or warning["script"] == is_script)
        if warning and is_meant and (after := warning_time(limit, warning["seconds"]) - (limit - left)) > 0:
            yield "warning", after, partial(warn, warning["signal"])
    if (caller := launch.get("caller")) and "time_left" in caller:
        cause = causes.cause("timeout", "time_limit", causes.TIME_LIMIT, "its job reached its time limit")
        yield "job's limit", caller["time_left"] + _SLACK_SECONDS, partial(fail, cause, GRACE_SECONDS)
    if caller and "alarm" in caller:
        yield "job's warning", caller["alarm"]["after"], partial(warn, caller["alarm"]["signal"])
