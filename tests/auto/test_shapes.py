"""Loops that never mention the profiler. A fetch takes 100 s, a forward pass 200, a backward pass 300, an
update 400 and logging 500."""

from pathlib import Path

import pytest

from composer_loopprof import load
from composer_loopprof.summary import analyse

from ..hosts.jobs import HAS_TORCHSCRIPT
from ..support import traces
from .support import SCRIPTS, planted, streams

TIMED_ONLY = ["trace_streams=[]", "quiet=true"]


def training(steps=12, **changes):
    phases = {"data": 100 * steps, "forward": 200 * steps, "backward": 300 * steps, "optimizer": 400 * steps}
    return steps, {phase: seconds for phase, seconds in (phases | changes).items() if seconds}


def evaluation(steps, **changes):
    phases = {"data": 100 * steps, "forward": 200 * steps} | changes
    return steps, {phase: seconds for phase, seconds in phases.items() if seconds}


SHAPES = {
    # The batch that it looks at beforehand is no step.
    "epochs": {"train": training(other=12 * 500 + 100), "eval": evaluation(6)},
    "prefetcher": {"train": training(), "eval": evaluation(6)},
    "prefetch_thread": {"train": training()},
    "endless": {"train": training(other=500)},
    "no_loader": {"train": training(data=0, other=1200), "eval": evaluation(6, data=0)},
    "by_hand": {"train": training(data=0, optimizer=0), "eval": evaluation(6, data=0)},
    # The scaler skips one update.
    "accumulation": {"train": training(data=2400, forward=4800, backward=7200, optimizer=11 * 400)},
    "two_optimizers": {"train": training(forward=4 * 2400, backward=3 * 3600, optimizer=2 * 4800)},
    # A wrapper that torch has no hook on is found in its first step, which counts as `other`.
    "wrapped_optimizer": {"train": training(optimizer=4800 + 11 * 1000, other=1000)},
    "wrapped_optimizer hooked": {"train": training(optimizer=4800 + 12 * 1000)},
    "teacher": {"train": training(data=0, forward=4800)},
    # A method's forward pass lasts from its first layer until it returns.
    "method": {
        "train": training(24, forward=24 * 400),
        "eval": evaluation(30, data=0, forward=12000),
    },
    "scripted_afterwards": {"train": training(forward=0, backward=0)},
    "inference": {"eval": evaluation(12)},
    "inference_no_loader": {"eval": evaluation(12, data=0, forward=4800)},
    "compiled model": {"train": training(backward=0)},
    "compiled in_place": {"train": training(backward=0)},
    # The compiler leaves no sign of where the update begins.
    "compiled step": {"train": training(forward=7200, backward=0, optimizer=0)},
    "distributed ddp fork": {"train": training()},
    "distributed fsdp fork": {"train": training()},
    "with_accelerate": {"train": training(data=2400, forward=4800, backward=7200), "eval": evaluation(6)},
    "with_fabric": {"train": training()},
    "fails": {"train": training()},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_and_phases_are_found_and_nothing_changes(server, shape):
    if shape == "scripted_afterwards" and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    name, *arguments = shape.split()
    alone = server.run(SCRIPTS / f"{name}.py", *arguments)
    assert alone.status == {"endless": 3, "fails": 1}.get(name, 0), alone.err
    watched = server.run(SCRIPTS / f"{name}.py", *arguments, settings=TIMED_ONLY)
    assert watched[:2] == alone[:2] and "loopprof" not in watched.err, watched.err
    assert name != "fails" or watched.err == alone.err
    for rank in (0, 1) if name == "distributed" else (0,):
        found = {name: (stream["steps"], planted(stream)) for name, stream in streams(rank=rank).items()}
        assert found == SHAPES[shape]


def test_the_report_says_what_a_step_is_and_has_traces_and_throughput(server):
    table = server.run(SCRIPTS / "epochs.py", settings=["schedule={warmup: 1, active: 2}"]).err
    summary = load("run")
    train = summary.to_dict()["streams"]["train"]
    assert train["step_definition"] == "A step ends with an update of Descent."
    assert train["step_definition"] in table and train["step_definition"] in str(summary)
    assert train["step"]["p50_s"] == pytest.approx(1500, rel=0.01)
    assert train["loader"]["batch_size"] == 2 and {"loss", "checkpoint"} <= set(train["phases"])
    assert train["throughput"]["samples_per_s"] == pytest.approx(2 / 1500, rel=0.01)
    assert traces.traced_steps("run") == [[1, 2], [7, 8]]


@pytest.mark.parametrize(
    ("shape", "update", "step_s"),
    [("two_optimizers", "2 Descent optimizers", 2600), ("wrapped_optimizer hooked", "Noisy", 2000)],
)
def test_with_several_optimizers_even_the_first_step_is_whole(server, shape, update, step_s):
    name, *arguments = shape.split()
    server.run(SCRIPTS / f"{name}.py", *arguments, settings=TIMED_ONLY)
    train = streams()["train"]
    assert train["step_definition"] == f"A step ends with an update of {update}."
    assert (train["step"]["min_s"], train["step"]["max_s"]) == pytest.approx((step_s, step_s), rel=0.02)


def test_a_batch_that_is_read_ahead_counts_for_the_step_that_uses_it(server):
    server.run(SCRIPTS / "prefetcher.py", settings=TIMED_ONLY)
    samples = {
        one.name: list(one.quantity("samples")[one.is_step]) for one in analyse("run", None, 0).streams
    }
    assert samples == {"train": [2] * 12, "eval": [2] * 6}


def test_a_scripts_own_torch_profiler_sees_what_it_would(server):
    alone = server.run(SCRIPTS / "own_torch_profiler.py")
    watched = server.run(SCRIPTS / "own_torch_profiler.py", settings=["quiet=true"])
    assert watched[:2] == alone[:2] and "aten::addmm" in alone.out
    assert streams()["train"]["steps"] == 12


LOOKS_FIRST = """if True:
    from parts import *
    model, optimizer = model_and_optimizer()
    with torch.no_grad():
        for x in loader(2):
            model(x)
"""


@pytest.mark.parametrize(
    ("rest", "folder"),
    [
        (
            "from composer_loopprof import Profiler\n"
            "for x in Profiler(folder='own', trace_streams=[], quiet=True).iterate(loader(3)):\n"
            "    update(optimizer, model(x).sum())",
            "own",
        ),
        (
            "from ignite.engine import Engine\n"
            "Engine(lambda engine, x: update(optimizer, model(x).sum())).run(loader(3))",
            "run",
        ),
    ],
    ids=["Profiler", "trainer"],
)
def test_it_gives_way_and_leaves_nothing_behind(server, rest, folder):
    Path("job.py").write_text(
        f"{LOOKS_FIRST}\n{rest}\nassert not hasattr(DataLoader.__iter__, '__wrapped__')"
    )
    outcome = server.run("job.py", settings=TIMED_ONLY)
    assert (outcome.status, outcome.err) == (0, "")
    report = load(folder).to_dict()
    assert {name: stream["steps"] for name, stream in report["streams"].items()} == {"train": 3}
    assert not report["other_runs"] and Path("run").exists() == (folder == "run")


def test_with_no_step_it_gives_the_slow_lines_and_the_line_to_add(server):
    Path("job.py").write_text("import time, torch\nfor _ in range(10):\n    time.sleep(0.1)\n")
    outcome = server.run("job.py", settings=[])
    assert (outcome.status, outcome.out) == (0, "")
    assert "Profiler().iterate(batches)" in outcome.err and "job.py:3" in outcome.err
    summary = load("run")
    assert summary.to_dict()["streams"]["train"]["hot_lines"][0]["line"] == 3
    assert "no step was found" in str(summary)
