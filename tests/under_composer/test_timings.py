import csv
import io
import json
import logging
import shlex

import pytest
from composer import Algorithm, Callback, DataSpec, Evaluator, Event
from composer.loggers import InMemoryLogger
from pytest import approx
from torch.utils.data import DataLoader, DistributedSampler

from composer_loopprof import Profiler, ProfilerAction, cyclic_schedule, load
from tests.support.composer_job import At, Samples, loader, trainer

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

DELAYS = {"data": 100, "forward": 200, "loss": 300, "backward": 400, "optimizer": 500, "a": 600, "b": 700}


class Slow(Callback):
    def __init__(self, clock, seconds):
        self.clock, self.seconds = clock, seconds

    def batch_end(self, state, logger):
        self.clock.advance(self.seconds)


class SlowAlgorithm(Algorithm):
    def __init__(self, clock):
        self.clock = clock

    def match(self, event, state):
        return event == Event.AFTER_LOSS

    def apply(self, event, state, logger):
        self.clock.advance(50)


def untraced(**arguments):
    return Profiler(trace_streams=[], **arguments)


def totals(stream):
    return {name: row["total_s"] for name, row in stream["phases"].items() if row["total_s"] > 10}


def calls(stream):
    return {(row["name"], row["event"]): row for row in stream["callbacks"]}


@pytest.mark.parametrize("microbatches", [False, True])
def test_planted_delays_come_back_under_their_names(clock, microbatches):
    def plant(place):
        clock.advance(DELAYS.get(place, 0))

    profiler = Profiler()
    batches = loader(12, plant)
    job = trainer(
        profiler,
        on=plant,
        train_dataloader=type(batches)(batches.dataset, batch_size=2),
        device_train_microbatch_size=1 if microbatches else 2,
        callbacks=[Slow(clock, 800), Slow(clock, 900)],
        algorithms=[SlowAlgorithm(clock)],
        eval_dataloader=[Evaluator(label=name, dataloader=loader(3, plant, name)) for name in "ab"],
    )
    began = clock()
    job.fit()
    wall = (clock() - began) / 1e9

    streams, passes = load("run").to_dict()["streams"], 12 if microbatches else 6
    model = {phase: passes * DELAYS[phase] for phase in ("forward", "loss", "backward")}
    expected = {"data": 1200, **model, "optimizer": 3000, "callbacks": 6 * 1700 + passes * 50}
    expected["other"] = 1300  # Composer begins by reading one batch of each evaluator, and drops it
    assert streams["train"]["between_events"][0]["name"] == "replaying batches"
    assert totals(streams["train"]) == approx(expected, rel=0.01)
    assert totals(streams["a"]) == approx({"data": 1800, "forward": 600}, rel=0.01)
    assert totals(streams["b"]) == approx({"data": 2100, "forward": 600}, rel=0.01)
    rows = calls(streams["train"])
    assert rows["Slow", "batch_end"]["mean_s"] == approx(800, rel=0.01)
    assert rows["Slow#2", "batch_end"]["mean_s"] == approx(900, rel=0.01)
    assert rows["SlowAlgorithm", "after_loss"]["count"] == passes
    walls = {name: stream["wall_s"] for name, stream in streams.items()}
    assert walls == approx({"train": sum(expected.values()), "a": 2400, "b": 2700}, rel=0.01)
    assert sum(stream["wall_s"] for stream in streams.values()) == approx(wall, rel=0.001)


def test_transfers_metrics_checkpoints_and_gaps_have_their_own_rows(clock, monkeypatch):
    job = trainer(
        untraced(),
        on=lambda place: clock.advance(100 * (place == "metrics")),
        save_folder="checkpoints",
        save_interval="3ba",
    )

    def slowed(owner, name, seconds):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (clock.advance(seconds), original(*a, **k))[1])

    slowed(type(job.state.device), "batch_to_device", 200)
    slowed(type(job.state), "state_dict", 3000)
    slowed(type(job), "_accumulate_time_across_ranks", 400)
    job.fit()

    train = load("run").to_dict()["streams"]["train"]
    found = totals(train)
    assert sum(row["total_s"] for row in train["between_events"]) == approx(found.pop("other"), rel=0.01)
    assert found == approx({"metrics": 600, "to_device": 1200, "checkpoint": 6000}, rel=0.02)


def test_a_rows_statistics(clock):
    seconds = [300, 100, 200, 900, 500]
    callback = At("batch_start", lambda state: clock.advance(seconds[int(state.timestamp.batch)]))
    trainer(untraced(), 5, callbacks=[callback]).fit()
    row = calls(load("run").to_dict()["streams"]["train"])["At", "batch_start"]
    expected = {"count": 5, "total_s": 2000, "mean_s": 400, "std_s": 316.2, "p50_s": 300, "p95_s": 820}
    expected |= {"min_s": 100, "min_step": 1, "max_s": 900, "max_step": 3}
    assert {key: row[key] for key in expected} == approx(expected, rel=0.01)


def test_traced_steps_count_in_totals_and_not_in_percentiles(clock):
    slow = At("batch_start", lambda state: clock.advance(1000 if state.timestamp.batch < 5 else 100))
    trainer(Profiler(cyclic_schedule()), 7, callbacks=[slow]).fit()
    row = load("run").to_dict()["streams"]["train"]["phases"]["callbacks"]
    assert (row["total_s"], row["p99_s"]) == approx((5200, 100), rel=0.02)


def test_a_marker_takes_no_time_from_its_phase_unless_it_is_named_after_one(clock):
    profiler = untraced()

    def mark(place):
        if place == "forward":
            for name, seconds in (("attention", 100), ("loss", 200)):
                with profiler.marker(name):
                    clock.advance(seconds)

    trainer(profiler, on=mark).fit()
    train = load("run").to_dict()["streams"]["train"]
    assert totals(train) == approx({"forward": 600, "loss": 1200}, rel=0.01)
    assert [(row["name"], row["total_s"]) for row in train["markers"]] == [("attention", approx(600, 0.01))]


def test_evaluation_and_prediction_alone(clock):
    def plant(place):
        clock.advance(DELAYS.get(place, 0))

    job = trainer(untraced(), on=plant)
    job.eval(loader(3, plant))
    job.predict(loader(4, plant, sized=False))
    streams = load("run").to_dict()["streams"]
    assert {name: stream["steps"] for name, stream in streams.items()} == {"eval": 3, "predict": 4}
    assert totals(streams["eval"]) == approx({"data": 300, "forward": 600}, rel=0.01)
    assert totals(streams["predict"]) == approx({"data": 400, "forward": 800}, rel=0.01)


def test_each_pass_goes_to_the_loggers_and_the_log(clock, caplog):
    memory = InMemoryLogger()
    caplog.set_level(logging.INFO, "composer_loopprof")
    arguments = {"loggers": [memory], "max_duration": "2ep", "eval_dataloader": loader(2)}
    trainer(untraced(), on=lambda place: clock.advance(100 * (place == "forward")), **arguments).fit()
    assert [value for _, value in memory.data["loopprof/train/forward_s"]] == approx([600, 600], rel=0.01)
    assert [value for _, value in memory.data["loopprof/eval/forward_s"]] == approx([200, 200], rel=0.01)
    lines = [record.getMessage() for record in caplog.records if record.name == "composer_loopprof"]
    assert len(lines) == 4 and "train #1: 6 steps" in lines[-1] and "forward 100%" in lines[-1]


def test_the_closing_table_and_command(capsys):
    trainer(Profiler(cyclic_schedule()), run_name="my run").fit()
    printed = capsys.readouterr().err
    assert "train: 6 steps" in printed and "backward" in printed
    assert shlex.split(printed.splitlines()[-1])[-3:] == ["tensorboard", "--logdir", "my run"]


def test_summary_works_at_any_time():
    profiler, seen = Profiler(), []
    assert "No step has been timed" in str(profiler.summary())
    look = At("batch_start", lambda state: seen.append(state.profiler.summary()))
    trainer(profiler, 4, callbacks=[look]).fit()
    assert [summary.to_dict()["streams"]["train"]["steps"] for summary in seen] == [0, 1, 2, 3]
    assert all("train" in str(summary) for summary in seen)
    assert profiler.summary().to_dict()["streams"] == load("run").to_dict()["streams"]


@pytest.mark.parametrize("batches", [1, 6])
def test_report_formats(loopprof, batches):
    callback = type("A" * 150, (At,), {})("batch_end", lambda state: sum(range(100_000)))
    trainer(Profiler(lambda _: ProfilerAction.ACTIVE), batches, callbacks=[callback]).fit()

    status, text, _ = loopprof("report", "run")
    assert status == 0 and "forward" in text and "nan" not in text.lower().split()
    assert max(map(len, text.splitlines())) <= 100
    forward = json.loads(loopprof("report", "run", "--format", "json")[1])["streams"]["train"]["phases"][
        "forward"
    ]
    assert forward["count"] == batches and (forward["std_s"] is None) == (batches == 1)
    rows = csv.DictReader(io.StringIO(loopprof("report", "run", "--format", "csv")[1]))
    assert [float(row["total_s"]) for row in rows if row["name"] == "forward"] == [approx(forward["total_s"])]


def test_names_stay_text_in_the_terminal_and_in_csv(loopprof):
    profiler = untraced()
    names = ["=1+1", "[/bold]", "</script><b>", "\x1b[2Jgone"]
    mark = At("batch_end", lambda _: [profiler.marker(name)(print)(end="") for name in names])
    trainer(profiler, callbacks=[mark]).fit()
    text = loopprof("report", "run")[1]
    assert all(name in text for name in names[:3]) and "\x1b" not in text
    rows = csv.DictReader(io.StringIO(loopprof("report", "run", "--format", "csv")[1]))
    assert {row["name"] for row in rows if row["kind"] == "marker"} == {"'=1+1", *names[1:3], r"\x1b[2Jgone"}


@pytest.mark.parametrize("kind", ["batch_transforms", "microbatch_transforms"])
def test_a_data_specs_transforms_are_data(clock, kind):
    spec = DataSpec(loader(20), **{kind: lambda batch: clock.advance(100) or batch})
    trainer(untraced(), train_dataloader=spec, max_duration="2ep").fit()
    report = load("run").to_dict()
    assert totals(report["streams"]["train"]) == approx({"data": 4000}, rel=0.01)
    assert "DataSpec's transforms" in report["findings"][0]["advice"]


def test_the_trainers_collectives_are_no_data_wait(clock, monkeypatch):
    monkeypatch.setattr("composer.utils.dist.all_reduce", lambda *_, **__: clock.advance(100))
    sampler = DistributedSampler(samples := Samples(3), num_replicas=1, rank=0)
    job = trainer(profiler := untraced(), eval_dataloader=DataLoader(samples, sampler=sampler))
    job.fit()
    job.predict(loader(2))
    for stream in profiler.summary().to_dict()["streams"].values():
        assert list(totals(stream)) == ["other"]


def test_an_evaluator_labelled_train_has_its_own_stream():
    trainer(untraced(), eval_dataloader=Evaluator(label="train", dataloader=loader(2))).fit()
    streams = load("run").to_dict()["streams"]
    assert {name: stream["steps"] for name, stream in streams.items()} == {"train": 6, "train_eval": 2}
