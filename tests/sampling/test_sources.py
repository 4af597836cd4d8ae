"""A record has the text and the loops of the code that ran, whatever becomes of its files."""

import importlib
import linecache
import os
import sys
import time
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from msgspec import structs

from composer_loopprof import Profiler, load
from composer_loopprof.record import attempt_parts
from composer_loopprof.record.sampling import sources
from composer_loopprof.record.sampling.frames import code_id
from composer_loopprof.record.sampling.sources import SourceFiles
from composer_loopprof.store.schema import Frame

from .jobs import train
from .planted import Slow, with_a_worker
from .test_findings import of_kind

MODEL = """\
import torch

class Gate(torch.nn.Linear):
    def forward(self, rows):
        gated = []
        for row in super().forward(rows):
            gated.append(row * row.mean().sigmoid())  # é
        return torch.stack(gated)
"""
LINE = ("gated.append(row * row.mean().sigmoid())  # é", [(6, 7)])
FILE = Path("users_model.py")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Writes the user's module, unless it is in the archive, and imports it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "code.zip")

    def write_and_import(text=MODEL, encoding="utf-8"):
        if text:
            FILE.write_text(text, encoding)
        sys.modules.pop(FILE.stem, None)
        importlib.invalidate_caches()
        return importlib.import_module(FILE.stem)

    yield write_and_import
    sys.modules.pop(FILE.stem, None)


def described(files, code, line=7):
    source = files.source(Frame(code.co_filename, line, code.co_name, ""), code_id(code))
    return source and (source.text, source.loops)


def read_early():
    list((files := SourceFiles()).read_loaded())
    return files


def test_a_report_is_the_same_after_edits_during_the_run_and_after_it(profiler, planted, imported):
    text = MODEL.replace("mean()", "mean(Slow(40e-6))")
    module = imported(text)
    module.Slow, model = Slow, module.Gate(4, 4)
    report = train(profiler, [torch.ones(100, 4)] * 40, lambda step: FILE.write_text("\n" + text), model)
    [found] = of_kind(report, "small_operators")
    assert found["where"]["line"] == 7 and text.splitlines()[6].strip() in found["evidence"]
    before = load("run").to_dict()
    FILE.unlink()
    assert load("run").to_dict() == before


def test_a_workers_line_is_found_in_a_file_that_was_edited_before_the_run(
    profiler, planted, imported, monkeypatch
):
    module = imported(text := "import time\ndef read(seconds):\n    time.sleep(seconds)\n")
    FILE.write_text("import math\n" + text)
    report = train(
        profiler, with_a_worker([torch.ones(4)] * 20, lambda s: module.read(Slow(s)), 0.03, 0.03, monkeypatch)
    )
    hot = next(line for line in report["streams"]["train"]["hot_lines"] if line["function"] == "read")
    assert (hot["process"], hot["line"], hot["source"]) == ("worker", 3, "time.sleep(seconds)")


def test_a_line_that_was_edited_before_a_resume_has_no_text(planted, imported, monkeypatch):
    text = "from tests.sampling.planted import spend\ndef read(step):\n    spend(0.03)\n    spend(0.02)\n"
    header = attempt_parts._header
    monkeypatch.setattr(
        attempt_parts, "_header", lambda *given: structs.replace(header(*given), resumed=True)
    )
    for version in (text, text.replace("0.03", "0.04")):
        train(Profiler(folder="run", trace_streams=[]), [torch.ones(4)] * 15, imported(version).read)
    lines = load("run").to_dict()["streams"]["train"]["hot_lines"]
    texts = {line["line"]: line["source"] for line in lines if line["function"] == "read"}
    assert texts == {3: None, 4: "spend(0.02)"}


@pytest.mark.parametrize("edited", [MODEL.replace("sigmoid", "tanh"), "def broken(:", ""])
def test_a_function_that_is_edited_has_the_text_that_was_read_early_or_none(imported, edited):
    code, early = imported().Gate.forward.__code__, read_early()
    FILE.write_text(edited)
    os.utime(FILE, (0, 0))  # as `rsync -t` may leave it
    assert described(early, code) == LINE
    assert described(read_early(), code) is None


def test_a_function_that_has_only_moved_keeps_its_text_and_line_numbers(imported):
    code = imported().Gate.forward.__code__
    FILE.write_text("import math\n\n" + MODEL)
    assert described(read_early(), code) == LINE


def test_a_module_that_is_loaded_again_has_its_new_text(imported):
    imported()
    early = read_early()
    code = imported(MODEL.replace("sigmoid", "tanh")).Gate.forward.__code__
    assert "tanh" in described(early, code)[0]


def test_rewritten_code_has_text_only_from_a_file_that_is_older_than_the_process(imported, monkeypatch):
    code = imported().Gate.forward.__code__.replace(co_name="rewritten")
    assert described(read_early(), code) is None
    monkeypatch.setattr(sources, "_PROCESS_BEGAN", time.time() + 1)
    early = read_early()
    monkeypatch.setattr(sources, "_PROCESS_BEGAN", 0)
    FILE.write_text("\n" + MODEL)
    assert described(early, code) == LINE


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MODEL, "utf-8-sig"),
        (MODEL.replace("\n\n", "\n\f\n").replace("\n", "\r\n"), "utf-8"),
        ("# coding: latin-1\n" + MODEL.replace("\n\n", "\n"), "latin-1"),
    ],
)
def test_a_file_is_decoded_as_python_does(imported, text, encoding):
    code = imported(text, encoding).Gate.forward.__code__
    assert described(read_early(), code) == LINE and code.co_filename not in linecache.cache


def test_a_module_in_a_zip_archive(imported):
    with zipfile.ZipFile("code.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(FILE.name, MODEL)
    code = imported(None).Gate.forward.__code__
    assert "code.zip" in code.co_filename and described(SourceFiles(), code) == LINE


def test_a_notebooks_cell():
    name = pytest.importorskip("IPython.core.compilerop").CachingCompiler().cache(MODEL)
    exec(compile(MODEL, name, "exec"), names := {})
    assert described(SourceFiles(), names["Gate"].forward.__code__) == LINE


def test_a_line_is_masked_as_a_part_of_its_statement(imported):
    code = imported('def f():\n    login(\n        "bob",\n        "sesame", slow(),\n    )\n').f.__code__
    assert described(SourceFiles(), code, line=4) == ('"***", slow(),', [])


def test_reading_a_file_repeats_none_of_its_warnings(imported):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        code = imported(MODEL + 'odd = "\\d" is 1\n').Gate.forward.__code__
        count, filters = len(caught), list(warnings.filters)
        assert described(SourceFiles(), code) == LINE
        assert len(caught) == count > 0 and warnings.filters == filters
