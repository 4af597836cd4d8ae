"""How often TensorBoard's log folder is searched, and how much of a record is read again."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks.simulated import write_run
from composer_loopprof.store import chunks, frames
from composer_loopprof.store.schema import ROW, Chunk
from composer_loopprof.tensorboard_plugin import log_folder


def test_a_large_log_folder_is_seldom_searched(monkeypatch, clock):
    walks, walk = [], os.walk

    def slow_walk(top):
        walks.append(top)
        clock.advance(10)
        return walk(top)

    monkeypatch.setattr(os, "walk", slow_walk)
    monkeypatch.setattr(log_folder, "time", SimpleNamespace(monotonic=lambda: clock() / 1e9))
    logs = log_folder.LogFolder(".")
    for _ in range(5):
        assert not logs.run_folders()
        clock.advance(30)
    assert len(walks) == 1
    write_run("run", steps=10)
    clock.advance(600)
    assert list(logs.run_folders()) == ["run"]


@pytest.fixture
def record():
    (path,) = Path(write_run("run", steps=2000)).rglob("*.record")
    return path


def content(logs):
    return logs.page("run", "", None).content


def rows_decoded(logs):
    with mock.patch.object(chunks, "unpack", wraps=chunks.unpack) as unpack:
        content(logs)
    return (
        sum(len(b"".join(call.args[0])) for call in unpack.call_args_list if call.args[1] == ROW)
        // ROW.itemsize
    )


def test_a_record_that_grew_is_read_from_its_old_end(record):
    whole, logs = record.read_bytes(), log_folder.LogFolder(".")
    record.write_bytes(whole[: len(whole) * 9 // 10])  # within a frame
    first = rows_decoded(logs)
    record.write_bytes(whole)
    assert 1700 < first < 1900 and rows_decoded(logs) == 2000 - first
    assert content(logs) == content(log_folder.LogFolder("."))


@pytest.mark.parametrize("change", ["cut short", "replaced", "damaged"])
def test_a_record_that_changed_otherwise_is_shown_as_it_is_now(record, change):
    logs = log_folder.LogFolder(".")
    before = content(logs)
    if change == "cut short":
        os.truncate(record, record.stat().st_size // 2)
    elif change == "replaced":
        shutil.rmtree("run")
        write_run("run", steps=3000, seed=1)
    else:
        record.write_bytes(record.read_bytes() + b"no frame at all")
    assert before != content(logs) == content(log_folder.LogFolder("."))


def test_a_record_past_the_limit_is_not_kept(record, monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_KEPT_BYTES", 1000)
    logs = log_folder.LogFolder(".")
    content(logs)
    frames.append(record, Chunk(warnings=["news"]))
    assert rows_decoded(logs) == 2000
