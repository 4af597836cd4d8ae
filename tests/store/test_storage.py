"""Storage that fails, fills or hangs: the loop goes on, and the record comes back with the storage."""

import asyncio
import errno
import os
import re
import shutil
import tempfile
import threading
from pathlib import Path

import filelock
import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.store import files, frames
from composer_loopprof.store.remote import RemoteFolder
from tests.support.loop import fit, report, steps
from tests.support.processes import wait_for
from tests.support.traces import traced_steps

EVERY_THIRD = cyclic_schedule(warmup=1, active=2, repeat=0)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch, scratch):
    monkeypatch.setattr("composer_loopprof.record.writer.FLUSH_EVERY_S", 0.01)
    monkeypatch.setattr("composer_loopprof.record.writer._RETRY_FOR_S", 0.2)


def record():
    return wait_for(lambda: next(Path("run").rglob("*.heartbeat"), None)).with_suffix(".record")


def test_a_folder_that_cannot_be_made(warned):
    Path("file").touch()
    profiler = fit(Profiler(EVERY_THIRD, folder="file/run"))
    assert len(warned) == 1 and "cannot write to file/run" in warned.pop()
    assert profiler.summary().to_dict()["streams"]["train"]["steps"] == 9


def test_a_folder_that_can_be_made_later_gets_the_whole_run(warned):
    def mend():
        wait_for(lambda: warned)
        Path("file").unlink()

    Path("file").touch()

    def see_the_record():  # long before the end, or a kill would lose it
        wait_for(lambda: list(Path("file/run").rglob("*.record")), seconds=25)

    fit(Profiler(EVERY_THIRD, folder="file/run"), at={4: mend, 8: see_the_record})
    assert steps("file/run") == 9 and len(report("file/run")["traces"]) == 3


def test_a_folder_that_is_removed_stays_removed(warned):
    fit(Profiler(EVERY_THIRD, folder="run"), at={1: lambda: record() and shutil.rmtree("run")})
    assert len(warned) == 1 and "cannot write to run" in warned[0] and not Path("run").exists()


def test_the_record_is_whole_after_an_outage(warned):
    def away():
        record()
        Path("run").rename("away")
        wait_for(lambda: warned)

    fit(Profiler(folder="run", trace_streams=[]), at={2: away, 7: lambda: Path("away").rename("run")})
    assert steps() == 9 and not report()["damage"] and "cannot write" in report()["warnings"][0]


def test_a_write_that_fails_halfway_tears_no_frame(warned, monkeypatch):
    write_at = frames.write_at

    def half(path, size, content):
        write_at(path, size, content[: len(content) // 2])
        raise OSError(errno.EIO, "Input/output error")

    def fail():
        record()
        monkeypatch.setattr(frames, "write_at", half)
        wait_for(lambda: warned)

    mend = lambda: monkeypatch.setattr(frames, "write_at", write_at)  # noqa: E731
    fit(Profiler(folder="run", trace_streams=[]), at={2: fail, 7: mend})
    assert steps() == 9 and not report()["damage"]


def test_a_record_that_never_gets_its_end_says_so(warned):
    def fill():
        path = record()
        os.link(path, "kept")
        os.symlink("/dev/full", "full")
        os.replace("full", path)  # in one go, or the writer may find no file there

    fit(Profiler(folder="run", trace_streams=[]), at={1: fill})
    assert len(warned) == 1 and f"Errno {errno.ENOSPC}" in warned[0]
    Path("kept").replace(record())
    assert "is cut short" in report()["damage"][0]


@pytest.fixture
def freeze(monkeypatch):
    """From `freeze()` until `freeze.thaw()`, whatever is opened or made under `run` hangs."""
    thawed, folder = threading.Event(), os.path.abspath("run")

    def hanging(original):
        def method(path, *args, **kwargs):
            if str(path).startswith(folder) and not thawed.is_set():
                assert threading.current_thread() is not threading.main_thread(), "the loop would hang"
                thawed.wait()
            return original(path, *args, **kwargs)

        return method

    def freeze():
        for name in ("open", "mkdir", "stat"):
            monkeypatch.setattr(Path, name, hanging(getattr(Path, name)))

    freeze.thaw = thawed.set
    yield freeze
    thawed.set()


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_frozen_folder_holds_up_neither_the_loop_nor_its_end(freeze, warned, monkeypatch, from_the_start):
    monkeypatch.setattr("composer_loopprof.record.call_end.STORAGE_TIMEOUT_S", 0.5)
    if from_the_start:
        freeze()
    profiler = fit(Profiler(EVERY_THIRD, folder="run"), at={} if from_the_start else {1: freeze})
    assert len(warned) == 1 and "does not answer" in warned[0]
    assert profiler.summary().to_dict()["warnings"] == ["the run folder does not answer."]

    monkeypatch.setattr("composer_loopprof.record.call_end.STORAGE_TIMEOUT_S", 60)
    fit(profiler)  # a later call does not wait again
    freeze.thaw()
    wait_for(lambda: profiler.summary().to_dict()["streams"])
    assert steps() == 18


def test_rows_past_the_limit_are_a_gap_in_the_report(freeze, warned, monkeypatch):
    monkeypatch.setattr("composer_loopprof.record.writer.MAX_UNWRITTEN_ROWS", 20)
    fit(Profiler(folder="run", trace_streams=[]), 200, at={1: freeze, 150: freeze.thaw})
    lost = [int(line.split("a gap of ")[1].split()[0]) for line in report()["damage"]]
    assert lost and sum(lost) + steps() == 200


def test_a_store_that_stops_answering_does_not_hold_up_the_end(warned, monkeypatch):
    thawed = threading.Event()

    class Frozen(MemoryFileSystem):
        protocol = "frozen"

        def put_file(self, *args, **kwargs):
            thawed.wait()

    fsspec.register_implementation("frozen", Frozen, clobber=True)
    monkeypatch.setattr("composer_loopprof.record.call_end.FILES_TIMEOUT_S", 3)
    fit(Profiler(folder="frozen://run", trace_streams=[]))
    thawed.set()
    assert len(warned) == 1 and "takes too long" in warned[0]
    assert steps(re.search(r"kept in (\S+)", warned[0])[1]) == 9


def test_a_folder_in_the_jobs_own_memory(warned):
    fit(Profiler(folder="memory://run", trace_streams=[]))
    assert steps("memory://run") == 9 and not warned


def test_the_jobs_own_asynchronous_store_needs_no_shared_loop_and_no_thread_pool(monkeypatch, tmp_path):
    """The loop would hang a forked worker, and Python closes the pools before the exit's last upload."""
    stored = {}

    class Own(AsyncFileSystem):
        protocol = "own"

        async def _put_file(self, local, remote):
            await asyncio.get_running_loop().getaddrinfo("localhost", 80)
            stored[remote] = Path(local).read_text()

    fsspec.register_implementation("own", Own, clobber=True)
    monkeypatch.setattr("fsspec.asyn.loop", [None])
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    Path("file").write_text("content")
    RemoteFolder("own://bucket", tmp_path).upload(tmp_path / "file")
    assert stored == {"bucket/file": "content"} and fsspec.asyn.loop == [None]


def test_traces_leave_a_reserve_on_a_nearly_full_disk(warned, monkeypatch):
    usage = shutil.disk_usage

    def nearly_full(path):
        is_run = Path(path).is_relative_to(Path.cwd())
        return usage(path)._replace(total=10**12, free=files.RESERVED_BYTES) if is_run else usage(path)

    monkeypatch.setattr(shutil, "disk_usage", nearly_full)
    fit(Profiler(EVERY_THIRD, folder="run"))
    assert len(warned) == 1 and "nearly full" in warned[0] and steps() == 9
    assert not os.listdir("run/loopprof/pending") and not os.listdir(tempfile.gettempdir())


def test_a_mount_without_append_or_rename_gets_whole_files(warned, monkeypatch):
    write_at, replace = frames.write_at, Path.replace

    def refusing(original):
        def method(path, *args):
            if path.is_relative_to(Path.cwd()):
                raise OSError(errno.EPERM, "Operation not permitted")
            return original(path, *args)

        return method

    monkeypatch.setattr(frames, "write_at", refusing(write_at))
    monkeypatch.setattr(Path, "replace", refusing(replace))
    fit(Profiler(EVERY_THIRD, folder="run"))
    assert steps() == 9 and traced_steps("run") == [[1, 2], [4, 5], [7, 8]] and not warned
    assert len(report()["traces"]) == 3


def test_a_mount_without_locks_still_gets_its_traces(monkeypatch):
    from composer_loopprof.traces.helper import _answer
    from composer_loopprof.tracing.helper_process import helper

    def no_locks(*args, **kwargs):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", no_locks)
    monkeypatch.setattr(helper, "ask", _answer)  # in this process, where the locks fail
    fit(Profiler(cyclic_schedule(), folder="run"))
    assert traced_steps("run") == [[1, 2, 3, 4]]
