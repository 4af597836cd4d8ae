"""What happens in a round. All of it follows from the round's seed."""

import random
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

EPOCHS, BATCHES = 2, 18
STEPS = EPOCHS * BATCHES
SCHEDULE = {"wait": 3, "warmup": 1, "active": 2, "repeat": 0}
CYCLES = STEPS // 6

# Each job, with the package that it needs.
JOBS = {"composer": "composer", "transformers": "transformers", "plain": "torch", "two ranks": "torch"}
SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")  # the job's handler of SIGUSR1 raises an ordinary exception
STORAGE_FAULTS = ("io errors", "full", "frozen")


@dataclass(frozen=True)
class Fault:
    """It begins `delay_s` after `step` steps have ended. With no `seconds`, it lasts as long as the job."""

    kind: str
    step: int
    delay_s: float = 0.0
    seconds: float | None = None


@dataclass(frozen=True)
class Plan:
    job: str
    faults: tuple[Fault, ...] = ()
    is_profiled: bool = True

    @property
    def ranks(self):
        return 2 if self.job == "two ranks" else 1

    @property
    def signal(self):
        return next((fault.kind for fault in self.faults if fault.kind in SIGNALS), None)

    def has(self, *kinds):
        return any(fault.kind in kinds for fault in self.faults)

    def delayed(self, seconds):
        return replace(self, faults=tuple(replace(f, delay_s=f.delay_s + seconds) for f in self.faults))

    def __str__(self):
        return f"{self.job}: {', '.join(f'{fault.kind} at {fault.step}' for fault in self.faults)}"


@dataclass(frozen=True)
class Place:
    """The files of one run of a job."""

    root: Path

    @property
    def disk(self):
        """Storage faults strike all that is below this."""
        return self.root / "disk"

    @property
    def run_folder(self):
        return self.disk / "run"

    @property
    def output(self):
        """A named pipe, which takes the job's stderr whatever happens to its storage."""
        return self.root / "output"

    def stdout(self, rank):
        return self.root / f"stdout{rank}"

    def flag(self, kind):
        """The file that exists while a fault of this kind lasts."""
        return self.root / kind


def is_installed(job):
    return find_spec(JOBS[job]) is not None


def draw(seed):
    """Gives the plan of a round: a job, and one to three faults."""
    dice = random.Random(seed)
    job = dice.choice(list(JOBS))
    signal, storage = dice.choice(SIGNALS), dice.choice(STORAGE_FAULTS)
    kinds = dice.sample([signal, storage, "helper kills", "forks"], dice.randint(1, 3))
    # The start and the end of a call are short, and much of the profiler's code runs only there.
    steps = sorted(dice.choices([0, dice.randrange(1, STEPS), STEPS], weights=[1, 4, 1])[0] for _ in kinds)
    kinds.sort(key=lambda kind: kind in SIGNALS)  # last, or the job would not live to see the others
    return Plan(job, tuple(_draw_fault(kind, step, dice) for kind, step in zip(kinds, steps, strict=True)))


def _draw_fault(kind, step, dice):
    delay_s = 10 ** dice.uniform(-4, -0.7 if step == STEPS else -1.7)
    is_for_good = kind == "full" and dice.random() < 0.3
    return Fault(kind, step, delay_s, None if is_for_good else dice.uniform(0.05, 1.5))
