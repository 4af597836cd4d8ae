import gc
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk
from tests.support import warm

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
# A shell starts a background job with SIGINT ignored, which the jobs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the constants in our imported modules, so its cases would depend on the earlier tests.
providers.is_local_module_file = lambda path: False

# `make soak`, `make bench` and `make test-libraries` run the first two.
collect_ignore = ["benchmarks", "libraries", *([] if find_spec("composer") else ["under_composer"])]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.support.scheduling import ByFileOrFolder

    config.option.loadscopereorder = False
    return ByFileOrFolder(config, log)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        from tests.support.scheduling import place_in_line

        items.sort(key=place_in_line)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def with_a_small_heap():
    """Hides the trainers' millions of objects, which each collection or search of the heap would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def on_a_free_machine():
    """Plants counters in which a real job never waits for a core, as other tests compete for them."""
    from composer_loopprof.analysis.cpu import CoreTime

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("composer_loopprof.analysis.cpu.CoreTime", lambda running, _: CoreTime(running, 0.0))
        yield


@pytest.fixture(scope="session")
def warm_python():
    """Runs a program in a process that has imported torch already."""
    with warm.having_imported("torch._dynamo", "composer_loopprof.profiler") as run:
        yield run


@pytest.fixture(autouse=True)
def no_compiled_code_is_left():
    """Its guards would decide which modules a later test can time."""
    yield
    if (dynamo := sys.modules.get("torch._dynamo")) and dynamo.convert_frame.input_codes.seen:
        dynamo.reset()


class Clock:
    """The real clock, plus the delays that a test plants. Plant whole seconds, and noise will not matter."""

    def __init__(self):
        self._planted_ns = 0

    def __call__(self):
        return time.perf_counter_ns() + self._planted_ns

    def advance(self, seconds):
        self._planted_ns += round(seconds * 1e9)


@pytest.fixture
def scratch(monkeypatch, tmp_path_factory):
    """The folder for temporary files, of this process and those that it starts."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    for copy in folder.glob("loopprof-*"):  # or pytest's exit would name each run that was not uploaded
        shutil.rmtree(copy, ignore_errors=True)


@pytest.fixture
def clock(monkeypatch):
    planted = Clock()
    monkeypatch.setattr("composer_loopprof.record.clock.now", planted)
    return planted


@pytest.fixture
def warned():
    """The profiler's warnings, as they come."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("composer_loopprof")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture(autouse=True)
def no_fault(warned, tmp_path):
    """The profiler swallows its own faults, so a test would not notice them. One that expects any pops it."""
    yield
    assert not [line for line in (*warned, *warnings_of_other_processes(tmp_path)) if " failed (" in line]


def warnings_of_other_processes(folder):
    for path in folder.rglob("*.record"):
        with suppress(ValueError, OSError):  # some tests damage theirs
            chunks = frames.read(path, Chunk) if path.is_file() else iter(())
            first = next(chunks, None)
            if first and first.header and first.header.pid != os.getpid() and first.header.has_events:
                yield from (warning for chunk in chunks for warning in chunk.warnings)


@pytest.fixture
def loopprof(capsys):
    """Runs the command in this process, and returns its status, stdout and stderr."""
    from composer_loopprof.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def gpu_traces():
    return folder_in("LOOPPROF_GPU_TRACES", "the public GPU traces")


@pytest.fixture(scope="session")
def h100_runs():
    return folder_in("LOOPPROF_H100_RUNS", "the runs that were recorded on an H100")


@pytest.fixture(scope="session")
def hang_dumps():
    return folder_in("LOOPPROF_HANG_DUMPS", "NVIDIA's flight recorder dumps")


def folder_in(variable, contents):
    folder = os.environ.get(variable)
    if not folder or not Path(folder).is_dir():
        pytest.skip(f"{variable} does not name a folder of {contents}")
    return Path(folder)
