"""Files as people save and hand over: the result of a clean trace, or one line that names the cause."""

import bz2
import gzip
import io
import json
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from benchmarks.simulated import write_run
from composer_loopprof import load
from tests.cli.test_trace_files import assert_refused
from tests.support.cuda_trace import CudaTrace
from tests.support.traces import spans


def text_of(rank):
    trace = CudaTrace(rank, 2)
    for _ in trace.steps(2):
        trace.launch(9000, "gemm_é")
        trace.all_reduce(1000)
        trace.synchronize()
    return json.dumps(json.loads(trace.content()), indent=2, ensure_ascii=False)


TEXT = text_of(0)
CLEAN = TEXT.encode()
SAVED_AGAIN = {
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell's redirection": lambda text: f"\ufeff{text}\n".replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "gzipped under its old name": lambda text: gzip.compress(text.encode()),
    "gzipped UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
}


@pytest.mark.parametrize("saved", SAVED_AGAIN.values(), ids=SAVED_AGAIN)
def test_a_trace_that_was_saved_again_gives_the_same_results(loopprof, saved):
    def results(save):
        Path("a.json").write_bytes(save(TEXT))
        Path("b.json.gz").write_bytes(save(text_of(1)))
        return [
            loopprof(*command, path)
            for command in (["report", "--format=json"], ["merge"])
            for path in ("a.json", ".")
        ]

    clean = results(str.encode)
    assert results(saved) == clean and [status for status, _, _ in clean] == [0] * 4
    trace = load(".").to_dict()["trace"]
    assert trace["ranks"] == [0, 1] and "gemm_é" in str(trace["kernels"])


def test_a_name_that_torch_left_unescaped_is_mended_with_windows_line_ends(loopprof):
    event = '  {\n    "ph": "X", "cat": "cpu_op", "name": "a "b"", "pid": 1, "tid": 1, "ts": 1, "dur": 2\n  }'
    Path("t.json").write_text(f'{{"traceEvents": [\n{event}\n]}}', newline="\r\n")
    loopprof("merge", "t.json", "-o", "merged.json")
    assert [span["name"] for span in spans("merged.json")] == ['a "b"']


def written_by(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zip_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("trace.json", CLEAN)


def tar_archive(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("trace.json"))


UNUSABLE = {
    "empty": (b"", "it is empty"),
    "empty, from an editor": ("\r\n".encode("utf-16"), "it is empty"),
    "cut": (CLEAN[:-200], "it is cut short"),
    "cut UTF-16": (TEXT.encode("utf-16")[:-201], "it is cut short"),
    "cut gzip": (gzip.compress(CLEAN)[:-50], "it is cut short"),
    "pickle": (pickle.dumps({"traceEvents": []}), "it is a Python pickle"),
    "checkpoint": (written_by(lambda file: torch.save({}, file)), "it was written by torch.save"),
    "zip": (written_by(zip_archive), "it is a zip archive"),
    "tar": (written_by(tar_archive), "it is a tar archive"),
    "bzip2": (bz2.compress(CLEAN), "it is compressed, and not with gzip"),
    "gzipped twice": (gzip.compress(gzip.compress(CLEAN)), "it was gzipped twice"),
    "web page": (b"\n<!DOCTYPE html>", "it is HTML"),
    "Git LFS": (b"version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer"),
    "table": (b"Name  Self CPU %\naten::mm  80%", "it is not JSON"),
    "JSON Lines": (b'{"loss": 2}\n{"loss": 1}\n', "more text follows its JSON"),
    "settings": (b'{"lr": 0.1}', "it is JSON, but has no traceEvents"),
    "list": (b'[{"loss": 2}]', "it is JSON, but no Chrome trace"),
}


@pytest.mark.parametrize("command", ["report", "merge", "compare"])
@pytest.mark.parametrize(("content", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_a_file_that_cannot_be_used_says_why(loopprof, command, content, cause):
    Path("a.pt.trace.json").write_bytes(content)
    for path in ("a.pt.trace.json", "."):
        assert_refused(loopprof(command, path), f"a.pt.trace.json cannot be read as a trace: {cause}")


@pytest.mark.parametrize("kind", ["empty", "cut", "cut gzip", "pickle", "zip", "Git LFS"])
def test_a_rank_whose_file_cannot_be_used_does_not_vanish(loopprof, kind):
    content, cause = UNUSABLE[kind]
    Path("rank0.json").write_bytes(CLEAN)
    Path("rank1.json").write_bytes(content)
    Path("config.json").touch()
    status, _, error = loopprof("report", ".")
    assert status == 0 and f"rank1.json cannot be read as a trace: {cause}" in error and "config" not in error
    assert_refused(loopprof("merge", "."), cause)


@pytest.mark.parametrize("command", ["report", "merge", "compare"])
def test_a_folder_without_traces_says_what_was_looked_for(loopprof, command):
    Path("traces.zip").write_bytes(UNUSABLE["zip"][0])
    assert_refused(loopprof(command, "."), "an archive must be unpacked first")
    Path("unpacked").mkdir()
    Path("unpacked/a.json").write_bytes(CLEAN)
    assert_refused(loopprof(command, "."), "did you mean unpacked?")


def test_one_file_of_a_record_points_at_its_run_folder(loopprof):
    [record] = Path(write_run("run", steps=10)).rglob("*.record")
    assert_refused(loopprof("report", shutil.copy(record, ".")), "give the run folder")


def test_compare_sets_no_run_against_plain_traces(loopprof):
    Path("a.json").write_bytes(CLEAN)
    assert_refused(
        loopprof("compare", write_run("run", steps=10), "a.json"), "B is plain traces and A is not"
    )


def write_spans(category, *names):
    events = [
        {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": 1, "dur": 2} for name in names
    ]
    Path("t.json").write_text(json.dumps({"traceEvents": events}))


def test_another_tools_trace_has_no_report_but_can_be_merged(loopprof):
    write_spans("work", "a", "b")
    assert_refused(loopprof("report", "t.json"), "it holds 2 spans, but none of torch.profiler's")
    assert loopprof("merge", "t.json", "-o", "merged.json")[0] == 0 and len(spans("merged.json")) == 2


def test_a_trace_without_spans_says_so(loopprof):
    write_spans("work")
    assert_refused(loopprof("report", "t.json"), "it holds no spans")
    status, _, error = loopprof("merge", "t.json")
    assert status == 0 and "t.json holds no spans" in error


def test_a_trace_of_steps_alone_says_what_it_lacks():
    write_spans("user_annotation", "ProfilerStep#1")
    [warning] = load("t.json").to_dict()["warnings"]
    assert "no operators or kernels" in warning
