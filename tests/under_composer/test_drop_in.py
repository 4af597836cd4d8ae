"""What was written for composer.profiler works after one changed import."""

import inspect
from collections import Counter, defaultdict
from pathlib import Path

import composer.profiler
import pytest
from composer.loggers import LoggerDestination
from pytest import approx

import composer_loopprof
from composer_loopprof import JSONTraceHandler, Profiler, ProfilerAction, cyclic_schedule, load
from tests.support.composer_job import At, trainer
from tests.support.traces import names, read_json, trace_paths, traced_steps

EVERY_THIRD = cyclic_schedule(warmup=1, active=2, repeat=0)


def files(folder):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return sorted(str(path.relative_to(folder)) for path in found)


@pytest.mark.parametrize(
    "name",
    ["Profiler", "Profiler.marker", "JSONTraceHandler", "cyclic_schedule"]
    + [f"Marker.{method}" for method in ("start", "finish", "instant", "counter", "__call__")]
    + [f"TraceHandler.{method}" for method in dir(composer.profiler.TraceHandler) if "process_" in method],
)
def test_signatures_match_composers(name):
    def parameters(module):
        owner, _, member = name.partition(".")
        found = getattr(getattr(module, owner), member) if member else getattr(module, owner)
        return list(inspect.signature(found).parameters.values())

    theirs, ours = parameters(composer.profiler), parameters(composer_loopprof)
    for their, our in zip(theirs, ours[: len(theirs)], strict=True):
        assert (our.name, our.kind) == (their.name, their.kind)
        if our.name == "actions":
            assert tuple(map(ProfilerAction, their.default)) == our.default
        elif their.default is not their.empty and our.name != "torch_prof_folder":  # a subfolder per cycle
            assert our.default == their.default
    assert all(extra.default is not extra.empty for extra in ours[len(theirs) :])


def script(module, run_name):
    """As users write it for Composer; `module` stands for the import line."""
    heard = []

    class Listener(module.TraceHandler):
        def process_duration_event(self, name, categories, is_start, timestamp, wall_clock_time_ns):
            if name == "mine":
                heard.append(("span", list(categories), is_start, int(timestamp.batch)))

        def process_instant_event(self, name, categories, timestamp, wall_clock_time_ns):
            heard.append(("instant", name, int(timestamp.batch)))

        def process_counter_event(self, name, categories, timestamp, wall_clock_time_ns, values):
            if name == "mine":
                heard.append(("counter", values))

        def init(self, state, logger):
            heard.append("init")

        def epoch_end(self, state, logger):
            heard.append("epoch_end")

    def mark(state):
        actions = [module.ProfilerAction.ACTIVE, module.ProfilerAction.ACTIVE_AND_SAVE]
        marker = state.profiler.marker("mine", actions, record_instant_on_start=True, categories=["user"])
        with marker:
            marker.counter({"value": 2})

    profiler = module.Profiler(
        schedule=module.cyclic_schedule(skip_first=0, wait=1, warmup=1, active=2, repeat=2),
        trace_handlers=[module.JSONTraceHandler(folder="{run_name}/composer", overwrite=True), Listener()],
        torch_prof_folder="{run_name}/torch",
        torch_prof_filename="rank{rank}.ep{epoch}.{batch}.pt.trace.json",
        torch_prof_overwrite=True,
        torch_prof_use_gzip=True,
        torch_prof_memory_filename=None,
    )
    job = trainer(profiler, 10, callbacks=[At("before_forward", mark)], run_name=run_name)
    job.fit()
    job.close()
    return heard


def test_one_script_runs_with_either_import():
    ours, theirs = script(composer_loopprof, "ours"), script(composer.profiler, "theirs")
    expected = ["init"]
    for batch in (2, 3, 6, 7):
        start, end = (("span", ["user"], is_start, batch) for is_start in (True, False))
        expected += [start, ("instant", "mine", batch), ("counter", {"value": 2}), end]
    assert ours == [*expected, "epoch_end"]
    assert all(call in theirs for call in ours)  # Composer also ends spans that it never began
    assert files("ours/torch") == files("theirs/torch")
    assert files("ours/composer") == files("theirs/composer")
    assert traced_steps("ours/torch") == [[2, 3], [6, 7]]

    def loop_events(run):
        events = read_json(f"{run}/composer/merged_trace.json")
        return {e["name"] for e in events if e["ph"] == "B" and e["name"].startswith(("event/", "mine"))}

    assert {"event/epoch", "event/batch", "event/forward", "mine"} <= loop_events("ours")
    assert loop_events("theirs") - loop_events("ours") <= {"event/load", "event/fit", "event/iteration"}


def test_json_files_have_matched_pairs_on_the_operators_clock():
    handler = JSONTraceHandler()
    trainer(Profiler(EVERY_THIRD, handler), callbacks=[At("batch_end", lambda _: None)]).fit()
    assert files("run/traces") == ["ep0-ba3-rank0.json", "ep0-ba6-rank0.json", "merged_trace.json"]
    assert [int(timestamp.batch) for timestamp, _ in handler.saved_traces] == [3, 6]

    events = read_json("run/traces/merged_trace.json")
    opened, closed = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "B":
            opened[event["tid"]].append(event)
        elif event["ph"] == "E":
            begin = opened[event["tid"]].pop()
            assert begin["name"] == event["name"]
            closed[event["name"]].append((begin["ts"], event["ts"]))
    assert not any(opened.values())
    assert len(closed["event/batch"]) == len(closed["callback/At/event/batch_end"]) == 4
    operators = [event["ts"] for event in events if event["name"] == "aten::tanh"]
    for (start, end), operator in zip(closed["event/batch"], operators, strict=True):
        assert start < operator < end


def test_composers_own_schedule_actions_and_handler():
    schedule = composer.profiler.cyclic_schedule(wait=1, warmup=1, active=2, repeat=0)
    trainer(Profiler(schedule, [composer.profiler.JSONTraceHandler()]), max_duration="2ep").fit()
    assert traced_steps("run") == [[2, 3], [8, 9]]
    assert len(files("run/traces")) == 3


def test_placeholders():
    name = "{run_name}-r{rank}of{world_size}-l{local_rank}-n{node_rank}"
    name += "-ep{epoch}-{batch_in_epoch}-s{sample}.json"
    profiler = Profiler(cyclic_schedule(), torch_prof_folder="traces", torch_prof_filename=name)
    trainer(profiler, max_duration="2ep").fit()
    assert files("traces") == ["run-r0of1-l0-n0-ep0-5-s5.json", "run-r0of1-l0-n0-ep1-5-s11.json"]


def test_only_the_newest_traces_are_kept():
    handler = JSONTraceHandler(num_traces_to_keep=1)
    trainer(Profiler(EVERY_THIRD, handler, torch_prof_num_traces_to_keep=2), 12).fit()
    assert traced_steps("run") == [[7, 8], [10, 11]]
    assert len(list(Path("run/torch_traces").iterdir())) == len(load("run").to_dict()["traces"]) == 2
    assert files("run/traces") == ["ep0-ba12-rank0.json", "merged_trace.json"]
    merged = Counter((event["ph"], event["name"]) for event in read_json("run/traces/merged_trace.json"))
    assert merged["B", "event/batch"] == 8


@pytest.mark.parametrize("flags", [{}, {"torch_prof_with_stack": True, "torch_prof_record_shapes": True}])
def test_the_memory_timeline_needs_no_export_of_torchs(flags, warned, monkeypatch):
    monkeypatch.delattr("torch.profiler.profiler._KinetoProfile.export_memory_timeline")
    trainer(Profiler(torch_prof_memory_filename="rank{rank}.{batch}.memory.html", **flags)).fit()
    [page] = (path.read_text() for path in Path("run").rglob("rank0.5.memory.html"))
    assert "</span> activations" in page and "</span> gradients" in page and "V0.0h" in page
    assert "aten::addmm" in names(*trace_paths("run"))
    assert not warned


class Uploads(LoggerDestination):
    def __init__(self):
        self.sizes = {}

    def upload_file(self, state, remote_file_name, file_path, *, overwrite):
        self.sizes[remote_file_name] = file_path.stat().st_size


def test_files_are_uploaded_through_the_trainers_loggers_before_they_are_removed():
    uploads = Uploads()
    profiler = Profiler(EVERY_THIRD, JSONTraceHandler(), torch_prof_num_traces_to_keep=0)
    trainer(profiler, loggers=[uploads]).fit()
    assert sorted(uploads.sizes) == [
        "run/torch_traces/rank0.3.pt.trace.json",
        "run/torch_traces/rank0.6.pt.trace.json",
        "run/traces/ep0-ba3-rank0.json",
        "run/traces/ep0-ba6-rank0.json",
        "run/traces/merged_trace.json",
    ]
    assert uploads.sizes["run/traces/merged_trace.json"] == approx(
        Path("run/traces/merged_trace.json").stat().st_size
    )
    assert not trace_paths("run")
