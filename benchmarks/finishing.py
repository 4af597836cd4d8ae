"""Finishing a large trace: a real export, through the real helper process."""

import contextlib
import io
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.traces.pending import PendingFiles, Reply, Request
from composer_loopprof.tracing.helper_process import Helper

from .measure import interleaved, show

STEPS_FOR_25_MB = 45


def exported_job(folder, steps):
    """A cycle as the training process leaves it, before it is finished."""
    model = torch.nn.TransformerEncoderLayer(16, 2, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    profiler = Profiler(cyclic_schedule(warmup=0, active=steps), folder=folder)
    profiler.attach(model, optimizer=optimizer)
    unsaved = mock.patch("composer_loopprof.tracing.saver.Saver._ask_helper", return_value=Reply())
    with unsaved, contextlib.redirect_stdout(io.StringIO()), profiler:
        for batch in profiler.iterate([torch.ones(4, 2, 16)] * steps):
            model(batch).sum().backward()
            optimizer.step()
    return PendingFiles(next(Path(folder).rglob("*.job")))


def finish(files, peaks):
    copy = PendingFiles(files.job.with_stem(files.job.stem + "0"))
    shutil.copy(files.job, copy.job)
    shutil.copy(files.export, copy.export)
    helper = Helper()
    helper.ask(Request(str(files.job.with_name("none.job"))))  # so that its start-up is not counted
    began = time.perf_counter()
    [path] = helper.ask(Request(str(copy.job))).paths
    seconds = time.perf_counter() - began
    status = Path(f"/proc/{helper.start().pid}/status").read_text()
    peaks.append(1024 * int(status.partition("VmHWM:")[2].split()[0]))
    helper.stop()
    Path(path).unlink()
    return seconds


def main():
    with tempfile.TemporaryDirectory() as folder:
        jobs = {scale: exported_job(f"{folder}/{scale}", scale * STEPS_FOR_25_MB) for scale in (1, 10)}
        small, large = (files.export.stat().st_size for files in jobs.values())
        peaks = []
        times = interleaved(
            {scale: lambda files=files: finish(files, peaks) for scale, files in jobs.items()}, 3
        )
    per_byte = times.paired(lambda one: (one[10] / large) / (one[1] / small))
    memory = max(peaks) / large
    sizes = f"{large / 1e6:.0f} MB trace against {small / 1e6:.0f} MB"
    show(
        [
            (
                f"finishing a {sizes}",
                f"{times[10]:.1f} s, {per_byte:.2f|x a byte}",
                "1.3x",
                per_byte.at_most(1.3),
            ),
            ("the helper's peak memory", f"{memory:.1f}x the file", "under 4x", memory < 4),
        ]
    )


if __name__ == "__main__":
    main()
