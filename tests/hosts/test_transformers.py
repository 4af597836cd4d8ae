from transformers import Trainer

from composer_loopprof import Profiler, ProfilerAction, load

from .jobs.parts import Endless, nothing
from .jobs.transformers import Job, Named
from .reading import calls_and_seconds, markers, phases, steps, streams


def attached(profiler, on=nothing, **options):
    job = Job(on, **{"num_train_epochs": 1, **options})
    job.attach(profiler)
    return job.host


def test_microbatches_and_their_fetches_make_one_step(profiler, plant):
    attached(profiler, plant(data=100, forward=1000), gradient_accumulation_steps=4).train()
    forward = streams(profiler)["train"]["phases"]["forward"]
    assert (steps(profiler)["train"], phases(profiler)) == (2, {"data": 600, "forward": 6000})
    assert (round(forward["max_s"], -2), round(forward["min_s"], -2)) == (4000, 2000)


def test_each_evaluation_set_is_a_stream_and_saving_belongs_to_its_step(profiler, plant, clock):
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 4}
    trainer = attached(profiler, plant(eval_forward=100), **options)
    trainer.eval_dataset = {"near": Named(1), "far": Named(2)}
    trainer.compute_metrics = lambda predictions: clock.advance(1000) or {}
    trainer._save_rng_state = lambda folder: clock.advance(10_000 * (trainer.state.global_step == 4))
    trainer.train()
    assert steps(profiler) == {"train": 6, "eval_near": 2, "eval_far": 4}
    assert phases(profiler, "eval_far") == {"forward": 400, "metrics": 2000}
    assert phases(profiler) == {"checkpoint": 10_000}
    assert streams(profiler)["train"]["phases"]["checkpoint"]["max_step"] == 3


def test_evaluate_and_predict_alone(profiler):
    trainer = attached(profiler)
    assert "held_out_loss" in trainer.evaluate(metric_key_prefix="held_out")
    assert len(trainer.predict(Endless(Named(3))).predictions) == 3
    assert steps(profiler) == {"held_out": 2, "test": 3}


def test_an_evaluation_loop_of_the_users_own_does_not_add_steps(profiler):
    trainer = attached(profiler, eval_strategy="steps", eval_steps=2)

    def evaluate(**options):
        for batch in trainer.get_eval_dataloader():
            trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)
            trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)
        return {}

    trainer.evaluate = evaluate
    trainer.train()
    assert steps(profiler) == {"train": 6}


def test_a_dataset_of_unknown_length(profiler):
    trainer = attached(profiler, max_steps=7, eval_strategy="no")
    trainer.train_dataset = Endless(Named(3))
    trainer.train()
    assert steps(profiler) == {"train": 7}


def test_a_resumed_run_continues_the_first(profiler):
    attached(profiler, max_steps=4, save_strategy="steps", save_steps=4, eval_strategy="no").train()
    asked = []

    def schedule(state):
        asked.append(
            (state.timestamp.batch, state.timestamp.batch_in_epoch, state.profiler.resumption_batch_idx)
        )
        return ProfilerAction.SKIP

    attached(Profiler(schedule, folder="run"), max_steps=7, eval_strategy="no").train("out/checkpoint-4")
    assert asked == [(4, 4, 4), (5, 5, 4), (6, 0, 0)]
    assert load("run").to_dict()["streams"]["train"]["steps"] == 7


def test_the_batches_that_a_resume_reads_again_are_no_data_wait(profiler, plant):
    def trainer(max_steps, on):
        job = Job(on, max_steps=max_steps, save_strategy="steps", save_steps=6, eval_strategy="no")
        job.host.train_dataset = Endless(Named(20, on))
        return job.host

    trainer(6, nothing).train()
    profiler.attach(resumed := trainer(9, plant(data=100)))
    resumed.train("out/checkpoint-6")
    train = streams(profiler)["train"]
    assert train["steps"] == 3 and phases(profiler)["data"] <= 300
    assert train["between_events"][0]["name"] == "replaying batches"
    assert train["between_events"][0]["total_s"] >= 600


def test_what_a_subclass_does_to_prepare_inputs_is_no_transfer(profiler, clock):
    class Generating(Trainer):  # as TRL's GRPOTrainer
        def _prepare_inputs(self, inputs):
            clock.advance(100)
            return super()._prepare_inputs(inputs)

    job = Job(nothing, num_train_epochs=1, eval_strategy="no")
    job.host.__class__ = Generating
    job.attach(profiler)
    job.run()
    assert phases(profiler) == {"other": 600}
    assert calls_and_seconds(markers(profiler)["_prepare_inputs"]) == (6, 600)
