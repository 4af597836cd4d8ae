import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.profilers import SimpleProfiler
from torchmetrics import MeanMetric

from composer_loopprof import Profiler, load

from .jobs.lightning import Job
from .jobs.parts import loader, nothing
from .reading import callbacks, calls_and_seconds, markers, phases, steps, streams


def attached(profiler, on=nothing, **options):
    job = Job(on, **{"max_epochs": 1, **options})
    job.attach(profiler)
    return job


@pytest.mark.parametrize("sized", [True, False])
def test_each_validation_loader_is_a_stream(profiler, plant, sized):
    on = plant(first=100, second=1000, eval_forward=10_000)
    job = attached(profiler, on, num_sanity_val_steps=1)
    loaders = [loader(2, on, "first", sized), loader(3, on, "second", sized)]
    job.host.fit(job.module, loader(sized=sized), loaders)
    assert steps(profiler) == {"train": 6, "sanity_check_0": 1, "sanity_check_1": 1, "val_0": 2, "val_1": 3}
    first, second = phases(profiler, "val_0"), phases(profiler, "val_1")
    assert (first["forward"], second["forward"], phases(profiler)) == (20_000, 30_000, {})
    # Lightning reads one batch ahead if it does not know the length.
    assert (first["data"], second["data"]) == ((200, 3000) if sized else (2200, 1000))


def test_validate_test_and_predict(profiler, plant):
    job = attached(profiler, plant(eval_forward=100))
    job.host.validate(job.module, {"near": loader(1), "far": loader(2)}, verbose=False)
    job.host.test(job.module, loader(3), verbose=False)
    assert len(job.host.predict(job.module, loader(4))) == 4
    assert steps(profiler) == {"val_near": 1, "val_far": 2, "test": 3, "predict": 4}
    assert phases(profiler, "predict") == {"forward": 400}


def test_accumulated_batches_make_one_step_with_validation_inside(profiler, plant):
    attached(profiler, plant(forward=100), accumulate_grad_batches=4, val_check_interval=3).run()
    forward = streams(profiler)["train"]["phases"]["forward"]
    assert steps(profiler) == {"train": 2, "val": 4}
    assert (round(forward["max_s"], -2), round(forward["min_s"], -2)) == (400, 200)


@pytest.mark.parametrize(("accumulated", "updates"), [(1, 6), (3, 2)])
def test_zeroing_the_gradients_is_the_optimizers_time(profiler, clock, accumulated, updates):
    job = attached(profiler, accumulate_grad_batches=accumulated, limit_val_batches=0)
    job.module.optimizer_zero_grad = lambda *_: clock.advance(100)
    job.run()
    assert phases(profiler) == {"optimizer": 100 * updates}


def test_manual_optimization_and_the_modules_own_hooks(profiler, plant, clock):
    job = attached(profiler, plant(forward=100, backward=200, optimizer=400), limit_val_batches=0)

    class Manual(type(job.module)):
        def training_step(self, batch):
            with self.trainer.profiler.profile("mine"):
                self.manual_backward(super().training_step(batch))
            self.optimizers().step()

        def on_train_epoch_end(self):
            clock.advance(800)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            clock.advance(1000)
            return batch

    job.module.__class__, job.module.automatic_optimization = Manual, False
    job.run()
    expected = {"forward": 600, "backward": 1200, "optimizer": 2400, "callbacks": 800, "to_device": 6000}
    assert phases(profiler) == expected
    assert calls_and_seconds(markers(profiler)["mine"]) == (6, 1800)
    assert calls_and_seconds(callbacks(profiler)["Manual", "on_train_epoch_end"]) == (1, 800)


def test_an_action_may_be_named_by_keyword(profiler, clock):
    job = attached(profiler, limit_val_batches=0)

    class Marks(type(job.module)):
        def on_train_epoch_end(self):
            with self.trainer.profiler.profile(action_name="mine"):
                clock.advance(100)

    job.module.__class__ = Marks
    job.run()
    assert calls_and_seconds(markers(profiler)["mine"]) == (1, 100)


def test_an_error_passes_through_an_action_that_is_not_timed(profiler):
    job = attached(profiler)

    class Fails(type(job.module)):
        def on_train_epoch_end(self):
            with self.trainer.profiler.profile("run_training_batch"):
                raise KeyError("mine")

    job.module.__class__ = Fails
    with pytest.raises(KeyError, match="mine"):
        job.run()


def test_lightnings_own_profiler_goes_on_working(profiler, plant):
    job, theirs = Job(plant(forward=100, callback=200), max_epochs=1), SimpleProfiler()
    job.host.profiler = theirs
    job.attach(profiler)
    job.run()
    assert phases(profiler) == {"forward": 600, "callbacks": 1200}
    assert calls_and_seconds(callbacks(profiler)[job.slow_callback]) == (6, 1200)
    assert len(theirs.recorded_durations["run_training_batch"]) == 6


def test_a_resumed_run_continues_the_first(profiler, clock):
    saver = ModelCheckpoint("saved", "last")
    job = attached(profiler, callbacks=[saver], enable_checkpointing=True)
    job.module.on_save_checkpoint = lambda checkpoint: None
    save = job.host.strategy.save_checkpoint
    job.host.strategy.save_checkpoint = lambda *args, **kwargs: clock.advance(100) or save(*args, **kwargs)
    job.run()
    assert phases(profiler) == {"checkpoint": 100}

    job = attached(Profiler(folder="run", trace_streams=[]), max_epochs=2)
    job.host.fit(job.module, loader(), ckpt_path="saved/last.ckpt")
    train = load("run").to_dict()["streams"]["train"]
    assert train["steps"] == 12


@pytest.mark.parametrize("sized", [True, False])
def test_computing_an_epochs_metrics_is_no_data_wait(profiler, plant, clock, sized):
    job = attached(profiler, on := plant(eval_data=100))

    class SlowMean(MeanMetric):
        def compute(self):
            clock.advance(1000)
            return super().compute()

    class Logs(type(job.module)):
        def validation_step(self, batch, batch_idx):
            self.mean.update(batch[1])
            self.log("mean", self.mean)

    job.module.__class__, job.module.mean = Logs, SlowMean()
    job.host.fit(job.module, loader(), loader(2, on, "eval data", sized))
    assert phases(profiler, "val") == {"data": 200, "metrics": 1000}


def test_an_evaluation_before_a_resume_does_not_hide_it(profiler):
    first = attached(profiler)
    first.run()
    first.host.save_checkpoint("last.ckpt")
    again = attached(Profiler(trace_streams=[], folder="run"), max_epochs=2)
    again.host.validate(again.module, loader(2), verbose=False)
    again.host.fit(again.module, loader(), ckpt_path="last.ckpt")
    assert load("run").to_dict()["streams"]["train"]["steps"] == 12
