import gc
import weakref

import pytest

from composer_loopprof import Profiler, cyclic_schedule, load

from ..support import traces
from .jobs import job_of
from .jobs.parts import nothing
from .reading import callbacks, calls_and_seconds, markers, phases, steps

Job = job_of("fastai")

from fastai.callback.core import Callback, CancelBatchException, CancelFitException  # noqa: E402
from fastai.callback.training import GradientAccumulation, ShortEpochCallback  # noqa: E402
from fastai.learner import load_learner  # noqa: E402


def learner(profiler, on=nothing):
    learn = Job(on).host
    learn.create_mbar = False
    profiler.attach(learn)
    return learn


def test_loss_transfer_and_zeroing_are_visible(profiler, clock):
    learn = learner(profiler)
    loss, set_device = learn.loss_func, learn._set_device
    learn.loss_func = lambda *pair: clock.advance(100) or loss(*pair)
    learn._set_device = lambda batch: clock.advance(200) or set_device(batch)
    learn.opt.zero_grad = lambda: clock.advance(400)
    learn.fit(1)
    assert phases(profiler) == {"loss": 600, "to_device": 1200, "optimizer": 2400}
    assert calls_and_seconds(markers(profiler)["zero_grad"]) == (6, 2400)


def test_validate_and_get_preds(profiler, plant):
    learn = learner(profiler, plant(eval_forward=100, eval_data=200))
    learn.validate()
    predictions, _ = learn.get_preds()
    assert (len(predictions), steps(profiler)) == (2, {"valid": 2, "predict": 2})
    assert phases(profiler, "valid") == {"forward": 200, "data": 400}
    # get_preds reads one batch while it copies the loader.
    assert phases(profiler, "predict") == {"forward": 200, "data": 400, "other": 200}
    assert callbacks(profiler, "predict")["GatherPredsCallback", "after_batch"]["count"] == 2


def test_predicting_one_item_is_left_alone(profiler):
    learn = learner(profiler)
    learn.dls.test_dl = lambda items, **options: learn.dls.valid
    learn.predict(None)
    assert steps(profiler) == {}


def test_a_callback_that_predicts_is_timed_apart_and_its_helpers_are_let_go(profiler):
    helpers = []

    class Predicts(Callback):
        def after_train(self):
            helper = Callback()
            helpers.append(weakref.ref(helper))
            self.learn.get_preds(inner=True, cbs=helper)

        def after_fit(self):
            gc.collect()
            self.kept = sum(helper() is not None for helper in helpers)

    learner(profiler).fit(3, cbs=(callback := Predicts()))
    assert steps(profiler) == {"train": 18, "predict": 6, "valid": 6}
    assert callback.kept <= 1


@pytest.mark.parametrize("order", [-1000, 1000])
def test_the_order_of_callbacks_does_not_change_who_is_whose_parent(order):
    class Everywhere(Callback):
        before_batch = after_pred = before_backward = after_step = after_batch = lambda self: None

    Everywhere.order = order
    learner(Profiler(cyclic_schedule(warmup=0, active=1), folder="run")).fit(1, cbs=Everywhere())
    (path,) = traces.trace_paths("run")
    family = {span["name"]: parents for span, parents in traces.with_parents(path)}
    children = {name for name, parents in family.items() if parents == ["ProfilerStep#0"]}
    assert children >= {
        "data",
        "forward",
        "loss",
        "backward",
        "optimizer",
        "zero_grad",
        "Recorder.after_batch",
    }
    assert sum(name.startswith("Everywhere.") for name in children) == 5


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (lambda: GradientAccumulation(3), {"train": 4, "valid": 4}),
        (lambda: ShortEpochCallback(0.5, short_valid=False), {"train": 8, "valid": 4}),
        (lambda: Callback(before_batch=lambda self: throw(CancelBatchException)), {"train": 12, "valid": 4}),
        (lambda: Callback(after_batch=lambda self: throw(CancelFitException)), {"train": 1}),
    ],
)
def test_cancelling_is_normal_flow(profiler, callback, expected):
    learner(profiler).fit(2, cbs=callback())
    assert steps(profiler) == expected


def throw(kind):
    raise kind


def test_export_works_in_mid_run_and_after(profiler, tmp_path):
    learn = learner(profiler)
    learn.opt = None  # export() replaces it with one of fastai's own
    learn.dls.new_empty, learn.logger = list, print  # our toy loaders cannot make an empty copy of themselves

    class Exports(Callback):
        def after_epoch(self):
            with learn.removed_cbs([self]):
                learn.export("during.pkl")

    learn.fit(1, cbs=Exports())
    learn.export("after.pkl")
    for name in ("during.pkl", "after.pkl"):
        assert b"composer_loopprof" not in (tmp_path / name).read_bytes()
        loaded = load_learner(name, cpu=False)
        loaded.dls = learn.dls
        assert len(loaded.get_preds()[0]) == 2
    assert "predict" not in steps(profiler)


def test_a_fit_with_a_start_epoch_continues_the_run():
    for arguments in ({"n_epoch": 1}, {"n_epoch": 2, "start_epoch": 1}):
        job = Job(nothing)
        job.attach(Profiler(trace_streams=[], folder="run"))
        job.host.fit(**arguments)
    report = load("run").to_dict()
    assert (report["run"]["attempts"], report["streams"]["train"]["steps"]) == (2, 12)
