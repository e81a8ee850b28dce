import contextlib
import sqlite3

import pytest

from controlplane.store.sqlite import FORMAT, Position, Store, StoreError
from controlplane_schemas.wire import to_json


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture
def store(path):
    with contextlib.closing(Store(path)) as opened:
        yield opened


def put(store, *changes, seq=1):
    position = Position("cluster", "term", 1, seq, 0)
    store.apply(position, [(table, key, None if row is None else to_json(row)) for table, key, row in changes])
    return position


def job(number, owner="alice", ended=None):
    return "jobs", (number,), {"id": number, "owner": owner, "ended": ended}


def ids(rows):
    return [row["id"] for row in rows]


def test_a_new_store_is_empty(store):
    assert (store.position(), store.job(1), store.nodes()) == (None, None, [])
    assert store.counters() == {"job": 0, "launch": 0, "notice": 0}


def test_the_latest_rows_and_position_survive_reopening(store, path):
    put(store, job(1), job(2))
    position = put(store, job(1, "bob"), ("jobs", (2,), None), seq=2)
    store.close()
    with contextlib.closing(Store(path)) as reopened:
        assert (reopened.position(), reopened.job(1)["owner"], reopened.job(2)) == (position, "bob", None)


def test_an_entry_that_fails_leaves_no_trace(store):
    position = put(store, job(1))
    with pytest.raises(sqlite3.Error):
        put(store, ("jobs", (1,), None), job(2), job("not a number"), seq=2)
    assert (store.position(), ids(store.jobs({"ended": True}, 10)[0])) == (position, [1])


def test_only_its_owner_can_read_it(store, tmp_path):
    put(store, job(1))
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize("owner", ["bob", "zoë", "not-utf8-\udcff"])
def test_jobs_are_listed_by_page_state_and_owner(store, owner):
    put(store, job(1, ended=5.0), job(2, owner), job(3), job(4, owner, ended=5.0))
    assert ids(store.jobs({}, 10)[0]) == [2, 3]
    assert ids(store.jobs({"after": 1, "ended": True}, 2)[0]) == [2, 3]
    assert ids(store.jobs({"ended": True, "owner": owner}, 10)[0]) == [2, 4]


def test_steps_come_with_the_parts_that_have_ended(store):
    put(store, ("steps", (1, 5), "second"), ("steps", (1, 1), "first"), ("parts", (1, 5, 2), "part"))
    put(store, ("steps", (2, 2), "other"))
    assert store.steps(1) == [
        {"launch": 1, "row": "first", "parts": {}},
        {"launch": 5, "row": "second", "parts": {2: "part"}},
    ]


def test_a_long_history_does_not_slow_the_reading_of_live_work(store):
    history = range(1, 3001)
    put(store, *(job(number, ended=1.0) for number in history), job(4000), ("specs", (4000,), {}))
    put(store, *(("allocations", (n,), {"id": n, "job": n % 2 or n, "index": n, "ended": 1.0}) for n in history))
    put(
        store,
        *(("notices", (n,), {"job": n}) for n in history),
        *(("commands", (str(n),), {"time": n}) for n in history),
    )
    store._db.set_progress_handler(lambda: True, 2000)  # Interrupts a query that takes so many steps.
    assert ids(row for row, _ in store.live_jobs()) == ids(store.jobs({}, 10)[0]) == [4000]
    assert store.live_allocations() == []
    assert ids(store.allocations_after(1, 0, 2)) == [1, 3]
    assert ids(store.allocations_after(8, 0, 2)) == [8]
    assert ids(store.attempts(1, 9)) == [9]
    assert store.notices(0, 10, 7) == [{"job": 7}]
    assert store.commands_before(3, 10) == ["1", "2"]


def test_a_newer_format_is_refused(store, path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(StoreError, match=f"format {FORMAT + 1}"):
        Store(path)


def test_another_programs_database_is_refused_and_left_alone(path, tmp_path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE recipes (name)")
    before = (tmp_path / "store.db").read_bytes()
    with pytest.raises(StoreError, match="not a controlplane store"):
        Store(path)
    assert (tmp_path / "store.db").read_bytes() == before


@pytest.mark.parametrize("name", ["damaged", "absent/store.db", "."])
def test_a_store_that_cannot_be_opened_is_named(tmp_path, name):
    (tmp_path / "damaged").write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match=f"the store {tmp_path}"):
        Store(str(tmp_path / name))


@pytest.mark.parametrize("ended", [False, True])
@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_cover_each_job_once_in_either_order(store, ended, newest_first):
    numbers = [3, 4, 5, 20_002, 20_003, 20_004, 50_000, 70_000]
    put(store, *(job(number, ended=1.0 if number % 2 else None) for number in numbers))
    found, after = [], 0
    while after is not None:
        rows, after = store.jobs({"after": after, "ended": ended, "newest_first": newest_first}, 2)
        found += ids(rows)
    assert found == sorted((number for number in numbers if ended or not number % 2), reverse=newest_first)
