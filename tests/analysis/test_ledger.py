"""What findings claim together, in which order they come, and what they predict."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from benchmarks.simulated import CALLBACKS, COLLECTION, write_run
from composer_loopprof import load
from composer_loopprof.analysis import findings
from composer_loopprof.analysis.findings.base import Claim, Context, Finding
from composer_loopprof.analysis.findings.ledger import settle
from composer_loopprof.store import frames
from composer_loopprof.store.schema import QUANTITY, Chunk, pack
from composer_loopprof.traces.digest import Digest

from .support import add, findings_of, named, on_a_gpu, together
from .test_gpu_findings import run_with

STEPS = 200


def pad(folder, share):
    """Adds to a simulated run that this share of each batch lies beyond its longest sample."""
    amounts = {"tokens": 1 - share, "padding": share, "excess_padding": share}
    entries = [(row, at, 1000 * amount) for row in range(STEPS) for at, amount in enumerate(amounts.values())]
    chunk = Chunk(quantity_names=list(amounts), quantities=pack(np.array(entries, QUANTITY)))
    frames.append(next(Path(folder).glob("loopprof/*.record")), chunk)


def cause(random, kind):
    """Draws a cause of a kind of finding, large enough to stand out beside two others."""
    size, period = random.uniform(0.03, 0.06), int(random.integers(12, 30))
    phase, rare = str(random.choice(["forward", "backward", "other"])), slice(period, None, period)
    return {
        "input_bound": add("data", size),
        "slow_callback": add(CALLBACKS[random.integers(6)], size),
        "stalls": add(phase, size * period, rare),
        "slowdown": add(phase, np.linspace(0, 2 * size, STEPS)),
        "slow_checkpoint": add("checkpoint", size * period, rare),
        "gc_pauses": together(add("optimizer", size * period, rare), add(COLLECTION, size * period, rare)),
    }[kind]


KINDS = ["input_bound", "slow_callback", "stalls", "slowdown", "slow_checkpoint", "gc_pauses"]


@pytest.mark.parametrize("seed", range(20))
def test_claims_on_a_phase_never_exceed_it(seed):
    random = np.random.default_rng(seed)
    plant = together(*(cause(random, kind) for kind in random.choice(KINDS, 5)))
    write_run("run", 1, STEPS, plant, device=on_a_gpu() if seed % 2 else None, seed=seed)
    pad("run", random.uniform(0.3, 0.95))
    summary = load("run")
    [stream] = summary._analysis.streams
    findings.find(context := Context([stream], {"train": Digest()}, {}))
    claimed = Counter()
    for entry in settle(context.found):
        for part, seconds in (charge for one in (entry, *entry.joined) for charge in one.charges.items()):
            claimed[part and part.phase] += seconds
    phases = summary.to_dict()["streams"]["train"]["phases"]
    assert len(claimed) > 2 and claimed.pop(None, 0) == approx(0, abs=1e-6)
    pauses_s = claimed.pop("", 0)  # they lie inside the optimizer's phase
    claimed["optimizer"] += pauses_s
    assert all(seconds <= 1.0001 * phases[phase]["total_s"] for phase, seconds in claimed.items() if seconds)
    assert sum(row["seconds"] for row in summary.to_dict()["findings"]) == approx(sum(claimed.values()))


@pytest.mark.parametrize("seed", range(20))
def test_removing_a_planted_cause_gives_the_predicted_step(seed):
    random = np.random.default_rng(seed)
    # Rare causes that fall on the same steps cannot be told apart, so there is one of those.
    kinds = ["input_bound", str(random.choice(["slow_callback", "slowdown"])), KINDS[(2, 4, 5)[seed % 3]]]
    causes = {kind: cause(random, kind) for kind in kinds}

    def run(folder, without=None):
        plant = together(*(one for kind, one in causes.items() if kind != without))
        return load(write_run(folder, 1, STEPS, plant, seed=seed))

    expected = {row["kind"]: row["expected_step_s"] for row in run("run").to_dict()["findings"]}
    assert list(expected.values()) == sorted(expected.values()), "the largest gain comes first"
    assert len(expected) >= 2 and set(expected) <= set(causes)
    for kind, step_s in expected.items():
        assert step_s == approx(run(kind, without=kind)._analysis.streams[0].step_s, rel=0.05)


def test_padding_and_a_growing_forward_share_their_phase():
    write_run("run", 1, STEPS, add("forward", np.linspace(0, 0.1, STEPS)))
    pad("run", 0.9)
    report = load("run").to_dict()
    phases = report["streams"]["train"]["phases"]
    assert {kind for kind, _ in named(report["findings"])} == {"slowdown", "padding"}
    model_s = sum(phases[name]["total_s"] for name in ("forward", "loss", "backward"))
    assert sum(row["seconds"] for row in report["findings"]) == approx(0.955 * model_s, rel=0.03)


@pytest.mark.parametrize(("host_us", "step_ms", "limit"), [(5_000, 16.4, False), (30_000, 31, True)])
def test_a_fix_that_removes_gpu_work_gains_until_the_host_sets_the_pace(host_us, step_ms, limit):
    def step(trace, rank):
        trace.launch(49_000)
        trace.work(host_us, "aten::view")
        trace.synchronize()

    run_with(step, device=on_a_gpu())
    pad("run", 0.8)
    [found] = load("run").to_dict()["findings"]
    assert (found["kind"], found["expected_step_s"]) == ("padding", approx(step_ms / 1000, rel=0.03))
    assert ("the host sets the pace" in found["advice"]) == limit


@pytest.mark.parametrize(
    ("plant", "options", "fix"),
    [
        (add("data", 0.12), {}, {"id": "num_workers", "value": 3}),
        (add("data", 0.12), {"cores": 1}, None),
        (
            add("data", 0.5, slice(None, None, 20)),
            {"steps_per_epoch": 20, "loader": {"num_workers": 2}},
            {"id": "persistent_workers", "value": True},
        ),
        (add(CALLBACKS[0], 0.02), {}, None),
    ],
)
def test_a_change_that_a_program_can_make_is_given_as_data(plant, options, fix):
    [found] = findings_of(plant, **options)
    assert found["fix"] == fix and (not fix or f"{fix['id']}={fix['value']}" in found["advice"])


def test_what_ends_the_job_leads_whatever_it_costs(monkeypatch):
    def fatal(context):
        yield Finding("fatal", "It ends", "job", Claim(None, None), "It ended", "Mend it.", is_fatal=True)

    monkeypatch.setattr(findings, "RULES", [*findings.RULES, fatal])
    assert [kind for kind, _ in named(findings_of(add("data", 0.03)))] == ["fatal", "input_bound"]
