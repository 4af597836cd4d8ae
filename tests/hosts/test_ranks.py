"""Two real gloo ranks on loopback. Each trainer has collectives of its own, in which a rank really waits."""

import os
import time

import pytest
import torch.distributed as dist

from composer_loopprof import Profiler, load

from ..support import forked
from .jobs import job_of, parts

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

EPOCHS, DELAY_S = 7, 0.08


def lightning_job(on):
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    options = {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
    job = job_of("lightning")(on, max_epochs=EPOCHS, **options)

    class Logs(type(job.module)):
        def validation_step(self, batch, batch_idx):
            self.log("mean", super().validation_step(batch, batch_idx).mean(), sync_dist=True)

    job.module.__class__ = Logs
    return job


def transformers_job(on, **options):
    """A loss that takes the count of labels makes the Trainer gather that count with each batch."""
    options |= {"average_tokens_across_devices": True, "ddp_backend": "gloo", "eval_strategy": "no"}
    job = job_of("transformers")(on, num_train_epochs=1, **options)
    job.host.train_dataset = type(job.host.train_dataset)(EPOCHS * parts.BATCHES, on)
    job.host.compute_loss_func = lambda outputs, labels, **_: (outputs["logits"] - labels).square().mean()
    job.model.forward = lambda x, labels=None: {"logits": job.model.net(x)}
    return job


def dispatching_job(on):
    """Of a dataset with no length, rank 0 reads all batches and the others wait to be sent theirs."""
    job = transformers_job(on, max_steps=EPOCHS * parts.BATCHES // 2)
    job.host.train_dataset = parts.Endless(job.host.train_dataset)
    return job


JOBS = [
    *((make, place, 1) for make in (lightning_job, transformers_job) for place in ("data", "callback")),
    (dispatching_job, "callback", 0),
]


def delay_on(rank, *wanted):
    return lambda place: time.sleep(DELAY_S) if place in wanted and dist.get_rank() == rank else None


def all_jobs():
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )  # only read: the ranks have met through a file
    for make, place, rank in JOBS:
        job = make(delay_on(rank, place, f"eval {place}"))
        job.attach(Profiler(folder=f"{make.__name__}-{place}", torch_prof=False, trace_streams=[]))
        job.run()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("ranks"))
        forked.run(all_jobs, world_size=2)
    return folder


@pytest.mark.parametrize(("make", "place", "rank"), JOBS)
def test_the_late_rank_is_named_and_waiting_for_it_is_no_data_wait(runs, make, place, rank):
    report = load(runs / f"{make.__name__}-{place}").to_dict()
    found = [(f["kind"], f["rank"], f["subject"]) for f in report["findings"] if f["stream"] == "train"]
    assert found[0] == ("straggler", rank, "callbacks" if place == "callback" else place)
    assert "straggler" not in [one[0] for one in found[1:]]
    # On a busy machine, sending the batches can be a small finding of its own.
    waits = [f["seconds"] for f in report["findings"] if (f["kind"], f["stream"]) == ("input_bound", "train")]
    assert sum(waits) < report["streams"]["train"]["steps"] * DELAY_S / 2
    for stream in report["streams"].values():
        assert stream["phases"]["data"]["total_s"] < stream["steps"] * DELAY_S / 2
