"""The time that a profiler adds to a step that it does not trace."""

from statistics import fmean

import composer.profiler
import torch

from composer_loopprof import Profiler, cyclic_schedule

from .jobs import DEVICE, step_seconds, tiny_job
from .measure import interleaved, show

STEPS, ROUNDS = 1200, 9  # a round is long enough to include the record's writer


class DoesNothing:
    remote_filenames = ()

    def bind_to_state(self, state):
        pass

    def marker(self, name, actions=(), categories=()):
        return self

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass

    start = finish = __enter__


def composers(folder):
    schedule = composer.profiler.cyclic_schedule(skip_first=10**9)
    handler = composer.profiler.JSONTraceHandler(f"{folder}/json")
    return composer.profiler.Profiler(schedule, [handler], torch_prof_folder=f"{folder}/torch")


def main():
    profilers = {
        "none": lambda folder: None,
        "floor": lambda folder: DoesNothing(),
        "ours": lambda folder: Profiler(cyclic_schedule(skip_first=10**9), folder=folder),
        "theirs": composers,
    }
    times = interleaved(
        {
            name: lambda make=make: fmean(step_seconds(tiny_job(STEPS), make)[20:])
            for name, make in profilers.items()
        },
        ROUNDS,
    )
    added = {name: 1000 * (time - times["none"]) for name, time in times.items()}
    ratio = added["theirs"] / max(added["ours"], 0.001)
    device = torch.cuda.get_device_name() if DEVICE == "gpu" else "CPU"
    show(
        [
            (f"untraced step on {device}, no profiler", f"{1000 * times['none']:.2f} ms", "", None),
            ("added by a profiler object that does nothing", f"{added['floor']:.2f} ms", "", None),
            ("added by Composer's profiler", f"{added['theirs']:.2f} ms", "", None),
            ("added by ours", f"{added['ours']:.2f} ms, {ratio:.1f}x less", "5x less", ratio >= 5),
        ]
    )


if __name__ == "__main__":
    main()
