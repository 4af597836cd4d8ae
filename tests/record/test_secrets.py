"""Each way in which the user's text reaches the record, the log or a report."""

import base64
import json
import logging
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from msgspec import structs

from composer_loopprof import Profiler, compare, cyclic_schedule, load
from composer_loopprof.faults import Faults
from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk, Event, Source
from tests.sampling.jobs import train, wait

SECRET = "NotARealOne0123456789abcdefghijklmn"
TOKEN = "hf" + "_" + SECRET


def recorded(folder="run"):
    return repr([list(frames.read(path, Chunk)) for path in Path(folder).rglob("*.record")])


def shown(summary):
    """Gives all formats of a report, with the page's packed data unpacked."""
    texts = [str(summary), json.dumps(summary.to_dict()), summary.to_csv(), page := summary.to_html()]
    for packed in re.findall(r"[A-Za-z0-9+/=]{200,}", page):
        with suppress(ValueError, zlib.error):
            texts.append(zlib.decompress(base64.b64decode(packed), 47).decode(errors="replace"))
    return "\n".join(texts)


def test_a_sampled_line_is_masked_before_it_is_recorded(capfd):
    source = (
        f'import time\ndef log(step):\n    time.sleep(0.03 or dict(labels=step["labels"], a="{TOKEN}"))\n'
    )
    (file := Path("job.py").absolute()).write_text(source)
    exec(compile(source, file, "exec"), names := {"__name__": "job"})
    train(Profiler(folder="run", trace_streams=[]), [torch.ones(4)] * 25, names["log"])
    for text in (recorded(), shown(load("run")), "".join(capfd.readouterr())):
        assert SECRET not in text and 'step["labels"]' in text


def test_an_older_record_is_masked_as_it_loads():
    report = train(Profiler(folder="run", trace_streams=[]), [torch.ones(4)] * 10, lambda step: wait(0.03))
    hot = report["streams"]["train"]["hot_lines"][0]
    details = {"stream": "train", "step": 1, "part": "forward", "function": "f", "frame": "0", "number": 1}
    unmasked = Chunk(
        sources=[Source(hot["file"], hot["line"], f'post("{TOKEN}")')],
        warnings=[f"cannot write to ftp://bob:{SECRET}@host"],
        events=[Event("compile", 0.1, 0.1, {**details, "guard": f"a == '{TOKEN}'", "place": ("", 0, "")})],
    )
    path = next(Path("run").rglob("*.record"))
    chunks = [structs.replace(chunk, sources=[]) for chunk in frames.read(path, Chunk)]
    path.write_bytes(path.read_bytes()[: len(b"LOOPPROF") + 4])
    for chunk in (*chunks, unmasked):
        frames.append(path, chunk)
    text = shown(load("run"))
    assert SECRET not in text
    assert all(part in text for part in ('post("***")', "ftp://bob:***@host", "a == '***'"))


def test_a_guard_is_masked():
    def scaled(x, password):
        return x * len(password)

    compiled = torch.compile(scaled, backend="eager")
    with Profiler(folder="run", trace_streams=[], sample_stacks=False, quiet=True) as profiler:
        for step in profiler.iterate(range(3)):
            compiled(torch.ones(2), f"sesame{step}")
    assert "password == '***'" in recorded() and "sesame" not in recorded()


def test_names_are_masked_in_the_record_and_the_trace():
    with Profiler(cyclic_schedule(active=1), folder="run", quiet=True) as profiler:
        for _ in profiler.iterate(range(4)):
            with profiler.marker(f"get https://host/a?sig={SECRET}") as marker:
                torch.ones(2).sum()
                marker.counter({TOKEN: 1})
    trace = Path(load("run").to_dict()["traces"][0]["path"]).read_text()
    for text in (recorded(), shown(load("run")), trace):
        assert SECRET not in text and "get https://host/a?***" in text


def test_an_exception_is_masked_in_the_warning_and_the_debug_log(caplog, warned):
    faults = Faults()
    with caplog.at_level(logging.DEBUG, "composer_loopprof"), faults.guard("the handler"):
        raise PermissionError(f"{TOKEN} has expired")
    assert (
        warned.pop() == "loopprof: the handler failed (PermissionError: *** has expired). Training goes on."
    )
    assert SECRET not in caplog.text + faults.unsaved[0] and __file__ in caplog.text


def test_a_warning_still_says_where_a_run_is_kept(warned):
    kept = Path("/tmp", SECRET, "loopprof-1")
    Faults().warn("upload", f"{TOKEN} is refused; the run is kept in {kept}", unmasked=kept)
    assert warned.pop() == f"loopprof: *** is refused; the run is kept in {kept}"


def test_a_url_that_is_refused_loses_its_password():
    with pytest.raises(ValueError, match=re.escape("unknown://bob:***@host/a cannot be used")):
        Profiler(folder="unknown://bob:sesame@host/a")


def test_the_command_line_and_the_environment_reach_no_file(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["job.py", "--id", "sesame"])
    for variable in ("HF_TOKEN", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(variable, "sesame")
    train(Profiler(cyclic_schedule(active=1), folder="run"), [torch.ones(4)] * 4)
    others = [path for path in Path("run").rglob("*") if path.suffix in (".json", ".heartbeat")]
    assert len(others) >= 2 and not any("sesame" in path.read_text() for path in others)
    assert "sesame" not in recorded()


class WithLogin(MemoryFileSystem):
    protocol = "withlogin"

    @classmethod
    def _strip_protocol(cls, path):
        if "://" in path and ":sesame@" not in path:
            raise PermissionError(f"{path} is refused")
        return super()._strip_protocol(path.rpartition("@")[2])


@pytest.fixture
def url(tmp_path):
    fsspec.register_implementation("withlogin", WithLogin, clobber=True)
    return f"withlogin://bob:sesame@host/{tmp_path.name}"


def test_a_run_folders_password_is_used_and_never_shown(url, capsys, loopprof):
    for _ in range(2):
        with Profiler(cyclic_schedule(active=1), folder=url) as profiler:
            for _ in profiler.iterate(range(8)):
                torch.ones(2).sum()
    texts = ["".join(capsys.readouterr()), shown(profiler.summary()), shown(load(url))]
    texts += [str(compare(url)), str(compare(url, url)), loopprof("status", url)[2]]
    with pytest.raises(ValueError, match="is refused") as refusal:
        load(url.replace("sesame", "old-sesame"))
    for text in (*texts, str(refusal.value)):
        assert "sesame" not in text and "withlogin://bob:***@host" in text
    assert loopprof("merge", url, "-o", "merged.json")[0] == 0
