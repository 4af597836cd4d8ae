import pytest

from tests.support.simulated_gpu import SimulatedGpu


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(monkeypatch)
