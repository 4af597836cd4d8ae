"""The search and its verdicts, on jobs whose runs are drawn from known speeds, noise and losses."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from composer_loopprof.analysis.trials import Measurement, student_limit
from composer_loopprof.tuning.jobs import RunFailed
from composer_loopprof.tuning.proposals import proposals
from composer_loopprof.tuning.search import Search
from composer_loopprof.views.json import render_json
from composer_loopprof.views.tuning import render_tuning

WORKERS, FUSED = {"id": "num_workers", "value": 4}, {"id": "fused_optimizer", "value": True}
FREEZE, COMPILE = {"id": "gc_freeze", "value": True}, {"id": "compile", "value": "default"}
PINNED = {"id": "pin_memory", "value": True}


class DrawnJob:
    """`found(fixes)` gives the fixes that a profile proposes, and `step_s(fixes)` the true step."""

    folder = Path("tuned")

    def __init__(self, found, step_s, noise=0.02, drift=0.0, loss=lambda fixes: 1, seed=0, trainer="plain"):
        self.found, self.step_s, self.noise, self.drift, self.loss = found, step_s, noise, drift, loss
        self.chance, self.trainer, self.runs = np.random.default_rng(seed), trainer, []

    def losses(self, fixes):
        curve = np.linspace(2, 1, 30) * self.chance.normal(1, 0.03) + self.chance.normal(0, 0.05, 30)
        return list(self.loss(fixes) * curve)

    def profile(self, name, fixes, like=None):
        step_s = self.step_s(fixes)
        row = {"kind": "", "stream": "train", "evidence": "It is slow.", "advice": "Edit it."}
        findings = [{**row, "fix": fix, "expected_step_s": 0.75 * step_s} for fix in self.found(fixes)]
        stream = SimpleNamespace(name="train", step_s=step_s, steady_phases={}, loader={}, cores=8)
        stream.trainer, stream.record = self.trainer, SimpleNamespace(header=SimpleNamespace(machine={}))
        rank = SimpleNamespace(steps=30, losses=self.losses(fixes))
        report = {"findings": findings, "streams": {"train": {}}}
        return SimpleNamespace(report=report, stream=stream, rank=rank, wall_s=5.0)

    def measure(self, name, fixes, variant, steps, like):
        self.runs.append(name)
        luck = np.exp(self.chance.normal(self.drift * len(self.runs), self.noise))
        start_up_s = 20.0 if COMPILE in fixes else 1.0
        return Measurement(float(self.step_s(fixes) * luck), 0.0, start_up_s, self.losses(fixes))


def tune(job, changes_rounding=False):
    search = Search(job, changes_rounding, lambda line: None)
    search.run()
    render_json(result := search.result())
    return result


def verdicts(result):
    return [(trial["fixes"], trial["verdict"]) for trial in result["trials"]]


def test_each_fix_then_the_winners_together_then_what_they_uncover():
    def step_s(fixes):
        hidden = 0.03 * (FREEZE not in fixes)
        return 0.03 + max(0.1 * (WORKERS not in fixes), hidden) + 0.06 * (FUSED not in fixes)

    def found(fixes):
        return [FREEZE, None] if fixes else [WORKERS, FUSED, PINNED]

    result = tune(job := DrawnJob(found, step_s, trainer="transformers"))
    assert verdicts(result) == [
        ([WORKERS], "faster"),
        ([FUSED], "faster"),
        ([PINNED], "no gain"),
        ([WORKERS, FUSED], "faster"),
        ([WORKERS, FUSED, FREEZE], "faster"),
    ]
    assert job.runs[:8] == [*(first := ["baseline", "trial-1", "trial-2", "trial-3"]), *first[::-1]]
    for trial in result["trials"]:
        assert trial["interval"][0] < step_s([]) / step_s(trial["fixes"]) < trial["interval"][1]
    assert result["trials"][0]["expected_step_s"] == approx(0.75 * result["step_s"])
    assert result["best"]["speedup"] == approx(0.19 / 0.03, rel=0.1)
    text = render_tuning(result)
    assert "    TrainingArguments(..., dataloader_num_workers=4)\n" in text and "It is slow. Edit it." in text


@pytest.mark.parametrize(("workers", "saves"), [(0, 0.76), (2, 0.5)])
def test_workers_are_not_expected_to_do_more_than_share_the_loading(workers, saves):
    profile = DrawnJob(lambda fixes: [WORKERS], lambda fixes: 1.0).profile("", [])
    profile.report["findings"][0]["expected_step_s"] = 0.04
    vars(profile.stream).update(steady_s=100, steady_phases={"data": 96}, loader={"num_workers": workers})
    assert proposals(profile, False) == [(WORKERS, approx(saves))]


@pytest.mark.parametrize(("noise", "drift"), [(0.03, 0.0), (0.2, 0.0), (0.02, -0.03)])
def test_useless_fixes_are_seldom_called_faster(noise, drift):
    def job(seed):
        return DrawnJob(lambda fixes: [WORKERS, FUSED, FREEZE], lambda fixes: 0.1, noise, drift, seed=seed)

    results = [tune(job(seed)) for seed in range(60)]
    assert sum(bool(result["best"]) for result in results) <= 3
    assert sum(verdict == "changes the loss" for one in results for _, verdict in verdicts(one)) <= 3


@pytest.mark.parametrize(("noise", "drift"), [(0.07, 0.0), (0.02, 0.05)])
def test_a_fair_gain_is_found_on_a_noisy_machine(noise, drift):
    def job(seed):
        return DrawnJob(lambda fixes: [FUSED], lambda fixes: 0.1 if fixes else 0.13, noise, drift, seed=seed)

    assert sum(bool(tune(job(seed))["best"]) for seed in range(40)) >= 38


def test_two_proved_fixes_both_stay_on_a_noisy_machine():
    def step_s(fixes):
        return (0.1, 0.05, 0.042)[len(fixes)]

    jobs = (DrawnJob(lambda fixes: [WORKERS, FUSED], step_s, noise=0.1, seed=seed) for seed in range(10))
    assert sum(len(tune(job)["best"]["fixes"]) == 2 for job in jobs) >= 8


@pytest.mark.parametrize("factor", [1.3, 0.5, np.nan])
def test_a_fix_that_changes_the_loss_or_fails_is_rejected_and_the_others_go_on(factor):
    def step_s(fixes):
        if PINNED in fixes:
            raise RunFailed("it exited with status 1")
        return 0.1 / 2 ** len(fixes)

    def loss(fixes):
        return factor if FUSED in fixes else 1

    result = tune(DrawnJob(lambda fixes: [PINNED, FUSED, WORKERS], step_s, loss=loss))
    assert verdicts(result) == [([PINNED], "failed"), ([FUSED], "changes the loss"), ([WORKERS], "faster")]
    assert result["best"]["fixes"] == [WORKERS] and result["trials"][0]["speedup"] is None
    assert "pin_memory: it exited with status 1." in render_tuning(result)


def test_rounding_is_changed_only_on_request_and_a_compile_is_given_apart():
    job = DrawnJob(lambda fixes: [COMPILE], lambda fixes: 0.1 if fixes else 0.2, noise=0.001)
    assert "Add --change-rounding to try compile=default." in render_tuning(tune(job)) and not job.runs
    [trial] = (result := tune(job, changes_rounding=True))["trials"]
    assert (trial["start_up_s"], trial["pays_off_at_step"]) == (19, approx(190, abs=2))
    assert "it starts 19 s later, and pays off at step 19" in render_tuning(result)


@pytest.mark.parametrize(
    ("risk", "degrees", "limit"), [(0.05, 1, 12.706), (0.01, 2, 9.925), (0.001, 30, 3.646)]
)
def test_students_limits_are_those_of_the_tables(risk, degrees, limit):
    assert student_limit(risk, degrees) == approx(limit, rel=1e-3)
