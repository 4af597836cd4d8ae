"""Real gloo ranks on loopback. The others really wait, so these delays are sleeps."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from composer_loopprof import Profiler, load
from tests.support import forked
from tests.support.composer_job import At, Samples, trainer

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

STEPS, DELAY_S = 20, 0.08


def delay_in(wanted, rank):
    return lambda place: time.sleep(DELAY_S) if (place, dist.get_rank()) == (wanted, rank) else None


def composer_job(folder, on):
    samples = Samples(STEPS * dist.get_world_size(), on)
    loader = DataLoader(samples, sampler=DistributedSampler(samples, shuffle=False))
    callback = At("batch_end", lambda state: on("callbacks"))
    profiler = Profiler(folder=folder, torch_prof=False)
    trainer(profiler, on=on, train_dataloader=loader, callbacks=[callback]).fit()


def plain_job(folder, on):
    """Batch norm makes DDP broadcast buffers, so the ranks wait in forward as well as in backward."""
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    net[2].register_forward_hook(lambda *_: on("forward"))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    profiler = Profiler(folder=folder, torch_prof=False)
    profiler.attach(model, optimizer=optimizer)
    with profiler:
        for batch in profiler.iterate(on("data") or torch.randn(4, 4) for _ in range(STEPS)):
            model(batch).sum().backward()
            optimizer.step()
            on("other")


# The loop, the place of the delay, and the number of ranks.
JOBS = [
    (composer_job, "data", 2),
    (composer_job, "forward", 4),
    (composer_job, "callbacks", 2),
    (composer_job, None, 4),
    (plain_job, "data", 4),
    (plain_job, "forward", 2),
    (plain_job, "other", 4),
    (plain_job, None, 2),
]


def late_rank(place, world_size):
    return {"data": 1, "callbacks": 0}.get(place, world_size - 1)


def all_jobs():
    for job, place, world_size in JOBS:
        if world_size == dist.get_world_size():
            job(f"{job.__name__}-{place}", delay_in(place, late_rank(place, world_size)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("ranks"))
        for world_size in (2, 4):
            forked.run(all_jobs, world_size=world_size)
    return folder


@pytest.mark.parametrize(("job", "place", "world_size"), JOBS)
def test_the_late_rank_and_its_phase_are_named_and_equal_ranks_are_not(folder, job, place, world_size):
    found = load(folder / f"{job.__name__}-{place}").to_dict()["findings"]
    stragglers = [(f["rank"], f["subject"]) for f in found if f["kind"] == "straggler"]
    if place is None:
        assert stragglers == []
    else:
        assert stragglers == [(late_rank(place, world_size), place)]
        assert found[0]["kind"] == "straggler"
        assert found[0]["seconds"] == pytest.approx(STEPS * DELAY_S, rel=0.3)
        assert not {"input_bound", "slow_callback"} & {finding["kind"] for finding in found}
