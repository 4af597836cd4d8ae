import pytest

from composer_loopprof import Profiler
from composer_loopprof.record.collectors import stacks
from composer_loopprof.record.sampling import workers

from .planted import Clock, PlantedSampler


@pytest.fixture
def often(monkeypatch):
    """Gives a job of a second the samples of a longer one."""
    monkeypatch.setattr("composer_loopprof.record.sampling.thread.FIRST_INTERVAL_S", 0.008)


@pytest.fixture
def planted(monkeypatch):
    """Puts the planted sampler in the real one's place, and returns its clock."""
    clock = Clock()
    monkeypatch.setattr("composer_loopprof.record.clock.now", clock)
    monkeypatch.setattr(PlantedSampler, "clock", clock)
    for module in (stacks, workers):
        monkeypatch.setattr(module, "SamplingThread", PlantedSampler)
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def profiler(often):
    return Profiler(folder="run", trace_streams=[], quiet=True)
