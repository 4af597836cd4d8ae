"""Lightning's loggers and Transformers' `report_to` get each pass's timings and throughput."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from .jobs import lightning, transformers


def scalars():
    found = {}
    for path in sorted(Path().rglob("events.out.tfevents.*")):
        events = EventAccumulator(str(path)).Reload()
        for tag in events.Tags()["scalars"]:
            found.setdefault(tag, []).extend((event.step, event.value) for event in events.Scalars(tag))
    return found


def each_epoch(value):
    return [(6, pytest.approx(value, rel=0.05)), (12, pytest.approx(value, rel=0.05))]


def test_lightning(profiler, plant):
    job = lightning.Job(plant(data=100, eval_data=300), logger=[CSVLogger("csv"), TensorBoardLogger("board")])
    profiler.attach(job.host)
    job.run()
    board = scalars()
    assert board["loopprof/train/data_s"] == each_epoch(600)
    assert board["loopprof/train/samples_per_s"] == each_epoch(1 / 100)
    assert [value for _, value in board["loopprof/val/wall_s"]] == pytest.approx([600, 600], rel=0.05)
    with open("csv/lightning_logs/version_0/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["loopprof/train/data_s"]]
    assert [(int(row["step"]), float(row["loopprof/train/data_s"])) for row in rows] == each_epoch(600)
    assert not job.host.callback_metrics and not job.host.logged_metrics


def test_transformers(profiler, plant):
    def history(job):
        job.run()
        logs = job.host.state.log_history
        return [(sorted(log), log.get("eval_loss"), log.get("train_loss")) for log in logs]

    torch.manual_seed(0)
    alone = history(transformers.Job(plant()))
    torch.manual_seed(0)
    job = transformers.Job(plant(data=100, eval_data=300), report_to=["tensorboard"])
    profiler.attach(job.host)
    assert history(job) == alone
    board = scalars()  # Transformers puts `train/` before every name that it does not know
    assert board["train/loopprof/train/data_s"] == each_epoch(600)
    assert board["train/loopprof/train/samples_per_s"] == each_epoch(1 / 100)
    assert board["train/loopprof/eval/wall_s"] == each_epoch(600)
