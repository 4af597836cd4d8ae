"""Real gloo jobs that hang. Their clocks run ten times as fast, so the usual thresholds pass in a second."""

import ctypes
import gc
import inspect
import json
import os
import queue
import re
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from composer_loopprof import Profiler, load
from composer_loopprof.faults import Faults
from composer_loopprof.record import clock
from composer_loopprof.record.collectors import HeartbeatWriter
from composer_loopprof.record.hangs import alarm, standstill
from composer_loopprof.record.sampling import workers
from composer_loopprof.store.live import Heartbeat
from tests.support import forked
from tests.support.processes import wait_for

SPEED = 10


def hurried():
    clock.now = lambda: SPEED * time.perf_counter_ns()
    standstill.time = SimpleNamespace(monotonic=lambda: SPEED * time.monotonic(), process_time=lambda: 0)
    HeartbeatWriter.interval_s, workers.WHEREABOUTS_EVERY_S, alarm.LOG_AFTER_S = 0.1, 0.5, 15
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    return Profiler(torch_prof=False, folder="run", quiet=True)


def read_from_a_dead_mount():
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def line_in(function):
    return f"test_hangs.py:{inspect.getsourcelines(function)[1] + 1}"


def batches(count, fault=None):
    for number in range(count):
        if fault and number == 3:
            wait_for(lambda: list(Path("run").rglob(f"rank{dist.get_rank():05d}*.heartbeat")))
            fault()
        yield torch.ones(2, 4)


def data_parallel(fault=None, last_ranks_batches=10):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    with hurried() as profiler:
        for batch in profiler.iterate(batches(last_ranks_batches, fault) if is_last else batches(10)):
            model(batch).sum().backward()
    time.sleep(600)


@pytest.fixture
def status(loopprof):
    def once_it_says(words):
        def said():
            text = loopprof("status", "run")[1]
            return re.search(words, " ".join(text.split())) and text

        try:
            text = wait_for(said, 60)
        except AssertionError:
            pytest.fail(loopprof("status", "run")[1] + Path("log").read_text())
        return json.loads(loopprof("status", "run", "--format", "json")[1]), text

    return once_it_says


def hang(collective, group, *missing):
    return {"collective": collective, "group": group, "missing_ranks": list(missing)}


def test_a_rank_in_its_loader_is_named_in_the_status_the_log_and_the_report_of_the_killed_job(status):
    line = line_in(read_from_a_dead_mount)
    with forked.started(data_parallel, read_from_a_dead_mount, world_size=3) as ranks:
        data, text = status(
            r"The job hangs. Ranks 0-1 wait in all_reduce \d+ of group default_pg. "
            f"Rank 2 has not entered it, and is at {line}."
        )
        wait_for(lambda: "loopprof status run" in Path("log").read_text())
        for rank in ranks:  # or the first to die would make the others fail
            os.kill(rank.pid, signal.SIGSTOP)
    assert data["hang"] == hang("all_reduce", "default_pg", 2) and "in read_from_a_dead_mount" in text
    [logged] = re.findall("loopprof: the job has been stuck.*", Path("log").read_text())
    assert line in logged
    status("The job hung, and has ended. .* Rank 2 had not entered it")
    report = load("run").to_dict()
    first = report["findings"][0]
    assert report["hang"] == data["hang"] and (first["kind"], first["rank"]) == ("hang", 2)
    assert f"was at {line}" in first["evidence"] and first["where"]["function"] == "read_from_a_dead_mount"


def test_uneven_batches(status):
    with forked.started(data_parallel, None, 4, world_size=2):
        data, _ = status("hangs.* Rank 1 has not entered it, and has ended its loop")
    assert data["hang"] == hang("all_reduce", "default_pg", 1)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_whose_peer_fails_at_once(status):
    with forked.started(data_parallel, die, world_size=2) as ranks:
        assert forked.exit_codes(ranks) == [1, -signal.SIGKILL]
    data, _ = status("job has ended. Rank 0 waited in all_reduce.* Rank 1 has not entered it, and has died")
    assert data["hang"] == load("run").to_dict()["hang"] == hang("all_reduce", "default_pg", 1)


def test_a_held_gil(status, monkeypatch):
    monkeypatch.setattr("composer_loopprof.analysis.status.SILENT_AFTER_S", 1)
    monkeypatch.setattr("composer_loopprof.analysis.hangs._LEFT_BEHIND_S", 1)
    with forked.started(data_parallel, hold_the_gil, world_size=2) as ranks:
        data, _ = status(
            "hangs.* Rank 1 has not entered it, and sends no heartbeat: the process holds the GIL"
        )
        spy = Path(sys.executable).with_name("py-spy")
        can_spy = (
            spy.exists() and os.system(f"{spy} dump --nonblocking --pid {ranks[1].pid} > spied 2>&1") == 0
        )
        if can_spy:
            status(f"It is at {line_in(hold_the_gil)}")
    assert data["hang"] == hang("all_reduce", "default_pg", 1)


def skips_a_collective():
    with hurried() as profiler:
        for step in profiler.iterate(range(10)):
            if (dist.get_rank(), step) != (0, 3):
                dist.all_reduce(torch.ones(4))
            dist.barrier()


def test_a_skipped_collective(status):
    line = inspect.getsourcelines(skips_a_collective)[1] + 5
    with forked.started(skips_a_collective, world_size=2):
        data, _ = status(
            f"hangs. Rank 1 waits in all_reduce 7 of group default_pg, called at test_hangs.py:{line - 1}. "
            f"Rank 0 has entered barrier (7 )?of group default_pg instead, at test_hangs.py:{line}"
        )
    assert data["hang"] == hang("all_reduce", "default_pg", 0)


def two_groups():
    rank = dist.get_rank()
    groups = [
        (pair, dist.new_group(pair, group_desc=name)) for name, pair in (("tp", [1, 2]), ("dp", [0, 1]))
    ]
    with hurried() as profiler:
        for batch in profiler.iterate(batches(10, read_from_a_dead_mount if rank == 2 else None)):
            for group in (group for pair, group in groups if rank in pair):
                dist.all_reduce(batch, group=group)


def test_waits_are_followed_through_two_groups(status):
    with forked.started(two_groups, world_size=3):
        data, _ = status(
            "hangs. Rank 1 waits in all_reduce 4 of group tp. Rank 2 has not entered it, and is at "
            f"{line_in(read_from_a_dead_mount)}. Rank 0 is held up in turn."
        )
    assert data["hang"] == hang("all_reduce", "tp", 2)


def pipeline(fault):
    from torch.distributed import pipelining

    class Stage(torch.nn.Linear):
        def forward(self, batch):
            time.sleep(0.03 * dist.get_rank())
            return super().forward(batch)

    rank = dist.get_rank()
    stage = pipelining.PipelineStage(Stage(4, 4), rank, 2, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=torch.nn.MSELoss())
    with hurried() as profiler:
        for batch in profiler.iterate(batches(8, fault if rank == 0 else None)):
            with profiler.marker("loss"):
                schedule.step(batch) if rank == 0 else schedule.step(target=batch)
            time.sleep(0.05 * rank)


def test_a_pipelines_stage_is_waited_for(status):
    with forked.started(pipeline, read_from_a_dead_mount, world_size=2):
        data, _ = status(
            f"hangs. Rank 1 waits in a .*recv.* Rank 0 .* is at {line_in(read_from_a_dead_mount)}"
        )
    assert data["hang"]["missing_ranks"] == [0]


def test_a_pipelines_stages_are_not_stragglers():
    forked.run(pipeline, None, world_size=2)
    report = load("run").to_dict()
    assert "straggler" not in [finding["kind"] for finding in report["findings"]]
    assert any("stages of a pipeline" in sentence for sentence in report["not_checked"])


def evaluate():
    while not Path("go on").exists():
        time.sleep(0.2)


def one_rank_works_alone():
    with hurried() as profiler:
        for step in profiler.iterate(range(5)):
            if (dist.get_rank(), step) == (0, 3):
                evaluate()
            dist.barrier()


def test_a_long_evaluation_on_one_rank_is_a_wait_and_no_hang(status):
    with forked.started(one_rank_works_alone, world_size=2) as ranks:
        data, text = status(r"Rank 1 waits in barrier 4 .* is in an evaluation at .* other +[2-9]\d(\.\d)? s")
        assert data["hang"] is None and "hangs." not in text.replace("test_hangs.", "")
        Path("go on").touch()
        assert forked.exit_codes(ranks) == [0, 0]
    report = load("run").to_dict()
    assert report["hang"] is None and "hang" not in [finding["kind"] for finding in report["findings"]]
    assert "stuck" not in Path("log").read_text()


class Rows:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 6:
            self.fault()
        return torch.ones(4)


def loads(fault):
    with hurried() as profiler:
        for _ in profiler.iterate(DataLoader(Rows(fault), num_workers=2, multiprocessing_context="fork")):
            pass


def test_a_loop_that_waits_for_its_loader_shows_the_workers(status):
    with forked.started(loads, read_from_a_dead_mount) as [job]:
        data, text = status(
            f"hangs. The loop is waiting for a loader's worker at {line_in(read_from_a_dead_mount)}"
            ".* Its worker 1 has nothing to do"
        )
        os.kill(job.pid, signal.SIGINT)
        forked.exit_codes([job])
    assert data["hang"] == hang(None, None) and "in read_from_a_dead_mount" in text
    assert load("run").to_dict()["findings"][0]["kind"] == "hang"


def leave():
    os._exit(3)


def test_a_dead_workers_exit_code(status):
    with forked.started(loads, leave) as job:
        assert forked.exit_codes(job) == [1]
    data, _ = status(r"Its worker (0|with pid \d+) has ended with exit code 3")
    assert data["hang"] is None


def waits_for_a_queue():
    threading.Thread(target=read_from_a_dead_mount, name="prefetch", daemon=True).start()
    with hurried() as profiler:
        for _ in profiler.iterate(range(5)):
            with suppress(queue.Empty):
                queue.Queue().get(timeout=600)


def test_a_loop_that_waits_for_a_queue_shows_the_other_threads(status):
    with forked.started(waits_for_a_queue):
        data, _ = status(f"Its thread prefetch, innermost call last: .*{line_in(read_from_a_dead_mount)}")
    assert [thread["name"] for thread in data["ranks"][0]["threads"]] == ["thread prefetch"]


def test_a_look_at_a_slow_step_keeps_none_of_its_tensors():
    watch, beat = standstill.StandstillWatch(Faults()), Heartbeat(state="running")

    def forward(activation):
        for _ in range(2):  # the second look finds a standstill
            heartbeat = threading.Thread(target=watch.look, args=(beat, threading.get_ident(), "span", 0))
            heartbeat.start()
            heartbeat.join()
        return weakref.ref(activation)

    gc.disable()
    try:
        activation = forward(torch.ones(1))
        assert beat.stack and activation() is None
    finally:
        gc.enable()
