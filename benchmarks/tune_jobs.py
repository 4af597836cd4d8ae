"""The scripts that benchmarks.tune tunes: `python -m benchmarks.tune_jobs NAME`.

Each is wrong in one or two settings, and its twin has them edited. A job imports only its own trainer,
because `tune` starts it many times.
"""

import gc
import json
import sys
import time

import torch
from torch.nn.functional import cross_entropy

from .casebook.models import BATCH, CLASSES, convnet, images, mlp

STEPS = 100_000  # more than any short run takes
JOBS, NULL_JOBS = {}, {}


def job(fixes_needed):
    return lambda function: JOBS.setdefault(function.__name__, (function, fixes_needed))[0]


def null_job(function):
    return NULL_JOBS.setdefault(function.__name__, function)


def from_storage(seconds_a_batch):
    """A loader's wait for a remote file, of which each holds eight samples. It then adds noise."""

    def load(image, index):
        if index % 8 == 0:
            time.sleep(seconds_a_batch * 8 / BATCH)
        return torch.from_numpy(image) + 0.1 * torch.rand(()), index % CLASSES

    return load


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def fit_plain(model, loader, optimizer=None, after_step=lambda step: None):
    optimizer = optimizer or sgd(model)
    for _ in range(STEPS):
        for step, (inputs, targets) in enumerate(loader):
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            after_step(step)


def fit_lightning(model, loader, **options):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    lightning.Trainer(max_steps=STEPS, accelerator="cpu", logger=False, **options).fit(Classifier(), loader)


def fit_composer(model, loader):
    from composer import Trainer
    from composer.models import ComposerClassifier

    options = {"max_duration": f"{STEPS}ba", "device": "cpu", "progress_bar": False}
    classifier = ComposerClassifier(model, CLASSES)
    Trainer(model=classifier, optimizers=sgd(model), train_dataloader=loader, **options).fit()


@job(1)
def plain_too_many_threads(wrong):
    torch.set_num_threads(16 * torch.multiprocessing.cpu_count() if wrong else 1)
    fit_plain(convnet(), images(STEPS))


@job(1)
def plain_workers_started_for_each_epoch(wrong):
    boxes = json.dumps([{"id": n, "box": [n, n, 9, 9]} for n in range(100_000)])

    def read_annotations(worker):
        torch.utils.data.get_worker_info().dataset.boxes = json.loads(boxes)

    loader = images(20, num_workers=1, worker_init_fn=read_annotations, persistent_workers=not wrong)
    fit_plain(convnet(width=32), loader)


@job(2)
def plain_no_workers_and_unfused_adam(wrong):
    model = mlp(width=1024, depth=2)
    loader = images(STEPS, from_storage(0.03), num_workers=0 if wrong else 4)
    fit_plain(model, loader, torch.optim.AdamW(model.parameters(), 1e-4, fused=not wrong or None))


@job(2)
def plain_anomaly_detection_and_collections(wrong):
    model, loader = mlp(width=128, depth=12), images(STEPS)
    optimizer = sgd(model)
    torch.autograd.set_detect_anomaly(wrong)
    if not wrong:
        gc.freeze()
    fit_plain(model, loader, optimizer, lambda step: step % 10 or gc.collect())


@job(1)
def lightning_anomaly_detection(wrong):
    fit_lightning(mlp(width=128, depth=12), images(STEPS), detect_anomaly=wrong)


@job(1)
def composer_no_workers(wrong):
    fit_composer(convnet(width=32), images(STEPS, from_storage(0.03), num_workers=0 if wrong else 4))


@job(1)
def composer_too_many_threads(wrong):
    torch.set_num_threads(16 * torch.multiprocessing.cpu_count() if wrong else 1)
    fit_composer(convnet(), images(STEPS))


@job(1)
def transformers_unfused_adam(wrong):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=CLASSES, **sizes))
    rows = [{"input_ids": row, "labels": row[0] % CLASSES} for row in torch.randint(30_000, (20_000, 16))]
    optimizer = "adamw_torch" if wrong else "adamw_torch_fused"
    settings = transformers.TrainingArguments("output", optim=optimizer, report_to=[], use_cpu=True)
    transformers.Trainer(model, settings, train_dataset=rows).train()


@null_job
def healthy_convnet():
    fit_plain(convnet(), images(STEPS))


@null_job
def healthy_mlp():
    fit_plain(mlp(width=512), images(STEPS))


@null_job
def wait_that_a_worker_hides():
    fit_plain(convnet(width=32), images(STEPS, from_storage(0.002), num_workers=1))


@null_job
def fused_already():
    model = mlp(width=1024, depth=2)
    fit_plain(model, images(STEPS), torch.optim.AdamW(model.parameters(), 1e-4, fused=True))


@null_job
def storage_with_one_connection():
    """Its finding proposes workers, which only queue up for the storage. So the trials must decide."""
    connection, turn = torch.multiprocessing.Lock(), torch.multiprocessing.Value("d", 0.0)

    def load(image, index):
        if index % BATCH == 0:
            with connection:
                time.sleep(max(0.0, turn.value - time.monotonic()))
                turn.value = time.monotonic() + 0.03
        return image, index % CLASSES

    fit_plain(convnet(), images(STEPS, load))


def train(name, wrong=True):
    torch.set_num_threads(1)
    return NULL_JOBS[name]() if name in NULL_JOBS else JOBS[name][0](wrong)


if __name__ == "__main__":
    train(sys.argv[1])
