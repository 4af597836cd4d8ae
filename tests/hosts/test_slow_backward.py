"""Real gloo ranks, of which one is slow only in backward, where the others wait for it."""

import gzip
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from composer_loopprof import Profiler, cyclic_schedule, load

from ..support import forked

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

STEPS, DELAY_S, LATE_RANK = 14, 0.15, 1


class SlowBackward(torch.nn.Linear):
    delay_s = 0

    def forward(self, batch):
        hidden = super().forward(batch)
        hidden.register_hook(lambda _: time.sleep(0.05 + self.delay_s * (dist.get_rank() == LATE_RANK)))
        return hidden.sum()


def train(batches, model, delay_s, after_step=lambda: None):
    model.module.delay_s = delay_s
    for batch in batches:
        model(batch).backward()
        model.optimizer.step()
        after_step()


def jobs():
    model = torch.nn.parallel.DistributedDataParallel(SlowBackward(8, 8))
    model.optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = [torch.ones(2, 8)] * STEPS
    for folder, delay_s in (("late", DELAY_S), ("even", 0)):
        with Profiler(
            folder=folder, schedule=cyclic_schedule(wait=3, warmup=1, active=4), quiet=True
        ) as profiler:
            profiler.attach(model, optimizer=model.optimizer)
            train(profiler.iterate(batches), model, delay_s)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    handler = torch.profiler.tensorboard_trace_handler("plain", use_gzip=True)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=handler) as profile:
        train(batches[:4], model, DELAY_S, profile.step)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("backward"))
        forked.run(jobs, world_size=2)
    return folder


@pytest.mark.parametrize(
    ("folder", "steps", "subject"), [("late", STEPS, "backward"), ("plain", 3, "gloo:all_reduce")]
)
def test_the_rank_is_named(runs, folder, steps, subject):
    report = load(runs / folder).to_dict()
    [found] = [finding for finding in report["findings"] if finding["kind"] == "straggler"]
    assert (found["rank"], found["subject"]) == (LATE_RANK, subject)
    assert found["seconds"] == pytest.approx(steps * DELAY_S, rel=0.4)
    row = report["collectives"][0]
    assert (row["name"], row["last_rank"]) == ("gloo:all_reduce", LATE_RANK)
    assert row["wait_s"] > row["transfer_s"]


def test_even_ranks_give_no_straggler(runs):
    report = load(runs / "even").to_dict()
    assert report["collectives"] and "straggler" not in [finding["kind"] for finding in report["findings"]]


def test_holistic_trace_analysis_finds_each_traces_rank(runs):
    """It takes the first match of this pattern in a file, and rank 0 if there is none."""
    for trace in load(runs / "late").to_dict()["traces"]:
        content = Path(trace["path"]).read_bytes()
        text = gzip.decompress(content) if trace["path"].endswith(".gz") else content
        assert int(re.search(rb'"rank":\s+(\d+)', text)[1]) == trace["rank"]
