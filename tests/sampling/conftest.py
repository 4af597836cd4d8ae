import pytest

from composer_loopprof import Profiler


@pytest.fixture
def often(monkeypatch):
    """Gives a job of a second the samples of a longer one."""
    monkeypatch.setattr("composer_loopprof.record.sampling.thread.FIRST_INTERVAL_S", 0.008)


@pytest.fixture
def profiler(often):
    return Profiler(folder="run", trace_streams=[], quiet=True)
