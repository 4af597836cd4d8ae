import pytest

from composer_loopprof import Profiler, ProfilerAction


@pytest.fixture
def profiler():
    """It times every step and traces none."""
    return Profiler(lambda state: ProfilerAction.SKIP, trace_streams=[], sys_prof_cpu=False, folder="run")


@pytest.fixture
def plant(clock):
    """`on=plant(data=2)` makes each visit of that place take two seconds."""
    return lambda **seconds: lambda place: clock.advance(seconds.get(place.replace(" ", "_"), 0))
