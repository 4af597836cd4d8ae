"""Profiles a job, tries each proposed fix and then the winners together, and looks again."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean

from ..analysis.report import Fix
from ..analysis.trials import (
    CHANGES_THE_LOSS,
    FAILED,
    FASTER,
    LEAST_SPEEDUP,
    LOOKS,
    NO_GAIN,
    Best,
    Gain,
    Measurement,
    TrialRow,
    Tuning,
    gain_of,
    loss_change,
)
from ..text import duration
from ..views.tuning import name_of
from .jobs import Job, Profile, RunFailed
from .proposals import Proposal, lines_for, not_tried, proposals

_MOST_PROFILES = 4
# Each worker loads two batches during start-up, which are not timed.
_STEPS_PER_WORKER = 5


@dataclass(eq=False)
class _Trial:
    """A set of fixes. It alternates with its rival, which is the best set so far."""

    fixes: list[Fix]
    folder: str
    rival: "_Trial | None" = None
    expected_speedup: float | None = None  # over the baseline
    joins_winners: bool = False
    runs: list[Measurement] = field(default_factory=list)
    over_rival: Gain = field(default_factory=Gain)
    is_decided: bool = False
    is_better: bool = False
    rejected_as: str | None = None
    reason: str | None = None

    @property
    def gain(self) -> Gain:
        return self.over_rival.after(self.rival.gain) if self.rival else Gain()

    @property
    def beats_rival(self) -> bool:
        """Fixes that have each been proved only have to measure better together."""
        is_ahead = self.over_rival.speedup >= LEAST_SPEEDUP and len(self.runs) >= LOOKS[1]
        return self.over_rival.is_proved or (self.joins_winners and is_ahead and self.gain.is_proved)


class Search:
    """`result` may be called at any time, as after Ctrl-C. `tell` is given a line before each run."""

    def __init__(self, job: Job, changes_rounding: bool, tell: Callable[[str], None]) -> None:
        self._job, self._changes_rounding, self._tell = job, changes_rounding, tell
        self._baseline = self._best = _Trial([], "baseline")
        self._trials: list[_Trial] = []
        self._profiles: list[Profile] = []
        self._like_runs: list[list[Measurement]] = []
        self._runs_s: list[float] = []

    def run(self) -> None:
        """Raises RunFailed if the job fails as it is, or with the fixes that have won."""
        while True:
            before = self._best
            self._tell(f"profiling a short run{' with ' * bool(before.fixes)}{name_of(before.fixes)}")
            name, first = f"profile-{len(self._profiles) + 1}", next(iter(self._profiles), None)
            self._profiles.append(profile := self._job.profile(name, before.fixes, first))
            if len(self._profiles) == _MOST_PROFILES:
                return
            self._try(self._new(proposals(profile, self._changes_rounding)), profile)
            if self._best is before:
                return

    def _new(self, proposed: list[Proposal]) -> list[Proposal]:
        """A fix that gained nothing may gain once the bottleneck has moved. A rejected one stays so."""
        rejected = [trial.fixes[-1] for trial in self._trials if trial.rejected_as]
        tried = [_as_set(trial.fixes) for trial in self._trials]
        return [
            one
            for one in proposed
            if one.fix not in (*rejected, *self._best.fixes)
            and _as_set(_joined(self._best.fixes, [one.fix])) not in tried
        ]

    def _try(self, proposed: list[Proposal], profile: Profile) -> None:
        start = self._best
        singles = {self._add([one], start): one for one in proposed}
        self._race(list(singles), profile)
        winners = sorted((trial for trial in singles if trial.is_better), key=lambda trial: -trial.gain.value)
        # Of two values for one setting, the better one stays.
        by_setting = {_setting(singles[trial].fix): singles[trial] for trial in reversed(winners)}
        if len(by_setting) > 1:
            self._race([self._add([one for one in proposed if one in by_setting.values()], start)], profile)

    def _add(self, proposed: list[Proposal], start: _Trial) -> _Trial:
        fixes = _joined(start.fixes, [one.fix for one in proposed])
        shares = [one.saves for one in proposed if one.saves is not None]
        is_predicted = len(shares) == len(proposed) and sum(shares) < 1
        expected = start.gain.speedup / (1 - sum(shares)) if is_predicted else None
        trial = _Trial(fixes, f"trial-{len(self._trials) + 1}", self._best, expected, len(proposed) > 1)
        self._trials.append(trial)
        return trial

    def _race(self, trials: list[_Trial], profile: Profile) -> None:
        """Runs the trials and their rival in turns, until each is decided."""
        rival, rivals_runs = self._best, list[Measurement]()
        self._like_runs += [rivals_runs, *(trial.runs for trial in trials)]
        workers = [int(fix["value"]) for one in trials for fix in one.fixes if fix["id"] == "num_workers"]
        steps = max(profile.rank.steps, _STEPS_PER_WORKER * max(workers, default=0))
        # The profile read its files first, so its times do not count. Its losses do.
        more_losses = [profile.rank.losses]
        for rounds in range(1, LOOKS[-1] + 1):
            if not (undecided := [trial for trial in trials if not trial.is_decided]):
                break
            # Every other round goes backwards, so that a drift of the machine hits all alike.
            turns = [rival, *undecided][:: 1 if rounds % 2 else -1]
            later_rounds = next(look for look in LOOKS if look >= rounds) - rounds
            for turn, trial in enumerate(turns):
                self._announce(trial, rounds, len(turns) * (1 + later_rounds) - turn, profile)
                began = time.monotonic()
                try:
                    run = self._job.measure(trial.folder, trial.fixes, rounds, steps, profile)
                except RunFailed as error:
                    if trial is rival:
                        raise
                    trial.is_decided, trial.rejected_as, trial.reason = True, FAILED, str(error)
                    continue
                self._runs_s.append(time.monotonic() - began)
                (rivals_runs if trial is rival else trial.runs).append(run)
                if trial is rival is self._baseline:
                    trial.runs.append(run)
            for trial in undecided:
                if not trial.is_decided:
                    self._judge(trial, rivals_runs, more_losses)
            self._best = max(
                [rival, *(one for one in trials if one.is_better)], key=lambda one: one.gain.value
            )

    def _announce(self, trial: _Trial, rounds: int, runs_left: int, profile: Profile) -> None:
        run_s = sum(self._runs_s) / len(self._runs_s) if self._runs_s else profile.wall_s
        left = duration(math.ceil((runs_left + 1) * run_s))  # with the next profile
        self._tell(f"timing {name_of(trial.fixes) or 'the baseline'}, run {rounds}; about {left} left")

    def _judge(self, trial: _Trial, rivals_runs: list[Measurement], more_losses: list[list[float]]) -> None:
        rounds = len(trial.runs)
        trial.over_rival = gain = gain_of(trial.runs, rivals_runs, self._like_runs, len(self._trials))
        if rounds not in LOOKS:
            return
        usual = [*(run.losses for run in rivals_runs), *more_losses]
        loss = loss_change([run.losses for run in trial.runs], usual)
        if loss and loss.is_certain(rounds):
            trial.is_decided, trial.rejected_as = True, CHANGES_THE_LOSS
            trial.reason = f"its loss is {loss.trial:.4g} where the baseline's is {loss.baseline:.4g}"
        elif trial.beats_rival and (loss is None or loss.is_within_spread):
            trial.is_decided = trial.is_better = True
            trial.reason = None if loss else "no loss was seen, so that is not checked"
        elif gain.is_hopeless(rounds) or rounds == LOOKS[-1]:
            trial.is_decided = True
            if not gain.is_hopeless(rounds):
                trial.reason = "its runs varied too much to tell, and a quieter machine may show a gain"
            elif trial.rival and trial.rival.fixes:
                trial.reason = f"it is not shown to be faster than {name_of(trial.rival.fixes)}"

    def result(self, stopped: str | None = None) -> Tuning:
        runs, best, last = self._baseline.runs, self._best, self._profiles[-1] if self._profiles else None
        step_s = self._profiles[0].stream.step_s if self._profiles else None
        step_s = geometric_mean(run.step_s for run in runs) if runs else step_s
        return Tuning(
            step_s=step_s,
            trials=[
                self._row(one, step_s) for one in self._trials if step_s and (one.runs or one.is_decided)
            ],
            best=Best(fixes=best.fixes, speedup=best.gain.speedup, lines=lines_for(best.fixes, last))
            if best.fixes and last
            else None,
            not_tried=list(not_tried(last, self._changes_rounding)) if last else [],
            stopped=stopped,
            folder=str(self._job.folder / f"profile-{max(1, len(self._profiles))}"),
        )

    def _row(self, trial: _Trial, step_s: float) -> TrialRow:
        gain, expected = trial.gain, trial.expected_speedup
        is_timed = trial.rejected_as != FAILED and trial.over_rival != Gain()
        is_faster = trial.is_decided and not trial.rejected_as and (trial.is_better or gain.is_proved)
        start_up_s = pays_off = None
        if is_timed:  # by the longest, since later runs find the compiler's cache filled
            longest_s = [max(run.start_up_s for run in one.runs) for one in (trial, self._baseline)]
            start_up_s = max(0.0, longest_s[0] - longest_s[1])
            pays_off = max(1, math.ceil(start_up_s / (step_s - step_s / gain.speedup))) if is_faster else None
        return TrialRow(
            fixes=trial.fixes,
            step_s=step_s / gain.speedup if is_timed else None,
            speedup=gain.speedup if is_timed else None,
            interval=gain.interval if is_timed else None,
            expected_step_s=step_s / expected if expected else None,
            verdict=trial.rejected_as or (FASTER if is_faster else NO_GAIN),
            reason=trial.reason if trial.is_decided else "it was stopped before it was decided",
            runs=len(trial.runs),
            start_up_s=start_up_s,
            pays_off_at_step=pays_off,
        )


def _setting(fix: Fix) -> str:
    """Names what a fix sets. Several debug modes can be turned off at once."""
    return str(fix["value"]) if fix["id"] == "turn_off" else fix["id"]


def _joined(fixes: list[Fix], more: list[Fix]) -> list[Fix]:
    return [fix for fix in fixes if _setting(fix) not in map(_setting, more)] + more


def _as_set(fixes: Iterable[Fix]) -> set[tuple[str, object]]:
    return {(fix["id"], fix["value"]) for fix in fixes}
