"""Collects what the core decides: rows to record first, and events to send once they are durable."""

from typing import Any, NamedTuple, Unpack

from controlplane.manager.model import Job
from controlplane.store.rows import Change, Counters, Key
from controlplane_schemas.events.system import Notice, NoticeDetails, NoticeType
from controlplane_schemas.wire import Event


class Send(NamedTuple):
    event: Event
    key: str | None = None


class Effects(NamedTuple):
    changes: list[Change]
    sends: list[Send]


class Refusal(Exception):
    """A request that cannot be granted. It must be raised before anything has been changed."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Ledger:
    def __init__(self, counters: Counters) -> None:
        self.now = 0.0
        self.counters = counters
        self._changes: dict[tuple[str, Key], Any] = {}
        self._sends: list[Send] = []

    def put(self, table: str, key: Key, row: object) -> None:
        """Rows are encoded when the batch closes, so later edits to `row` are recorded too."""
        self._changes[table, key] = row

    def pending(self, table: str, key: Key) -> Any:
        return self._changes.get((table, key))

    def touch(self, job: Job) -> None:
        job.row["revision"] += 1
        self._changes["jobs", (job.id,)] = job.row

    def next_id(self, series: Any) -> int:
        counters: Any = self.counters
        counters[series] = counters.get(series, 0) + 1
        self._changes["counters", ("ids",)] = counters
        return int(counters[series])

    def send(self, event: Event, key: str | None = None) -> None:
        self._sends.append(Send(event, key))

    def announce(self, kind: NoticeType, **details: Unpack[NoticeDetails]) -> None:
        notice: Notice = {"type": kind, "seq": self.next_id("notice"), "time": self.now, **details}
        self.put("notices", (notice["seq"],), notice)
        self.send(notice)

    def close(self, first: list[Send]) -> Effects:
        effects = Effects([(table, key, row) for (table, key), row in self._changes.items()], first + self._sends)
        self._changes, self._sends = {}, []
        return effects
