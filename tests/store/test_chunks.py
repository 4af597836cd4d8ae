"""A record's frames are unpacked in batches, into arrays."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.simulated import COLLECTION, write_run
from composer_loopprof import load
from composer_loopprof.store import chunks, frames
from composer_loopprof.store.folder import MAX_RECORD_BYTES
from composer_loopprof.store.schema import CALL, ROW, TABLES, Chunk, pack
from composer_loopprof.store.unpacking import unpack


@pytest.fixture
def record():
    [path] = Path(write_run("run", steps=1000)).rglob("*.record")
    return path


@pytest.mark.parametrize("dtype", TABLES.values(), ids=TABLES)
def test_frames_of_mixed_lengths_are_unpacked_in_order(dtype):
    table = np.random.default_rng(0).integers(0, 127, 40 * dtype.itemsize, np.uint8).view(dtype)
    packed = [pack(part) for part in np.split(table, [1, 4, 5, 8, 25])]
    assert unpack(packed, dtype).tobytes() == table.tobytes()


def plant(times):
    times["data"] += 0.01
    times["Callback2"][:, 50::100] += 1
    times["forward"][:, 70::200] += 2
    times[COLLECTION][:, 70::200] += 2


@pytest.mark.parametrize("device", [None, dict])
def test_many_batches_give_the_same_report_as_one(monkeypatch, device):
    write_run("run", 2, 1000, plant, device=device, steps_per_epoch=300, traced=range(400, 404))
    in_one = load("run").to_dict()
    monkeypatch.setattr(chunks, "BATCH_BYTES", 10_000)
    assert in_one["findings"] and load("run").to_dict() == in_one


def test_a_record_is_read_up_to_its_damage(monkeypatch, record):
    content = bytearray(record.read_bytes())
    content[len(content) // 2] ^= 0xFF
    record.write_bytes(content)
    in_one = load("run").to_dict()
    monkeypatch.setattr(chunks, "BATCH_BYTES", 10_000)
    assert in_one["damage"] and in_one["streams"]["train"]["steps"] > 400
    assert load("run").to_dict() == in_one


@pytest.mark.parametrize("chunk", [Chunk(rows=b"short"), Chunk(calls=pack(np.ones(3, CALL)))])
def test_tables_that_do_not_fit_are_refused(record, chunk):
    frames.append(record, chunk)
    with pytest.raises(ValueError, match="the record"):
        load("run")


def test_an_oversized_file_is_refused(record):
    os.truncate(record, MAX_RECORD_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit of 2,000 MB"):
        load("run")


def test_a_small_file_that_unpacks_to_too_much_is_refused(monkeypatch, record):
    monkeypatch.setattr(chunks, "MAX_UNPACKED_BYTES", 2 * 10**6)
    frames.append(record, Chunk(rows=pack(np.zeros(30_000, ROW))))
    with pytest.raises(ValueError, match="unpacks to more than 2 MB"):
        load("run")
