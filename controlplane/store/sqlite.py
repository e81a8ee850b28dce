"""The store: one SQLite file in which each table maps a key to a JSON row."""

import contextlib
import itertools
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from controlplane.store.rows import (
    KEYS,
    AllocationRow,
    Change,
    CommandRow,
    ComponentRow,
    Counters,
    JobRow,
    Key,
    NodeRow,
    Roster,
    SpecRow,
    StoredStep,
    StrayRow,
)
from controlplane_schemas.events.jobs import ListJobs
from controlplane_schemas.events.system import Notice, Reservation
from controlplane_schemas.events.topologies import TopologyLayout, TopologyRecord
from controlplane_schemas.wire import to_json

FORMAT = 1
RESTORE = "put a backup in its place with `cplane restore`, or move its folder away if another manager leads"
_CHECKED_AT_EACH_START = 64 << 20
"""Bytes. Damage to a larger store is found when that part is read."""
_APPLICATION_ID = 0x43504C4E  # "CPLN"
_LIVE = "json_extract(row, '$.ended') IS NULL"
_JOB = "json_extract(row, '$.job')"
_INDEXES = (
    f"live_jobs ON jobs (job) WHERE {_LIVE}",
    f"live_allocations ON allocations (allocation) WHERE {_LIVE}",
    f"allocations_of_job ON allocations ({_JOB})",
    f"allocations_of_element ON allocations ({_JOB}, json_extract(row, '$.index'))",
    f"ended_jobs ON jobs (json_extract(row, '$.ended')) WHERE NOT {_LIVE}",
    "specs_by_environment ON specs (json_extract(row, '$.environment'))",
    f"notices_of_job ON notices ({_JOB})",
    "commands_by_time ON commands (json_extract(row, '$.time'))",
)
_SCANNED_ROWS = 20_000
# Texts are compared as JSON, which can hold those that are not UTF-8.
_FILTERS = {
    "owner": "json_extract(row, '$.owner') = json_extract(?, '$')",
    "name": "json_extract(row, '$.name') GLOB replace(json_extract(?, '$'), '[', '[[]')",
    "states": "json_extract(row, '$.state') IN (SELECT value FROM json_each(?))",
    "since": "coalesce(json_extract(row, '$.ended') >= ?, 1)",
    "until": "json_extract(row, '$.submitted') <= ?",
}
_PUT = {table: f"INSERT OR REPLACE INTO {table} VALUES ({'?, ' * len(key)}?)" for table, key in KEYS.items()}
_DELETE = {table: f"DELETE FROM {table} WHERE {' AND '.join(f'{c} = ?' for c in key)}" for table, key in KEYS.items()}
_PUT_TERM = "INSERT OR IGNORE INTO counters VALUES (?, ?)"

EncodedChange = tuple[str, Key, str | None]


class StoreError(Exception):
    """The store cannot be used. The message gives the remedy."""


class Position(NamedTuple):
    """The last journal entry in the store."""

    cluster: str
    term: str
    epoch: int
    seq: int
    offset: int
    """Where in the stream to look for it. It is never too high."""


def _table(name: str, key: tuple[str, ...]) -> str:
    if key in (("name",), ("digest",)):
        return f"CREATE TABLE {name} ({key[0]} TEXT PRIMARY KEY, row TEXT NOT NULL)"
    columns = ", ".join(f"{column} INTEGER" for column in key)
    clustered = " WITHOUT ROWID" if len(key) > 1 else ""
    return f"CREATE TABLE {name} ({columns}, row TEXT NOT NULL, PRIMARY KEY ({', '.join(key)})){clustered}"


def encoded(changes: list[Change]) -> list[EncodedChange]:
    return [(table, key, None if row is None else to_json(row)) for table, key, row in changes]


def _decoded(rows: Iterable[str]) -> list[Any]:
    """In one go, which is faster, and lets the rows share their keys in memory."""
    try:
        decoded: list[Any] = json.loads(f"[{','.join(rows)}]")
    except (ValueError, TypeError) as error:
        raise sqlite3.DatabaseError(f"a row is not JSON: {error}") from None
    return decoded


class Store:
    def __init__(self, path: str, check_all: bool = False) -> None:
        self._path = path
        try:
            if path != ":memory:":
                # It holds every job's environment. SQLite gives its side files the same mode.
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the store {path}: {getattr(error, 'strerror', error)}") from None
        try:
            self._prepare(path, check_all)
        except sqlite3.OperationalError as error:
            self.close()
            raise StoreError(f"cannot open the store {path}: {error}") from None
        except sqlite3.Error as error:
            self.close()
            raise StoreError(f"the store {path} is damaged: {error}; {RESTORE}") from None
        except StoreError:
            self.close()
            raise

    def _prepare(self, path: str, check_all: bool) -> None:
        db = self._db
        (found,) = db.execute("PRAGMA user_version").fetchone()
        (application,) = db.execute("PRAGMA application_id").fetchone()
        is_new = not db.execute("SELECT 1 FROM sqlite_master").fetchone()
        if not is_new and application != _APPLICATION_ID:
            raise StoreError(f"{path} is not a controlplane store; move it away")
        if not is_new and found != FORMAT:
            raise StoreError(f"the store {path} has format {found}, and this release reads {FORMAT}; upgrade cplane")
        if not is_new and (check_all or os.path.getsize(path) <= _CHECKED_AT_EACH_START):
            (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        if is_new:
            statements = [
                *(_table(name, key) for name, key in KEYS.items()),
                *(f"CREATE INDEX {index}" for index in _INDEXES),
                f"PRAGMA application_id = {_APPLICATION_ID}",
                f"PRAGMA user_version = {FORMAT}",
            ]
            db.executescript(f"BEGIN; {'; '.join(statements)}; COMMIT")

    def close(self) -> None:
        self._db.close()

    def copy_to(self, path: str) -> None:
        """As it was at one moment. From another thread, this does not hold up writes."""
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600))
        with contextlib.ExitStack() as stack:
            target = stack.enter_context(contextlib.closing(sqlite3.connect(path)))
            source = (
                self._db
                if self._path == ":memory:"
                else stack.enter_context(contextlib.closing(sqlite3.connect(self._path)))
            )
            source.backup(target)

    def replace_with(self, other: "Store") -> None:
        """In one transaction."""
        other._db.backup(self._db)
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def apply(self, position: Position, changes: Iterable[EncodedChange]) -> None:
        """Commit one journal entry. This is the only write, for the leader and for whoever catches up."""
        puts: dict[str, list[tuple[Any, ...]]] = {"counters": [("position", to_json(position))]}
        db = self._db
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.execute(_PUT_TERM, (f"term.{position.epoch}", to_json([position.term, position.seq])))
            for table, key, row in changes:
                if row is None:
                    db.execute(_DELETE[table], key)
                else:
                    puts.setdefault(table, []).append((*key, row))
            for table, rows in puts.items():
                db.executemany(_PUT[table], rows)

    def _rows(self, clause: str, *values: object) -> list[Any]:
        return _decoded(row for (row,) in self._db.execute(f"SELECT row FROM {clause}", values))

    def _row(self, clause: str, *values: object) -> Any:
        return next(iter(self._rows(clause, *values)), None)

    def position(self) -> Position | None:
        row = self._row("counters WHERE name = 'position'")
        return Position(*row) if row else None

    def has_entry(self, term: str, epoch: int, seq: int) -> bool:
        """Each term is recorded with its first entry, and lasts until the next one's."""
        found, position = self._row("counters WHERE name = ?", f"term.{epoch}"), self.position()
        if not (found and position and found[0] == term and seq <= position.seq):
            return False
        later = "counters WHERE name LIKE 'term.%' AND json_extract(row, '$[1]') BETWEEN ? AND ?"
        return term == position.term or not self._row(later, found[1] + 1, seq)

    def roster(self) -> Roster | None:
        row: Roster | None = self._row("counters WHERE name = 'roster'")
        return row

    def counters(self) -> Counters:
        row: Counters | None = self._row("counters WHERE name = 'ids'")
        return row or {"job": 0, "launch": 0, "notice": 0}

    def nodes(self) -> list[NodeRow]:
        return self._rows("nodes ORDER BY name")

    def job(self, job: int) -> JobRow | None:
        row: JobRow | None = self._row("jobs WHERE job = ?", job)
        return row

    def jobs(self, wanted: ListJobs, limit: int) -> tuple[list[JobRow], int | None]:
        """A page, and the id to go on after. A page looks at a bounded part of the history, so it may be empty."""
        after = wanted.get("after", 0)
        (first, last) = self._db.execute("SELECT (SELECT min(job) FROM jobs), (SELECT max(job) FROM jobs)").fetchone()
        first, last = first or 1, last or 0
        reach = _SCANNED_ROWS if wanted.get("ended") else last
        if wanted.get("newest_first"):
            high = min(after - 1, last) if after else last
            low = high - reach + 1
            order, rest = "DESC", low if low > first else None
        else:
            low = max(after + 1, first)
            high = low + reach - 1
            order, rest = "ASC", high if high < last else None
        conditions, values = ["job BETWEEN ? AND ?", *([] if wanted.get("ended") else [_LIVE])], [low, high]
        for name, condition in _FILTERS.items():
            if (value := wanted.get(name)) is not None:
                conditions.append(condition)
                values.append(value if isinstance(value, float) else to_json(value))
        rows = self._rows(f"jobs WHERE {' AND '.join(conditions)} ORDER BY job {order} LIMIT ?", *values, limit)
        return rows, rows[-1]["id"] if len(rows) == limit else rest

    def jobs_ended_before(self, time: float, limit: int) -> list[JobRow]:
        return self._rows(f"jobs WHERE NOT {_LIVE} AND json_extract(row, '$.ended') < ? LIMIT ?", time, limit)

    def notices_before(self, time: float, limit: int) -> list[int]:
        oldest = self._db.execute("SELECT seq, json_extract(row, '$.time') FROM notices ORDER BY seq LIMIT ?", (limit,))
        with contextlib.closing(oldest):
            return [seq for seq, _ in itertools.takewhile(lambda notice: notice[1] < time, oldest)]

    def environment_users(self, digest: str, limit: int) -> int:
        query = "SELECT 1 FROM specs WHERE json_extract(row, '$.environment') = ? LIMIT ?"
        return len(self._db.execute(query, (digest, limit)).fetchall())

    def completed_indexes(self, job: int) -> list[int]:
        completed = "json_extract(row, '$.cause.state') = 'completed'"
        query = f"SELECT json_extract(row, '$.index') FROM allocations WHERE {_JOB} = ? AND {completed}"
        return [index for (index,) in self._db.execute(query, (job,))]

    def reservations(self) -> list[Reservation]:
        return self._rows("reservations ORDER BY name")

    def strays(self) -> list[StrayRow]:
        return self._rows("strays")

    def components(self) -> list[ComponentRow]:
        return self._rows("components")

    def live_jobs(self) -> Iterator[tuple[JobRow, SpecRow]]:
        query = f"SELECT row, (SELECT row FROM specs WHERE specs.job = jobs.job) FROM jobs WHERE {_LIVE} ORDER BY job"
        cursor = self._db.execute(query)
        while batch := cursor.fetchmany(1000):
            yield from zip(*map(_decoded, zip(*batch, strict=True)), strict=True)

    def spec(self, job: int) -> SpecRow:
        row: SpecRow = self._row("specs WHERE job = ?", job)
        return row

    def environment(self, digest: str) -> dict[str, str] | None:
        row: dict[str, str] | None = self._row("environments WHERE digest = ?", digest)
        return row

    def live_allocations(self) -> list[AllocationRow]:
        return self._rows(f"allocations WHERE {_LIVE} ORDER BY allocation")

    def allocation(self, allocation: int) -> AllocationRow | None:
        row: AllocationRow | None = self._row("allocations WHERE allocation = ?", allocation)
        return row

    def allocations_after(self, job: int, after: int, limit: int) -> list[AllocationRow]:
        clause = f"allocations WHERE {_JOB} = ? AND allocation > ? ORDER BY allocation LIMIT ?"
        return self._rows(clause, job, after, limit)

    def failed_allocations(self, job: int, after: int, scanned: int) -> tuple[list[AllocationRow], int | None]:
        """Those without a later attempt, among the next that are `scanned`, and the id to go on after."""
        failed = "json_extract(row, '$.cause.state') != 'completed' AND json_extract(row, '$.is_retried') IS NOT 1"
        query = f"""SELECT allocation, CASE WHEN NOT {_LIVE} AND {failed} THEN row END FROM allocations
            WHERE {_JOB} = ? AND allocation > ? ORDER BY allocation LIMIT ?"""
        found = self._db.execute(query, (job, after, scanned)).fetchall()
        return _decoded(row for _, row in found if row), found[-1][0] if len(found) == scanned else None

    def attempts(self, job: int, index: int) -> list[AllocationRow]:
        clause = f"allocations WHERE {_JOB} = ? AND json_extract(row, '$.index') = ? ORDER BY allocation"
        return self._rows(clause, job, index)

    def steps(self, allocation: int, last: int = -1) -> list[StoredStep]:
        query = self._db.execute
        rows = query("SELECT launch, row FROM steps WHERE allocation = ? ORDER BY 1 DESC LIMIT ?", (allocation, last))
        steps: dict[int, StoredStep] = {
            launch: {"launch": launch, "row": json.loads(row), "parts": {}} for launch, row in reversed(rows.fetchall())
        }
        parts = "SELECT launch, position, row FROM parts WHERE allocation = ? AND launch >= ?"
        for launch, position, row in query(parts, (allocation, min(steps, default=0))):
            steps[launch]["parts"][position] = json.loads(row)
        return list(steps.values())

    def topology(self, name: str) -> TopologyRecord | None:
        row: TopologyRecord | None = self._row("topologies WHERE name = ?", name)
        return row

    def live_topologies(self) -> list[TopologyRecord]:
        return self._rows(f"topologies WHERE {_JOB} IN (SELECT job FROM jobs WHERE {_LIVE}) ORDER BY name")

    def layout(self, job: int) -> TopologyLayout:
        row: TopologyLayout = self._row("layouts WHERE job = ?", job)
        return row

    def command(self, name: str) -> CommandRow | None:
        row: CommandRow | None = self._row("commands WHERE name = ?", name)
        return row

    def commands_before(self, time: float, limit: int) -> list[str]:
        query = "SELECT name FROM commands WHERE json_extract(row, '$.time') < ? LIMIT ?"
        return [name for (name,) in self._db.execute(query, (time, limit))]

    def notices(self, after: int, limit: int, job: int | None) -> list[Notice]:
        if job is None:
            return self._rows("notices WHERE seq > ? ORDER BY seq LIMIT ?", after, limit)
        return self._rows(f"notices WHERE {_JOB} = ? AND seq > ? ORDER BY seq LIMIT ?", job, after, limit)

    def seq_before_last(self, count: int, job: int) -> int:
        """The number after which the last `count` notices of `job` come."""
        notice = self._row(f"notices WHERE {_JOB} = ? ORDER BY seq DESC LIMIT 1 OFFSET ?", job, count)
        return int(notice["seq"]) if notice else 0
