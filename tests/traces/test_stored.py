"""A run's stored digests: added up, made again from their traces when stale, or else upgraded."""

import shutil
from pathlib import Path

import msgspec
import pytest
from pytest import approx

from composer_loopprof import load
from composer_loopprof.store.schema import CycleNote
from composer_loopprof.summary import analyse
from composer_loopprof.traces import queries, stored
from composer_loopprof.traces.digest import Calls
from composer_loopprof.traces.queries import Row, query
from composer_loopprof.traces.stored import added_up
from tests.support.cuda_trace import CudaTrace

FIXTURES = Path(__file__).parents[1] / "fixtures"


def note_of(digest, path="gone"):
    facts = {"stream": "train", "epoch": 0, "rank": 0, "steps": [0, 1], "partial": False}
    return CycleNote(**facts, reason="schedule", path=path, digest=msgspec.to_builtins(digest))


def gpu_cycle(kernel_us=1000):
    trace = CudaTrace()
    for _ in trace.steps(2):
        trace.work(3000)
        trace.launch(kernel_us)
        trace.launch(500, "softmax", "aten::softmax")
        trace.item()
    return trace


def as_first_released(digest):
    """The first release kept five fields, 25 operators, and no causes of idle time."""
    largest = sorted(digest.operators, key=lambda row: -row.self_s)[:25]
    gpu = digest.gpu and {k: v for k, v in digest.gpu.items() if k not in ("idle_causes", "carried_over_s")}
    return {
        "steps": digest.steps,
        "places": digest.places,
        "operators": largest,
        "kernels": digest.kernels,
        "gpu": gpu,
    }


class Launched(Row):
    operator: str
    seconds: float


@pytest.fixture
def register():
    def launched(tree):
        return (Launched(next(kernel.operators()).name, kernel.seconds) for kernel in tree.device.kernels)

    known = dict(queries.QUERIES)
    yield lambda **options: query(Launched, **options)(launched)
    queries.QUERIES.clear()
    queries.QUERIES.update(known)


def test_a_querys_rows_are_stored_and_add_up_over_cycles_without_reading_a_trace(register, monkeypatch):
    launched = register()
    monkeypatch.delattr(stored, "digest_file")
    notes = [note_of(gpu_cycle(length).digest(), gpu_cycle(length).write()) for length in (1000, 2000)]
    rows = [(row.operator, row.count, row.seconds) for row in added_up(notes, Path()).rows(launched)]
    assert rows == [("aten::mm", 4, approx(0.006)), ("aten::softmax", 4, approx(0.002))]


def test_a_new_or_changed_query_runs_on_an_old_run_that_has_all_its_traces(register):
    register()
    trace = gpu_cycle()
    kept, removed = note_of(trace.digest(), trace.write()), note_of(trace.digest())
    launched = register(version=2)
    assert [row.count for row in added_up([kept], Path()).rows(launched)] == [2, 2]
    assert added_up([kept, removed], Path()).rows(launched) is None


@pytest.mark.parametrize("old", [as_first_released, lambda digest: {}], ids=["stale", "missing"])
def test_a_digest_is_made_again_from_its_trace(old):
    trace = gpu_cycle()
    note = note_of(old(trace.digest()), trace.write())
    assert added_up([note], Path()) == added_up([note_of(trace.digest())], None)


@pytest.mark.parametrize("fate", ["removed", "cut short", "overwritten by another run", "outside the folder"])
def test_without_its_trace_an_old_digest_is_upgraded_and_shows_only_what_it_measured(fate):
    trace = gpu_cycle()
    old, path = as_first_released(trace.digest()), Path(trace.write("run/trace.json"))
    if fate == "cut short":
        path.write_bytes(trace.content()[:-50])
    elif fate == "overwritten by another run":
        gpu_cycle(9000).write(path)
    else:
        path.rename("elsewhere.json")
    if fate == "outside the folder":
        path.symlink_to("../elsewhere.json")
    digest = added_up([note_of(old, "trace.json")], Path("run"))
    assert digest.measured_gpu == old["gpu"]
    assert digest.gpu["idle_causes"]["other"] == old["gpu"]["idle_s"]
    assert digest.gpu_detail.own_work_s == approx(trace.digest().gpu_detail.own_work_s)


def test_a_run_of_the_first_release_gains_what_only_later_digests_have():
    shutil.copytree(FIXTURES / "format1", "run")
    assert analyse("run", None, None).digests["train"].steps_s > 0
    shutil.rmtree("run/torch_traces")
    assert load("run").to_dict()["streams"]["train"]["operators"]


def cycle(microseconds):
    """The digest of a trace in which each operator ran once."""
    trace = CudaTrace()
    for name, length in microseconds.items():
        trace.work(length, name)
    return trace.digest()


OTHERS = {f"op{number}": 10 + number for number in range(30)}
CYCLES = [{**OTHERS, "slow at first": 900}, {**OTHERS, "slow at first": 1}]


def test_an_operator_is_counted_in_every_cycle_however_small():
    merged = added_up([note_of(cycle(times)) for times in CYCLES], None)
    assert len(merged.operators) == 31 and {row.count for row in merged.operators} == {2}


def test_an_operator_that_a_cut_digest_lacks_is_left_out():
    merged = added_up([note_of(as_first_released(cycle(times))) for times in CYCLES], None)
    assert len(merged.operators) == 24 and {row.count for row in merged.operators} == {2}


def test_a_large_operator_stays_though_another_place_of_its_phase_was_cut():
    small = [Calls(("forward",), name, 1, 0.001) for name in list(OTHERS)[:25]]
    large = Calls(("forward", "backbone"), "convolution", 4, 2.0)
    assert large in added_up([note_of({"operators": [*small, large]})], None).operators
