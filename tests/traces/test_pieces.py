"""A trace that is read piece by piece has the tree of one that is read whole."""

import gc
import gzip
import json
from pathlib import Path

import pytest
import torch

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.traces import pieces, trace_file
from composer_loopprof.traces.digest import digest
from composer_loopprof.traces.folder import digest_file
from composer_loopprof.traces.tree import Tree
from tests.support.traces import trace_paths


@pytest.fixture
def text(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    with Profiler(cyclic_schedule(), folder="run", quiet=True) as profiler, profiler.attach(model):
        for batch in profiler.iterate([torch.ones(4, 8)] * 6):
            model(batch).sum().backward()
    monkeypatch.setattr(pieces, "PIECE_BYTES", 3000)
    return trace_paths("run")[0].read_text()


def with_events_in_arguments(text):
    trace = json.loads(text)
    for event in trace["traceEvents"]:
        event.setdefault("args", {})["others"] = [{"name": 1}] * 20
    return json.dumps(trace)


FORMS = {
    "as written": str,
    "an array": lambda text: json.dumps(json.loads(text)["traceEvents"], indent=2),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "header last": lambda text: json.dumps({"traceEvents": [], **json.loads(text)}),
    "events in arguments": with_events_in_arguments,
}


def test_each_form_gives_the_same_arguments_and_digest(text):
    for name, form in FORMS.items():
        Path("trace.json.gz").write_bytes(gzip.compress(form(text).encode()))
        trace = trace_file.read("trace.json.gz")
        whole, pieced = Tree(trace.header, trace.events), pieces.read_tree("trace.json.gz")
        assert whole.calls and [span.args for span in pieced.spans] == [span.args for span in whole.spans]
        assert digest(pieced) == digest(whole), name


def test_a_file_that_is_cut_short_is_refused_by_name(text):
    Path("cut.json").write_text(text[: len(text) // 2])
    with pytest.raises(ValueError, match=r"cut\.json cannot be read as a trace"):
        pieces.read_tree("cut.json")


def test_reading_leaves_the_garbage_collector_on_even_if_it_fails():
    Path("cut.json").write_text("[{")
    with pytest.raises(ValueError):
        digest_file("cut.json")
    assert gc.isenabled()


def test_damaged_compression_is_refused_by_name(text):
    packed = gzip.compress(text.encode())
    for content in (packed[:-100], packed[:10] + b"\xff" * 50 + packed[60:], packed[:-8] + bytes(8)):
        Path("bad.json.gz").write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.json\.gz cannot be read as a trace"):
            pieces.read_tree("bad.json.gz")
