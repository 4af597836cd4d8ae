"""Plants each cause in a real Composer run, at three sizes, and checks the first finding."""

import contextlib
import gc
import sys
import tempfile
import time
from itertools import count

from composer import Callback
from torch.utils.data import DataLoader

from composer_loopprof import Profiler, demo, load
from tests.support.composer_job import At, Samples, loader, nothing, trainer

from .measure import show

SIZES_S = (0.01, 0.025, 0.05)
ROUNDS = 2
HEALTHY_RUNS = 20


class Delays:
    """Adds up what was really planted: a sleep can take longer than asked."""

    def __init__(self, wait=time.sleep, now=time.perf_counter):
        self.total_s, self.wait, self._now = 0.0, wait, now

    def __call__(self, seconds):
        self.doing(lambda: self.wait(seconds))

    def doing(self, work):
        self.start()
        work()
        self.stop()

    def start(self):
        self._began = self._now()

    def stop(self):
        self.total_s += self._now() - self._began

    def at(self, wanted, seconds):
        return lambda place: self(seconds) if place == wanted else None


class Upload(At):
    pass


class LargeState(Callback):
    def __init__(self, save):
        self._save = save

    def state_dict(self):
        self._save()
        return {}


class SlowToStart(Samples):
    def __init__(self, length, start):
        super().__init__(length)
        self._start = start

    def __getitem__(self, index):
        if index == 0:
            self._start()
        return super().__getitem__(index)


# Each is named after its kind, and gives the subject to expect and the job's arguments.


def input_bound(delay, size):
    return "data", {"on": delay.at("data", size)}


def epoch_start_stall(delay, size):
    samples = SlowToStart(10, lambda: delay(5 * size))
    return "data", {"train_dataloader": DataLoader(samples), "max_duration": "5ep", "spin_dataloaders": False}


def slow_callback(delay, size):
    return "Upload", {"callbacks": [Upload("batch_end", lambda state: delay(size))]}


def slow_checkpoint(delay, size):
    saving = {"save_folder": "checkpoints", "save_interval": "10ba", "save_overwrite": True}
    return "checkpoint", {"callbacks": [LargeState(lambda: delay(20 * size))], **saving}


def slow_eval(delay, size):
    # All of an evaluation is at stake, so its own work counts along with the delay.
    callbacks = [
        At("eval_start", lambda state: delay.start()),
        At(
            "eval_start",
            lambda state: setattr(state.model, "on", lambda at: delay.wait(size * (at == "forward"))),
        ),
        At("eval_end", lambda state: setattr(state.model, "on", nothing)),
        At("eval_end", lambda state: delay.stop()),
    ]
    return "eval", {"eval_dataloader": loader(15), "eval_interval": "10ba", "callbacks": callbacks}


def stalls(delay, size):
    # The first comes after a fifth of the 40 steps. Before that, noise could join it to the start-up.
    upload = Upload("batch_end", lambda state: int(state.timestamp.batch) % 10 == 9 and delay(5 * size))
    return "Upload at batch_end", {"callbacks": [upload]}


def slowdown(delay, size):
    steps = count()
    return "forward", {"on": lambda place: delay(size * next(steps) / 20) if place == "forward" else None}


def gc_pauses(delay, size):
    # A full collection goes through all that torch and Composer have imported.
    every = round(0.1 / size) + 2
    tidy = At("batch_end", lambda state: int(state.timestamp.batch) % every == 0 and delay.doing(gc.collect))
    return "garbage collection", {"callbacks": [tidy]}


def memory_growth(delay, size):
    kept = []

    def leak(place):
        if place == "forward":
            kept.append(b"x" * int(3e6 + size * 1e8))
            time.sleep(0.07)  # memory is sampled once a second

    return "process memory", {"on": leak, "batches": 100}


CAUSES = (
    input_bound,
    epoch_start_stall,
    slow_callback,
    slow_checkpoint,
    slow_eval,
    stalls,
    slowdown,
    gc_pauses,
    memory_growth,
)
# Their sleep only stands for a model's work. With stack samples it is rightly named first, as a slow line.
NOT_SAMPLED = (slow_eval, memory_growth)


def healthy(number):
    """Tiny jobs and a small transformer, with and without epochs, workers, evaluation and progress bars."""
    text = demo.SourceText(320)
    return [
        lambda: {},
        lambda: {"batches": 400, "progress_bar": True},
        lambda: {"batches": 20, "max_duration": "3ep", "eval_dataloader": loader(10)},
        lambda: {
            "train_dataloader": loader(60, num_workers=1, persistent_workers=True),
            "max_duration": "2ep",
        },
        lambda: {"model": demo.SmallLanguageModel(), "train_dataloader": demo.loader(text, 8)},
    ][number % 5]()


def findings_of(arguments, sample_stacks=True):
    """Of a job of 40 steps with the default schedule, unless the arguments say otherwise."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output", "w") as output:
        if "save_folder" in arguments:
            arguments = {**arguments, "save_folder": f"{folder}/checkpoints"}
        profiler = Profiler(folder=folder, sample_stacks=sample_stacks)
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            job = trainer(profiler, **{"batches": 40, **arguments})
            job.fit()
            job.close()
        return load(folder).to_dict()["findings"]


def _outcome(cause, size):
    """Whether the first finding is right, whether it is the only one, and the error of its seconds."""
    delay = Delays()
    subject, arguments = cause(delay, size)
    found = findings_of(arguments, sample_stacks=cause not in NOT_SAMPLED)
    is_right = bool(found) and (found[0]["kind"], found[0]["subject"]) == (cause.__name__, subject)
    error = abs(found[0]["seconds"] / delay.total_s - 1) if is_right and delay.total_s else None
    if not is_right or len(found) > 1 or (error or 0) > 0.25:
        print(f"{cause.__name__} at {size} s, {delay.total_s:.2f} s planted: {found}", file=sys.stderr)
    return is_right, len(found) == 1, error


def main():
    rows, outcomes = [], []
    for cause in CAUSES:
        results = [_outcome(cause, size) for size in SIZES_S for _ in range(ROUNDS)]
        errors = [error for _, _, error in results if error is not None]
        result = f"first in {sum(is_right for is_right, _, _ in results)} of {len(results)}"
        result += f"; seconds off by up to {max(errors):.0%}" if errors else ""
        rows.append((f"`{cause.__name__}`", result, "", None))
        outcomes += results
    alarms = [found for number in range(HEALTHY_RUNS) if (found := findings_of(healthy(number)))]
    for found in alarms:
        print(f"false alarm: {found}", file=sys.stderr)
    runs = len(outcomes)
    right = sum(is_right and (error or 0) <= 0.25 for is_right, _, error in outcomes)
    alone = sum(is_right and is_alone for is_right, is_alone, _ in outcomes)
    show(
        [
            *rows,
            ("first finding right, seconds within 25%", f"{right} of {runs}", "95%", right >= 0.95 * runs),
            ("and no other finding", f"{alone} of {runs}", "", None),
            ("healthy runs with a finding", f"{len(alarms)} of {HEALTHY_RUNS}", "none", not alarms),
        ]
    )


if __name__ == "__main__":
    main()
