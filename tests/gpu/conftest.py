import fcntl

import pytest

from tests.support.simulated_gpu import SimulatedGpu


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(monkeypatch)


@pytest.fixture(autouse=True)
def card_lock(request):
    """Every test on a real card holds a shared lock on this file, for when pytest runs several at a time."""
    with open(__file__) as file:
        if request.node.get_closest_marker("gpu"):
            fcntl.flock(file, fcntl.LOCK_SH)
        yield file


@pytest.fixture
def card_to_itself(request, card_lock):
    """Waits for the other tests on a real card, whose kernels would count as this one's device time."""
    if request.node.get_closest_marker("gpu"):
        fcntl.flock(card_lock, fcntl.LOCK_EX)
