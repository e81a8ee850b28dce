import contextlib
import os
import random
import time

import pytest

from controlplane_agents.keeper import retention, spool
from controlplane_schemas.frames import split_frames


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 1000)
    return str(tmp_path / "new" / "7")


def read_all(path, limit):
    offset, left, written, skips = 0, b"", [], 0
    while (piece := spool.read(path, offset, limit)).data:
        frames, left = split_frames((b"" if piece.skipped else left) + piece.data)
        offset, skips = piece.next, skips + piece.skipped
        written += [data for *_, data in frames]
    return written, offset, skips


def fill(writer, count):
    chance = random.Random(count)
    writes = [chance.randbytes(chance.randint(1, 400)) for _ in range(count)]
    for data in writes:
        writer.write(0, 0, 1, data)
    writer.close()
    return writes


@pytest.mark.parametrize("limit", [7, 1000, 10**6])
def test_what_was_written_reads_back_across_segments_and_writers(path, limit):
    writes = fill(spool.SpoolWriter(path, resume=False), 50)
    later = spool.SpoolWriter(path, resume=True)
    writes += fill(later, 20)
    assert read_all(path, limit) == (writes, later.end, 0)


def test_no_output_makes_no_file(path):
    spool.SpoolWriter(path, resume=False).close()
    assert not os.path.exists(os.path.dirname(path))
    assert spool.read(path, 0, 10) == (b"", 0, False)


def test_delivered_output_is_freed_but_for_its_start_and_end_and_the_gap_is_told(path):
    writer = spool.SpoolWriter(path, resume=False)
    writes = fill(writer, 100)
    writer.discard_before(writer.end)
    kept, offset, skips = read_all(path, 300)
    assert (kept[:2], kept[-3:], offset, skips) == (writes[:2], writes[-3:], writer.end, 1)
    assert sum(map(len, kept)) < 4000


def test_output_stops_at_the_disks_reserve_and_what_came_before_is_whole(path, monkeypatch):
    def leave_free(mib):
        disk = os.statvfs_result((1, 1 << 20, 100_000, mib, mib, 0, 0, 0, 0, 0))
        monkeypatch.setattr(os, "statvfs", lambda _: disk)

    monkeypatch.setattr(spool, "_CHECK_DISK_EVERY", 100)
    leave_free(200)
    writer = spool.SpoolWriter(path, resume=False)
    writer.write(0, 0, 1, b"x" * 200)
    with pytest.raises(spool.SpoolFull, match="reserve of 256 MiB"):
        writer.write(0, 0, 1, b"more")
    writer.close()
    assert read_all(path, 999) == ([b"x" * 200], writer.end, 0)
    leave_free(100)
    with (
        pytest.raises(spool.SpoolFull, match="reserve"),
        contextlib.closing(spool.SpoolWriter(f"{path}0", False)) as small,
    ):
        small.write(0, 0, 1, b"x")


def test_output_expires_by_its_allocations_end_unless_it_is_still_held(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 1000)
    writers = {number: spool.SpoolWriter(spool.spool_path("c", number), resume=False) for number in (1, 2, 3)}
    for writer in writers.values():
        fill(writer, 20)
    for segment in tmp_path.glob("spool/*/*/*"):
        os.utime(segment, (time.time() - 500,) * 2)
    writers[2].close()
    assert retention.is_due(".", 100)
    retention.remove_old_output(100, held={3})()
    assert {segment.stem for segment in tmp_path.glob("spool/*/*/*")} == {"2", "3"}
    assert retention.is_due(".", 100)
    retention.remove_old_output(100, held=())()
    assert spool.read(spool.spool_path("c", 2), 1000, 10).data
    assert not retention.is_due(".", 100)
    retention.remove_old_output(0, held=())()
    assert not (tmp_path / "spool").exists()
    assert not retention.is_due(".", 0)
