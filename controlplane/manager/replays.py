"""Passes additions to the replays that are running, and their verdicts back.

None of it is recorded. Both sides repeat their requests and a repeated addition is harmless, so a new leader soon knows
all that the old one did.
"""

from dataclasses import dataclass, field

from controlplane.manager.ledger import Refusal
from controlplane.manager.state import State
from controlplane_schemas.events.workloads import Added, AddToReplay, NextAddition, PollReplay, Verdict
from controlplane_schemas.trust import may_act_on

SILENCE_SECONDS = 15.0
"""After which a replay counts as gone."""
RETURN_SECONDS = 6.0
"""Within which every replay has asked a new leader again."""
_MOST_REPLAYS_A_USER = 100
_MOST_WAITING = 16
_VERDICTS_KEPT = 256


@dataclass(slots=True)
class _Addition:
    number: int
    request: AddToReplay


@dataclass(eq=False, slots=True)
class _Replay:
    owner: str
    workloads: list[str] = field(default_factory=list)
    heard: float = 0.0
    is_over: bool = False
    waiting: dict[tuple[str, str], _Addition] = field(default_factory=dict)
    verdicts: dict[tuple[str, str], Verdict] = field(default_factory=dict)
    """Both by the sender and the id of the request."""


class Replays:
    def __init__(self, state: State) -> None:
        self._state = state
        self._replays: dict[tuple[str, str], _Replay] = {}
        # A verdict on what an earlier leader passed on must not be taken for one on a new addition.
        self._last_number = int(state.ledger.now * 1000)
        self._all_known_at = state.ledger.now + RETURN_SECONDS
        self.has_news = False
        """Whether a held request might now be answered."""

    def poll(self, user: str, request: PollReplay, may_hold: bool) -> NextAddition | None:
        replay = self._enrol(user, request["replay"])
        replay.heard, replay.workloads = self._state.ledger.now, request["workloads"]
        verdict, oldest = request.get("verdict"), next(iter(replay.waiting), None)
        if verdict and oldest and replay.waiting[oldest].number == verdict["addition"]:
            del replay.waiting[oldest]
            replay.verdicts = dict([*replay.verdicts.items(), (oldest, verdict)][-_VERDICTS_KEPT:])
            self.has_news = True
        if request.get("over") and not replay.is_over:
            replay.is_over = self.has_news = True
            replay.waiting.clear()
        reply: NextAddition = {"type": "reply.addition", "to": request["id"]}
        if addition := next(iter(replay.waiting.values()), None):
            asked = addition.request
            source = asked.get("source", asked["workload"])
            return {
                **reply,
                "addition": addition.number,
                "workload": asked["workload"],
                "source": source,
                "data": asked["data"],
            }
        return None if may_hold and not replay.is_over else reply

    def _forget_silent(self) -> None:
        horizon = self._state.ledger.now - SILENCE_SECONDS
        self._replays = {key: replay for key, replay in self._replays.items() if replay.heard > horizon}

    def _enrol(self, user: str, token: str) -> _Replay:
        if (user, token) not in self._replays:
            self._forget_silent()
            if sum(each.owner == user and not each.is_over for each in self._replays.values()) >= _MOST_REPLAYS_A_USER:
                raise Refusal("too_many", f"{user} has {_MOST_REPLAYS_A_USER} replays running, which is the limit")
            self._replays[user, token] = _Replay(user)
            self.has_news = True
        return self._replays[user, token]

    def add(self, user: str, request: AddToReplay, may_hold: bool) -> Added | None:
        self._forget_silent()
        key = (user, request["id"])
        for each in self._replays.values():
            if key in each.verdicts:
                return {"type": "reply.added", "to": request["id"], "verdict": each.verdicts[key]}
        if not any(key in each.waiting for each in self._replays.values()):
            replay = self._find(user, request, may_hold or self._state.ledger.now < self._all_known_at)
            if replay and len(replay.waiting) < _MOST_WAITING:
                self._last_number += 1
                replay.waiting[key] = _Addition(self._last_number, request)
                self.has_news = True
        if may_hold:
            return None
        raise Refusal("working", "the replay has not checked the addition yet")

    def _find(self, user: str, request: AddToReplay, may_wait: bool) -> _Replay | None:
        """It is worth a short wait for one that is only just starting, or has not found this leader yet."""
        name, owner = request.get("replay", request["workload"]), request.get("owner")
        running = [each for each in self._replays.values() if not each.is_over and owner in (None, each.owner)]
        named = [each for each in running if name in each.workloads]
        any_name = [] if "replay" in request else running
        for candidates in (named, any_name):
            allowed = [each for each in candidates if may_act_on(self._state.policy.trust, user, each.owner)]
            allowed = [each for each in allowed if each.owner == user] or allowed
            if len(allowed) > 1:
                listed = "; ".join(f"{', '.join(each.workloads[:3])} of {each.owner}" for each in allowed[:5])
                remedy = "choose with --replay or --user, and give replays' workloads different names with NAME=FILE"
                raise Refusal("ambiguous", f"{len(allowed)} replays could be meant ({listed}); {remedy}")
            if allowed:
                return allowed[0]
        if may_wait and not named:
            return None
        if others := named or any_name:
            raise Refusal("forbidden", f"the replay belongs to {others[0].owner}, and {user} is not an admin")
        which = f"no replay with a workload {name}" if "replay" in request else "no replay"
        raise Refusal("unknown_replay", f"{which} is running; start one with `cplane workload replay`")
