"""Both ends of adding to a replay that is running."""

import os
from typing import Any, NamedTuple

from controlplane.client.client import Client
from controlplane.client.session import FOREVER, Session
from controlplane.errors import UsageError
from controlplane.workloads.agenda import Agenda
from controlplane.workloads.catalog import StrPath, check_name, file_reader
from controlplane.workloads.faults import InvalidWorkload, fault
from controlplane.workloads.text import read_bytes
from controlplane_schemas import limits
from controlplane_schemas.events.workloads import MAX_FAULTS_SENT, MAX_WORKLOADS, Verdict

MAX_ADDITION_BYTES = limits.MAX_COMMAND_BYTES - 32 * limits.KIB
_LONGEST_FAULT = 2000


class Addition(NamedTuple):
    """How many were new."""

    jobs: int
    profiles: int


def add_to_replay(
    client: Client, name: str, path: StrPath, *, replay: str | None = None, user: str | None = None
) -> Addition:
    """Add a file to the workload `name`. `replay` is a workload of the replay that is meant, and `user` its owner."""
    source = os.path.abspath(path)
    request = {"type": "workload.add", "workload": check_name(name), "source": source}
    choice = {key: value for key, value in (("replay", replay and check_name(replay)), ("owner", user)) if value}
    verdict = client.session.call({**request, **choice, "data": read_bytes(source, MAX_ADDITION_BYTES)})["verdict"]
    if verdict["faults"]:
        raise InvalidWorkload(verdict["faults"])
    return Addition(verdict["jobs"], verdict["profiles"])


class Inbox:
    """The replay's end. It always has one question open with the manager."""

    def __init__(self, session: Session, agenda: Agenda, token: str) -> None:
        if len(agenda.workloads.by_name) > MAX_WORKLOADS:
            raise UsageError(f"a replay may have at most {MAX_WORKLOADS:,} workloads")
        self._session, self._agenda, self._token = session, agenda, token
        self._verdict: Verdict | None = None
        self._call = session.start(self._poll(), FOREVER)

    def _poll(self) -> dict[str, Any]:
        request = {"type": "workload.poll", "replay": self._token, "workloads": list(self._agenda.workloads.by_name)}
        return {**request, "verdict": self._verdict} if self._verdict else request

    def advance(self, now: float) -> None:
        if self._call.done:
            reply = self._call.result()
            if "addition" in reply:
                self._verdict = self._judge(reply, now)
            self._call = self._session.start(self._poll(), FOREVER)

    def farewell(self) -> dict[str, Any]:
        """The last request to send."""
        self._session.drop(self._call)
        return {**self._poll(), "over": True}

    def _profiles_of(self, name: str) -> int:
        workload = self._agenda.workloads.by_name.get(name)
        return len(workload.profiles) if workload else 0

    def _judge(self, addition: dict[str, Any], now: float) -> Verdict:
        name, source, names = addition["workload"], addition["source"], self._agenda.workloads.by_name
        verdict: Verdict = {"addition": addition["addition"], "jobs": 0, "profiles": 0, "faults": []}
        before = self._profiles_of(name)
        try:
            if name not in names and len(names) == MAX_WORKLOADS:
                raise fault(source, f"the replay has {MAX_WORKLOADS:,} workloads, which is the limit")
            verdict["jobs"] = len(self._agenda.add(name, file_reader(addition["data"], source, whole=False), now))
            verdict["profiles"] = self._profiles_of(name) - before
        except InvalidWorkload as error:
            verdict["faults"] = [each[:_LONGEST_FAULT] for each in error.faults[:MAX_FAULTS_SENT]]
            if (more := len(error.faults) - MAX_FAULTS_SENT) > 0:
                verdict["faults"].append(f"and {more:,} more")
        return verdict
