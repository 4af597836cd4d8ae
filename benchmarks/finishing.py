"""Finishing a large trace: a real export, through the real helper process."""

import contextlib
import io
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.traces.pending import PendingFiles, Reply, Request
from composer_loopprof.tracing.helper_process import helper

from .measure import show

STEPS = 450  # about 250 MB


def exported_job(folder, steps):
    """A cycle as the training process leaves it, before it is finished."""
    model = torch.nn.TransformerEncoderLayer(16, 2, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    profiler = Profiler(cyclic_schedule(warmup=0, active=steps), folder=folder)
    profiler.attach(model, optimizer=optimizer)
    unsaved = mock.patch("composer_loopprof.tracing.saver.Saver._ask_helper", return_value=Reply())
    with unsaved, contextlib.redirect_stderr(io.StringIO()), profiler:
        for batch in profiler.iterate([torch.ones(4, 2, 16)] * steps):
            model(batch).sum().backward()
            optimizer.step()
    return PendingFiles(next(Path(folder).rglob("*.job")))


def finish(files):
    """Returns the seconds that the helper takes, and its peak memory."""
    helper.ask(Request(str(files.job.with_name("none.job"))))  # so that its start-up is not counted
    began = time.perf_counter()
    assert helper.ask(Request(str(files.job))).paths
    seconds = time.perf_counter() - began
    status = Path(f"/proc/{helper.start().pid}/status").read_text()
    helper.stop()
    return seconds, 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main():
    with tempfile.TemporaryDirectory() as folder:
        files = exported_job(folder, STEPS)
        size = files.export.stat().st_size
        seconds, peak = finish(files)
    show(
        [
            (f"finishing a {size / 1e6:.0f} MB trace", f"{seconds:.1f} s", "", None),
            ("the helper's peak memory", f"{peak / size:.1f}x the file", "under 4x", peak < 4 * size),
        ]
    )


if __name__ == "__main__":
    main()
