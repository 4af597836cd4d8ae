"""Transformers' `generate` is a stream of its own, whoever calls it."""

import inspect
import pickle

import pytest
import torch
from transformers import (
    GenerationMixin,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    StoppingCriteriaList,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
)

from composer_loopprof import Profiler, auto_schedule, load
from tests.support.speaker import PROMPT, WORD, answer, speaker
from tests.support.traces import traced_steps

from .jobs import TRAINERS, job_of
from .jobs import transformers as with_transformers
from .jobs.parts import BATCHES, nothing
from .reading import calls_and_seconds, markers, phases, steps, streams


def tokens_and_waste(profiler):
    stream = streams(profiler)["generate"]
    rates = stream["throughput"]
    per_answer = rates["generated_tokens_per_s"] / rates["samples_per_s"]
    return pytest.approx(per_answer), pytest.approx(rates["padding_share"])


def train(profiler, model, count, generate):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with profiler.attach(model, optimizer=optimizer):
        for step in profiler.iterate(range(count)):
            texts = generate(step)
            model(texts, labels=texts).loss.backward()
            optimizer.step()


def test_each_call_is_a_step_with_its_prefill_decoding_and_tokens(profiler, clock):
    model = speaker(clock.advance, prefill_s=300, token_s=100)
    train(profiler, model, 4, lambda _: answer(model, [2, 8, 5]))
    assert steps(profiler) == {"train": 4, "generate": 4}
    assert phases(profiler) == {} and phases(profiler, "generate") == {"forward": 4000}
    parts = {name: calls_and_seconds(row) for name, row in markers(profiler, "generate").items()}
    assert parts == {"prefill": (4, 1200), "decoding": (4, 2800)}
    rates = streams(profiler)["generate"]["throughput"]
    assert rates["generated_tokens_per_s"] == pytest.approx(15 / 1000, rel=0.01)
    assert rates["padding_share"] == 9 / 24
    assert streams(profiler)["train"]["throughput"]["generated_tokens_per_s"] is None
    assert round(profiler.summary().to_dict()["lifetime"]["parts"]["steps"], -2) == 4000
    text = " ".join(str(profiler.summary()).split())
    assert "generated tokens/s. In a call, prefill takes" in text and "38% of the slots only wait" in text


def stop_first_answer(text, scores):
    return (torch.arange(len(text)) == 0) & (text.shape[1] == PROMPT + 2)


@pytest.mark.parametrize(
    ("options", "tokens", "waste"),
    [
        ({"stopping_criteria": StoppingCriteriaList([stop_first_answer])}, 4, 4 / 12),
        ({"max_new_tokens": 5, "return_dict_in_generate": True}, 4.5, 1 / 10),
        ({"num_beams": 2}, 5, 2 / 12),
        ({"eos_token_id": None, "max_new_tokens": 7, "num_beams": 2}, 7, 0),
    ],
)
def test_answers_end_where_generate_ends_them(profiler, options, tokens, waste):
    model = speaker()
    with profiler:
        answer(model, [4, 6], **options)
    assert steps(profiler) == {"generate": 1} and tokens_and_waste(profiler) == (tokens, waste)


def test_a_generate_of_the_models_own_that_has_raised_does_not_hold_the_loop(profiler, clock):
    class Own(torch.nn.Embedding):
        @torch.no_grad()
        def generate(self, text, count):
            for _ in range(count):
                clock.advance(100 * self(text).shape[0])
            return text if count > 2 else 1 / 0

    model, errors = Own(4, 4), []
    profiler.attach(model)
    for count in profiler.iterate([3, 2, 4]):
        try:
            model.generate(torch.ones(1, 1).long(), count)
        except ZeroDivisionError as error:
            errors.append(error)  # which keeps its frame
        model(torch.ones(1).long()).sum().backward()
    assert steps(profiler) == {"train": 3, "generate": 3} and phases(profiler, "generate") == {"forward": 900}
    assert streams(profiler)["train"]["phases"]["forward"]["count"] == 3


def test_a_model_that_drafts_is_part_of_the_call(profiler):
    model, draft = speaker(), speaker()
    with profiler:
        answer(model, [9], assistant_model=draft)
    assert steps(profiler) == {"generate": 1} and tokens_and_waste(profiler) == (9, 0)


def test_a_count_that_a_gpu_has_yet_to_send_is_not_waited_for(profiler, monkeypatch):
    model, queued, copy = speaker(), [], torch.Tensor.copy_

    def copy_later(target, source, non_blocking=False):
        return queued.append((target, source)) if non_blocking else copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    with profiler:
        for lengths in ([1, 3], [1, 3], [1, 9]):
            while queued:
                copy(*queued.pop())
            answer(model, lengths)
    assert streams(profiler)["generate"]["throughput"]["padding_share"] == 2 / 6  # the last never arrives


def test_it_changes_nothing_and_is_gone_afterwards(profiler):
    model = T5ForConditionalGeneration(T5Config(vocab_size=8, d_model=4, d_kv=4, d_ff=4, num_layers=1))
    before = dict(vars(GenerationMixin)), dict(vars(StoppingCriteriaList))

    def observed():
        torch.manual_seed(0)
        texts = model.generate(torch.ones(2, 3).long(), do_sample=True, decoder_start_token_id=0)
        copy = pickle.dumps(model.generate)
        return texts.tolist(), torch.rand(1), inspect.signature(model.generate), b"loopprof" in copy

    plain = observed()
    with profiler:
        assert observed() == plain
    assert (vars(GenerationMixin), vars(StoppingCriteriaList)) == before


def test_an_error_is_placed_in_it(profiler):
    with pytest.raises(ZeroDivisionError):
        model = speaker(lambda seconds: 1 / seconds, prefill_s=1)
        train(profiler, model, 3, lambda step: answer(model, [1 + (step == 2)]))
    error = load("run").to_dict()["error"]
    assert (error["stream"], error["step"], error["phase"]) == ("generate", 2, "forward")


def test_the_time_around_a_training_is_its_own_although_a_sample_came_first(profiler, clock):
    model = speaker()
    with profiler:
        answer(model, [2])
        train(profiler, model, 2, lambda _: answer(model, [2]))
        clock.advance(100)
    assert (phases(profiler), phases(profiler, "generate")) == ({"other": 100}, {})


@pytest.mark.parametrize("host", [*TRAINERS, "composer"])
def test_under_every_trainer(host, profiler, clock):
    model, calls = speaker(clock.advance, prefill_s=100, token_s=100), []
    job = job_of(host)(lambda place: place in ("forward", "callback") and calls.append(answer(model, [1, 2])))
    job.attach(profiler)
    job.run()
    assert steps(profiler)["train"] == 2 * BATCHES
    assert steps(profiler)["generate"] == len(calls) == 4 * BATCHES
    assert phases(profiler) == {} and phases(profiler, "generate") == {"forward": 200 * len(calls)}


def test_an_evaluation_that_generates(profiler):
    sizes = {"vocab_size": 8, "d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
    settings = {"predict_with_generate": True, "per_device_eval_batch_size": 2, "disable_tqdm": True}
    trainer = Seq2SeqTrainer(model, Seq2SeqTrainingArguments("out", use_cpu=True, report_to=[], **settings))
    profiler.attach(trainer)
    trainer.predict([{"input_ids": [2, 3], "labels": [4, 1]}] * 6, min_new_tokens=5, max_new_tokens=5)
    assert steps(profiler) == {"test": 3, "generate": 3} and tokens_and_waste(profiler) == (5, 0)


def test_a_trainer_that_generates_its_batches_has_rollouts(profiler, clock):
    model = speaker(clock.advance, prefill_s=100, token_s=100)

    class Generating(Trainer):  # as TRL's GRPOTrainer
        def _prepare_inputs(self, prompts):
            if self.state.global_step % 2 == 0:
                texts = answer(model, [2, 3])
                with torch.no_grad():
                    model(texts)  # a reference model
                clock.advance(1000)  # the reward
            clock.advance(4)
            return {"x": torch.ones(5, 4), "labels": torch.ones(5, 1)}

    job = with_transformers.Job(nothing, num_train_epochs=1, eval_strategy="no")
    job.host.__class__, job.host.data_collator = Generating, list
    job.attach(profiler)
    job.run()
    assert steps(profiler) == {"train": 6, "rollout": 3, "generate": 3}
    assert phases(profiler) == {} and phases(profiler, "rollout") == {"forward": 300, "other": 3000}
    assert phases(profiler, "generate") == {"forward": 900}
    train_stream = streams(profiler)["train"]
    assert train_stream["throughput"]["samples_per_s"] * train_stream["step_s"] == pytest.approx(5, rel=0.1)


def findings(profiler):
    return [(one["kind"], one["stream"]) for one in profiler.summary().to_dict()["findings"]]


@pytest.mark.usefixtures("on_a_free_machine")
def test_long_answers_that_come_and_go_or_grow_are_no_finding(profiler, clock):
    model = speaker(clock.advance, prefill_s=100, token_s=100)
    train(profiler, model, 40, lambda step: answer(model, [40 if step % 10 == 9 else 1 + step // 5]))
    assert findings(profiler) == []


@pytest.mark.usefixtures("on_a_free_machine")
def test_a_missing_cache_is_found_and_promises_no_gain(profiler, clock):
    model = speaker(clock.advance, prefill_s=100, token_s=100)
    model.generation_config.use_cache = False
    train(profiler, model, 6, lambda _: answer(model, [6, 6]))
    (found,) = profiler.summary().to_dict()["findings"]
    assert (found["kind"], found["stream"], found["subject"]) == ("recomputation", "generate", "cache")
    assert found["fix"] == {"id": "use_cache", "value": True} and found["expected_step_s"] is None
    assert found["seconds"] == pytest.approx(6 * 500 * (1 - 1 / 6), rel=0.01)


def test_the_default_schedule_traces_a_step_without_its_generation():
    profiler, recorded = Profiler(auto_schedule(), folder="run"), []
    model = speaker(lambda _: recorded.append(torch.autograd._profiler_enabled()))
    train(profiler, model, 12, lambda _: answer(model, [4]))
    assert traced_steps("run") == [[9]] and not any(recorded)
    train_stream, generate = (streams(profiler)[name] for name in ("train", "generate"))
    assert {"forward", "backward"} <= {row["phase"] for row in train_stream["operators"]}
    assert train_stream["modules"][0]["forward_s"] > 0 and generate["traced_steps"] == 0


def test_a_step_that_generates_after_its_update_is_traced_up_to_there():
    profiler, recorded = Profiler(auto_schedule(), folder="run"), []
    model = speaker(lambda _: recorded.append(torch.autograd._profiler_enabled()))
    optimizer, texts = torch.optim.SGD(model.parameters(), lr=0.0), torch.full((1, 4), WORD)
    profiler.attach(model, optimizer=optimizer)
    for _ in profiler.iterate(range(12)):
        model(texts, labels=texts).loss.backward()
        optimizer.step()
        answer(model, [2])
    assert traced_steps("run") == [[9]] and not any(recorded)


def test_a_short_job_that_only_generates_is_not_traced(warned):
    model = speaker()
    with Profiler(auto_schedule(), folder="run"):
        for _ in range(11):
            answer(model, [8])
    assert traced_steps("run") == [] and not warned


def test_torchs_schedule_traces_one_call():
    model, schedule = speaker(), torch.profiler.schedule(wait=3, warmup=1, active=1, repeat=1)
    with Profiler(schedule, trace_streams=["generate"], folder="run"):
        for _ in range(6):
            answer(model, [2])
    assert traced_steps("run") == [[4]]
