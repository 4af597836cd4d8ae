import logging
import os
import signal
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
# A shell starts a background job with SIGINT ignored, which the jobs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

collect_ignore = [] if find_spec("composer") else ["under_composer"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def on_a_free_machine():
    """Other tests compete for the cores, which is no finding of the job under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("composer_loopprof.analysis.findings.cpu.LEAST_LOST_S", float("inf"))
        yield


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
    folder = os.environ.get("LOOPPROF_GPU_TRACES")
    if not folder or not Path(folder).is_dir():
        pytest.skip("LOOPPROF_GPU_TRACES does not name a folder of the public GPU traces")
    return Path(folder)
