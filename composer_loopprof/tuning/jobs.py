"""Runs the user's job for `tune`: once to find what to fix, and again and again to time it."""

import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..analysis.report import Fix, Report
from ..analysis.streams import Stream
from ..analysis.trials import Measurement
from ..auto.short.plan import Plan, RankState, Trial
from ..masking import masked_text
from ..summary import analyse
from ..text import counted, duration
from .short_run import ShortRun

LEAST_STEPS = 8
# A trial hangs if it takes this many times as long as the profile did, and some seconds more.
_SLOWEST, _SPARE_S, _COMPILE_S = 3, 20.0, 900.0
_LOADER_FIXES = ("num_workers", "persistent_workers", "pin_memory")
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
_TAIL_BYTES = 20_000


class RunFailed(Exception):
    """Its message is a clause, such as "it exited with status 1"."""


@dataclass(frozen=True)
class Profile:
    report: Report
    stream: Stream  # the one that trains
    rank: RankState
    wall_s: float


class Job:
    """Each `name` is a run folder inside `folder`, which also gets the output of its latest run."""

    def __init__(
        self, command: list[str], environment: Callable[[str], dict[str, str]], folder: Path, logs: str
    ) -> None:
        self._command, self._environment, self.folder, self._logs = command, environment, folder, logs

    def profile(self, name: str, fixes: list[Fix], like: Profile | None = None) -> Profile:
        """Runs for as long as the findings need, and traces the last steps."""
        return self._run(name, fixes, 0, None, _limit_s(like, fixes, 1) if like else float("inf"))

    def measure(self, name: str, fixes: list[Fix], variant: int, steps: int, like: Profile) -> Measurement:
        run = self._run(name, fixes, variant, steps, _limit_s(like, fixes, steps / like.rank.steps))
        loader = run.stream.loader
        for fix in fixes:
            if fix["id"] in _LOADER_FIXES and loader.get(fix["id"], fix["value"]) != fix["value"]:
                raise RunFailed(f"its loader cannot be given {fix['id']}={fix['value']} without an edit")
        if run.rank.steps < min(steps, like.rank.steps):
            raise RunFailed(f"it ended after {counted(run.rank.steps, 'step')}")
        prefetched = loader.get("num_workers", 0) * loader.get("prefetch_factor", 0)
        return Measurement.of(run.stream, run.rank.losses, prefetched)

    def _run(self, name: str, fixes: list[Fix], variant: int, steps: int | None, limit_s: float) -> Profile:
        folder, began = self.folder / name, time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        location, log = str(folder.absolute()), folder / "output.txt"
        plan = Plan(steps, steps is None, Trial(location, fixes, variant), logs=self._logs)
        with log.open("wb") as output:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            # In a session of its own, Ctrl-C reaches only us.
            with ShortRun(
                self._command, self._environment(location), plan, start_new_session=True, **pipes
            ) as run:
                status, ranks = run.wait(limit_s), run.ranks()
        if status is None:
            raise RunFailed(f"it had not ended after {duration(limit_s)}, and was stopped (see {log})")
        if status:
            raise RunFailed(f"{_last_error(log) or f'it exited with status {status}'} (see {log})")
        if (taken := ranks[0].steps if ranks else 0) < LEAST_STEPS:
            steps_text = counted(taken, "step")
            raise RunFailed(f"it took {steps_text} of training, and {LEAST_STEPS} are needed (see {log})")
        wall_s = time.monotonic() - began
        try:
            analysis = analyse(location, None, None)
            stream = max((one for one in analysis.streams if one.trains), key=lambda one: one.step_count)
        except (ValueError, OSError) as error:
            raise RunFailed(f"its record cannot be read: {error}") from None
        return Profile(analysis.report, stream, ranks[0], wall_s)


def _limit_s(like: Profile, fixes: list[Fix], longer: float) -> float:
    compiles = any(fix["id"] == "compile" for fix in fixes)
    return _SLOWEST * like.wall_s * max(1, longer) + _SPARE_S + _COMPILE_S * compiles


def _last_error(log: Path) -> str | None:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        errors = _ERROR.findall(file.read().decode(errors="replace"))
    # A launcher's own error says only that a rank has failed.
    errors = [error for error in errors if "ChildFailedError" not in error]
    return masked_text(errors[-1])[:200].rstrip(". ") if errors else None
