"""A record that is too long for memory reads as a short one does."""

import shutil
import struct
import subprocess
import tempfile
import threading
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from benchmarks.simulated import COLLECTION, write_run
from composer_loopprof import load
from composer_loopprof.analysis.sections import timings
from composer_loopprof.store import chunks, columns, frames, parts, spool
from composer_loopprof.store.columns import Column, Table
from composer_loopprof.store.schema import CALL, TABLES, Chunk, pack
from composer_loopprof.store.spool import Spool
from composer_loopprof.store.unpacking import unpack

PIECES = st.lists(
    st.one_of(
        st.lists(st.integers(0, 9)),
        st.builds(lambda first, length: list(range(first, first + length)), *[st.integers(0, 9)] * 2),
    )
)


def column_of(pieces, kept):
    column = Column(np.dtype("i4"), kept)
    for piece in pieces:
        column.append(np.array(piece, int))
    return column


@given(PIECES, st.sampled_from([0, spool.MEMORY_BYTES]), st.data())
def test_a_column_is_indexed_like_an_array(pieces, bytes_used, data):
    kept = Spool()
    kept.size = bytes_used
    column, values = column_of(pieces, kept), np.array([one for piece in pieces for one in piece], int)
    rows = data.draw(st.lists(st.sampled_from(range(-len(values), len(values))))) if len(values) else []
    for key in (
        slice(None),
        slice(1, -1),
        slice(7, 3),
        slice(None, None, -2),
        values > 4,
        np.array(rows, int),
        *rows,
    ):
        assert np.array_equal(column[key], values[key])
    column[:].fill(-1)
    assert np.array_equal(column[:], values)


@given(PIECES, st.sets(st.integers(0, 20)))
def test_a_sorted_column_finds_its_values(pieces, wanted):
    values = np.sort([one for piece in pieces for one in piece]).astype(int)
    column = column_of(np.split(values, np.cumsum(list(map(len, pieces)), dtype=int)), Spool())
    rows, found = column.find(np.array(sorted(wanted), int))
    assert np.array_equal(rows, np.flatnonzero(np.isin(values, list(wanted))))
    assert np.array_equal(found, values[rows])


def test_values_that_stay_the_same_or_count_up_take_no_room():
    column_of([[7] * 100, range(5, 500)], kept := Spool())
    assert kept.size == 0


@pytest.mark.parametrize("dtype", TABLES.values(), ids=TABLES)
def test_frames_of_mixed_lengths_are_unpacked_in_order(dtype):
    bits = np.random.default_rng(0).integers(0, 127, 40 * dtype.itemsize, np.uint8)
    records, table = bits.view(dtype), Table(dtype, Spool())
    table.append(unpack([pack(part) for part in np.split(records, [1, 4, 5, 8, 25])], dtype))
    assert table.as_array().tobytes() == records.tobytes()


def plant(times):
    times["data"] += 0.01
    times["Callback2"][:, 50::100] += 1
    times["forward"][:, 70::200] += 2
    times[COLLECTION][:, 70::200] += 2


def refuse(*arguments, **options):
    raise OSError("no space left")


def full_disk(path):
    return SimpleNamespace(total=10**12, free=10**6)


def no_thread(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")


def read_as_if_long(monkeypatch):
    monkeypatch.setattr(chunks, "BATCH_BYTES", 5000)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(columns, "_PIECE_LENGTH", 50)
    monkeypatch.setattr(timings, "LONG_STREAM", 100)
    monkeypatch.setattr(parts, "LEAST_PART_BYTES", 1000)
    monkeypatch.setattr(parts, "_cores", lambda: 3)


@pytest.mark.parametrize("device", [None, dict])
@pytest.mark.parametrize("lacking", [None, "a disk", "processes", "threads"])
def test_a_long_record_gives_the_same_results(monkeypatch, device, lacking):
    write_run("run", 2, 1000, plant, device=device, steps_per_epoch=300, traced=range(400, 404))
    short = load("run")
    read_as_if_long(monkeypatch)
    if lacking == "a disk":
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    elif lacking == "processes":
        monkeypatch.setattr(subprocess, "Popen", refuse)
    elif lacking == "threads":
        monkeypatch.setattr(threading.Thread, "start", no_thread)
    long = load("run")
    assert short.to_dict()["findings"] and long.to_dict() == short.to_dict()
    assert long.to_html() == short.to_html()


def bytes_read_here(monkeypatch):
    """Notes the length of each frame that this process inflates."""
    lengths, inflated = [], frames._inflated
    monkeypatch.setattr(frames, "_inflated", lambda packed: lengths.append(len(packed)) or inflated(packed))
    return lengths


def test_other_processes_read_the_later_parts_and_leave_nothing_behind(monkeypatch):
    [record] = Path(write_run("a 'run' \u00e9", steps=2000)).rglob("*.record")
    frames.append(record, Chunk(warnings=["said in the last part"]))
    read_as_if_long(monkeypatch)
    lengths, children = bytes_read_here(monkeypatch), psutil.Process().children()
    report = load("a 'run' \u00e9").to_dict()
    assert report["streams"]["train"]["steps"] == 2000 and "said in the last part" in str(report["warnings"])
    assert 0.3 < sum(lengths) / record.stat().st_size < 0.4
    assert set(psutil.Process().children()) <= set(children)


def test_bytes_that_only_look_like_a_frame_do_not_begin_a_part(monkeypatch):
    [record] = Path(write_run("run", steps=1000)).rglob("*.record")
    stored = zlib.compress(msgpack.encode({"unknown": frames.frame(Chunk(warnings=["no"])) * 10_000}), 0)
    with record.open("ab") as file:
        file.write(struct.pack("<II", len(stored), len(stored) ^ 0xFFFFFFFF) + stored)
    frames.append(record, Chunk(warnings=["after it"]))
    short = load("run").to_dict()
    read_as_if_long(monkeypatch)
    monkeypatch.setattr(parts._Part, "result", lambda part: pytest.fail("a false start was trusted"))
    assert "after it" in str(short["warnings"]) and load("run").to_dict() == short


def test_a_spool_leaves_a_nearly_full_disk_to_the_job(monkeypatch):
    read_as_if_long(monkeypatch)
    values = np.arange(1000)[::-1]
    column_of([values], roomy := Spool())
    monkeypatch.setattr(shutil, "disk_usage", full_disk)
    assert np.array_equal(column_of([values], tight := Spool())[:], values)
    assert roomy.in_memory <= spool.MEMORY_BYTES < tight.in_memory == tight.size


def test_a_long_record_is_read_up_to_its_damage(monkeypatch):
    [record] = Path(write_run("run", steps=1000)).rglob("*.record")
    content = bytearray(record.read_bytes())
    content[len(content) // 2] ^= 0xFF
    record.write_bytes(content)
    short = load("run").to_dict()
    read_as_if_long(monkeypatch)
    assert short["damage"] and short["streams"]["train"]["steps"] > 400 and load("run").to_dict() == short


@pytest.mark.parametrize("chunk", [Chunk(rows=b"short"), Chunk(calls=pack(np.ones(3, CALL)))])
def test_tables_that_do_not_fit_are_refused(monkeypatch, chunk):
    [record] = Path(write_run("run", steps=100)).rglob("*.record")
    frames.append(record, chunk)
    read_as_if_long(monkeypatch)  # so that another process meets it first
    with pytest.raises(ValueError, match="the record"):
        load("run")
