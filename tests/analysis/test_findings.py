import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulated import CALLBACKS, COLLECTION, write_run
from composer_loopprof import load
from composer_loopprof.analysis.findings import find
from composer_loopprof.analysis.findings.base import Context
from composer_loopprof.phases import PHASES
from composer_loopprof.summary import analyse
from composer_loopprof.views.json import render_json
from tests.support.cuda_trace import CudaTrace

from .support import add, busy_machine, findings_of, named, on_a_gpu, report_of, tiny, together

EVERY_20TH = slice(10, None, 20)
RAMP = np.linspace(0, 0.04, 200)


def collections(inside, seconds, steps):
    return together(add(inside, seconds, steps), add(COLLECTION, seconds, steps))


@pytest.mark.parametrize(
    ("plant", "kind", "subject", "seconds"),
    [
        (add("data", 0.02), "input_bound", "data", 4.2),
        (add("data", 0.04, slice(0, None, 3)), "input_bound", "data", 2.9),
        (together(add("data", 0.02), add("data", 0.2, EVERY_20TH)), "input_bound", "data", 6.2),
        (add("Callback2", 0.01), "slow_callback", "Callback2", 2),
        (add("Callback2", 0.05, slice(0, None, 4)), "slow_callback", "Callback2", 2.5),
        (add("checkpoint", 1, slice(49, None, 50)), "slow_checkpoint", "checkpoint", 4),
        (add("Callback2", 0.2, EVERY_20TH), "stalls", "Callback2 at batch_end", 2),
        (add("data", 0.2, [17, 60, 71, 140, 188]), "stalls", "data", 1),
        (add("backward", 3, [90]), "stalls", "backward", 3),
        (
            together(add("forward", 0.2, EVERY_20TH), add("backward", 0.4, EVERY_20TH)),
            "stalls",
            "backward",
            6,
        ),
        (add("forward", RAMP), "slowdown", "forward", 4),
        (add("data", RAMP), "slowdown", "data", 4),
        (add("data", 0.04, slice(100, None)), "slowdown", "data", 4),
        (add("Callback2", RAMP), "slowdown", "callbacks", 4),
        (together(add("forward", 2 * RAMP), add("optimizer", RAMP)), "slowdown", "forward", 12),
        (collections("forward", 0.2, EVERY_20TH), "gc_pauses", "garbage collection", 2),
        (collections("Callback2", 0.03, slice(None)), "gc_pauses", "garbage collection", 6),
        (add("rss_gb", np.linspace(0, 1, 200)), "memory_growth", "process memory", 0),
    ],
)
def test_one_cause_gives_one_finding(plant, kind, subject, seconds):
    (finding,) = findings_of(plant)
    assert (finding["kind"], finding["subject"], finding["stream"]) == (kind, subject, "train")
    assert finding["seconds"] == pytest.approx(seconds, rel=0.1)
    assert finding["rank"] is None and finding["evidence"] and finding["advice"]


def test_growth_that_is_steepest_at_first_counts_from_the_first_steps():
    growth = 0.08 * (np.arange(200) / 200) ** 0.7
    (finding,) = findings_of(add("Callback0", growth))
    assert finding["kind"] == "slowdown" and finding["seconds"] == pytest.approx(growth.sum(), rel=0.07)


def test_memory_that_the_first_two_cycles_keep_is_no_leak():
    plant = together(add("rss_gb", 0.3, slice(300, None)), add("rss_gb", 0.3, slice(600, None)))
    assert findings_of(plant, steps=1000, traced=[300, 600]) == []


def test_memory_that_grows_with_every_cycle_is_a_leak():
    found = findings_of(add("rss_gb", np.arange(1000) // 100 * 0.1), steps=1000, traced=range(100, 1000, 100))
    assert named(found) == [("memory_growth", "process memory")]


def test_several_causes_come_largest_first():
    plant = together(add("data", 0.02), add("Callback0", 0.05), add("Callback1", 0.01))
    assert [subject for _, subject in named(findings_of(plant))] == ["Callback0", "data", "Callback1"]


@pytest.mark.parametrize(
    "plant",
    [
        None,
        tiny,
        add("forward", 30, [0, 1]),  # compiling
        add("data", 1, slice(12)),  # a cold cache
        add("Callback0", 5, [0]),
        together(add("data", 1, slice(50, 55)), add("Callback0", 1, slice(50, 55))),  # traced steps
        add("profiler", 5, [54]),
        together(tiny, collections("forward", 0.4, [100])),
        together(
            *(add(phase, 0.02, slice(120, None)) for phase in ("forward", "backward"))
        ),  # a neighbour starts
        add("rss_gb", 1, slice(90, None)),
    ],
)
def test_no_false_alarm(plant):
    assert findings_of(plant, traced=range(50, 55)) == []


@pytest.mark.parametrize("size", [tiny, together()])
@pytest.mark.parametrize("steps", [12, 40, 300])
def test_a_busy_machine_raises_no_alarm(size, steps):
    for seed in range(15):
        folder = write_run(f"run{seed}", 1, steps, together(size, busy_machine(seed)), steps_per_epoch=20)
        assert load(folder).to_dict()["findings"] == []


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (add("data", 0.01), ("input_bound", "data")),
        (add("Callback1", 0.01), ("slow_callback", "Callback1")),
        (add("Callback1", 0.05, slice(9, None, 10)), ("stalls", "Callback1 at batch_end")),
    ],
)
def test_a_short_run_on_a_busy_machine_is_enough(plant, expected):
    found = findings_of(together(tiny, busy_machine(0), plant), steps=36, traced=range(5))
    assert named(found) == [expected]


def test_traced_steps_count_when_there_are_no_others():
    assert named(findings_of(add("data", 0.05), steps=10, traced=range(10))) == [("input_bound", "data")]


def test_stalls_state_their_period():
    assert "every 20 steps" in findings_of(add("other", 0.2, EVERY_20TH))[0]["evidence"]


@pytest.mark.parametrize(("seconds", "expected"), [(0.12, []), (2, [("stalls", "forward")])])
def test_the_step_after_a_cycle_is_a_stall_only_if_it_is_far_too_long(seconds, expected):
    traced = [step for step in range(60) if step % 10 < 5]
    assert (
        named(findings_of(add("forward", seconds, slice(5, None, 10)), steps=60, traced=traced)) == expected
    )


def test_workers_that_fall_behind_are_not_stalls():
    found = findings_of(add("data", 0.5, slice(0, None, 16)), loader={"num_workers": 16})
    assert named(found) == [("input_bound", "data")]


@pytest.mark.parametrize(
    ("loader", "cores", "advice"),
    [
        ({"num_workers": 0}, 64, "Set num_workers=3 and persistent_workers=True."),
        ({"num_workers": 2, "persistent_workers": True}, 64, "Set num_workers=7."),
        ({"num_workers": 0}, 2, "Set num_workers=1 and persistent_workers=True. That alone will not keep up"),
        ({"num_workers": 4}, 4, "More workers help only"),
        ({"num_workers": 0}, 1, "More workers help only"),
        ({}, 4, "Load batches in background workers"),
    ],
)
def test_advice_on_input_uses_the_loader_and_the_cores(loader, cores, advice):
    assert advice in findings_of(add("data", 0.11), loader=loader, cores=cores)[0]["advice"]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_stall_at_each_epochs_start_is_seen_even_in_traced_steps(is_persistent):
    firsts, loader = range(0, 200, 20), {"num_workers": 4, "persistent_workers": is_persistent}
    (finding,) = findings_of(add("data", 0.5, firsts), steps_per_epoch=20, traced=firsts, loader=loader)
    assert (finding["kind"], finding["subject"]) == ("epoch_start_stall", "data")
    assert finding["seconds"] == pytest.approx(5, rel=0.01)
    assert ("persistent_workers=True" in finding["advice"]) != is_persistent


@pytest.mark.parametrize("is_traced", [False, True])
def test_the_step_after_curing_an_epochs_start_is_the_healthy_one(is_traced):
    firsts = range(0, 100, 20)
    traced = firsts if is_traced else ()
    (finding,) = findings_of(add("data", 0.9, firsts), steps=100, steps_per_epoch=20, traced=traced)
    assert finding["expected_step_s"] == pytest.approx(0.05, rel=0.02)
    assert re.search(r"which is 4[23]% less", finding["advice"])  # four of the five waits go


def test_data_wait_that_the_gpu_covered_is_not_lost():
    report = report_of(add("data", 0.03), device=on_a_gpu(data=0.0001, forward=0.046))
    assert report["findings"] == []
    assert report["streams"]["train"]["data_wait"]["covered_s"] == pytest.approx(6.2, rel=0.01)


def test_only_the_wait_that_starved_the_gpu_is_at_stake():
    (finding,) = findings_of(add("data", 0.03), device=on_a_gpu(data=0.011, forward=0.035))
    assert (finding["kind"], finding["seconds"]) == ("input_bound", pytest.approx(2.2, rel=0.01))


def test_a_callback_that_only_waits_for_the_gpu_is_not_slow():
    assert findings_of(add("Callback0", 0.1), device=on_a_gpu(callbacks=0.0006, backward=0.126)) == []


@pytest.mark.parametrize(
    ("plant", "busy_s", "expected"),
    [(None, 0.01, ["gpu_idle"]), (None, 0.045, []), (add("data", 0.1), 0.045, ["input_bound"])],
)
def test_gpu_idle_goes_by_untraced_steps_and_yields_to_its_cause(plant, busy_s, expected):
    streams = analyse(write_run("run", 1, 200, plant), None, None).streams
    trace = CudaTrace()
    for _ in trace.steps(4):
        trace.launch(busy_s * 1e6)
        trace.now += 300_000
    digest = trace.digest()
    assert [finding.kind for finding, _ in find(Context(streams, {"train": digest}, {}))] == expected


@pytest.mark.parametrize(("name", "idle_s"), [("a100_ddp_nccl_ns.rank0", 0.51), ("mi250_rocm_tiny", 0.0092)])
def test_gpu_idle_in_a_plain_trace(gpu_traces, name, idle_s):
    summary = load(gpu_traces / f"{name}.pt.trace.json.gz")
    (finding,) = summary.to_dict()["findings"]
    assert (finding["kind"], finding["seconds"]) == ("gpu_idle", pytest.approx(idle_s, rel=0.02))
    assert "is idle for" in str(summary)


@settings(max_examples=60)
@given(
    st.integers(1, 30), st.integers(1, 3), st.integers(1, 8), st.sets(st.integers(0, 30)), st.integers(0, 999)
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_times_give_a_valid_report(tmp_path_factory, steps, ranks, steps_per_epoch, traced, seed):
    def plant(times):
        random = np.random.default_rng(seed)
        for name in (*PHASES, *CALLBACKS, COLLECTION):
            is_on = random.random(times[name].shape) < random.choice([0, 0.1, 1])
            times[name] = (is_on * random.lognormal(-3, 2, is_on.shape)).astype(np.float32)

    folder = tmp_path_factory.mktemp("run")
    summary = load(
        write_run(folder, ranks, steps, plant, steps_per_epoch=steps_per_epoch, traced=list(traced))
    )
    assert render_json(summary.to_dict()) and str(summary) and summary.to_csv()
    for finding in summary.to_dict()["findings"]:
        assert 0 <= finding["seconds"] <= 1.0001 * summary.to_dict()["streams"]["train"]["wall_s"]
        assert finding["expected_step_s"] is None or finding["expected_step_s"] > 0
