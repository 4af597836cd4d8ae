"""When the sampling thread takes its samples, and what each stands for. Its clock is a fake one."""

import random
from types import SimpleNamespace

import pytest

from composer_loopprof.record.sampling import thread
from composer_loopprof.record.sampling.thread import SamplingThread, SwitchPolicy, interval_s

RUN_S = 600


class Loop:
    """Stands for the clock, and for a loop that spends the first 60% of each step in one part."""

    def __init__(self, monkeypatch, step_s, holds_the_gil=False):
        self.now, self.step_s, self.holds_the_gil, self.samples = 0.0, step_s, holds_the_gil, []
        clock = SimpleNamespace(monotonic=lambda: self.now, thread_time=lambda: 0.0, sleep=self.sleep)
        monkeypatch.setattr(thread, "time", clock)
        monkeypatch.setattr(thread, "times_slept", lambda: 0)
        self.sampler = SamplingThread(0.0, afterwards=self.note, thinning=0.1)
        self.sampler._random, self.sampler._stopped = random.Random(0), self
        self.sampler._other_threads.are_busy = lambda: False

    @property
    def part_left_s(self):
        return 0.6 * self.step_s - self.now % self.step_s

    def sleep(self, seconds):
        self.now += seconds
        if self.holds_the_gil and self.part_left_s > 0:
            self.now += self.part_left_s - 1e-9

    def acquire(self, timeout):
        self.sleep(timeout)
        return self.now > RUN_S

    def note(self, sample):
        self.samples.append((sample.seconds, self.part_left_s > 0))


@pytest.mark.parametrize(
    ("step_s", "holds_the_gil"),
    [
        pytest.param(0.001, False, id="short steps"),
        pytest.param(0.1 * thread.LATER_INTERVAL_S, False, id="steps as long as the interval"),
        pytest.param(0.5, True, id="a long call that holds the GIL"),
    ],
)
def test_a_part_gets_its_share_and_the_samples_add_up_to_the_run(monkeypatch, step_s, holds_the_gil):
    loop = Loop(monkeypatch, step_s, holds_the_gil)
    loop.sampler._sample_until_stopped()
    total_s = sum(seconds for seconds, _ in loop.samples)
    assert total_s == pytest.approx(RUN_S, rel=0.01)
    assert sum(seconds for seconds, is_in in loop.samples if is_in) / total_s == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize(("wakings", "is_put_off"), [(1, False), (100, True)])
def test_a_sample_is_put_off_after_code_that_let_go_of_the_gil_only_for_instants(
    monkeypatch, wakings, is_put_off
):
    loop = Loop(monkeypatch, step_s=0.1, holds_the_gil=True)
    monkeypatch.setattr(thread, "times_slept", iter([0, wakings]).__next__)
    moment = loop.sampler._wait_for(due=0.02, is_exact=True)
    assert loop.now < moment <= loop.now + thread.FIRST_INTERVAL_S if is_put_off else moment == 0.02


@pytest.mark.parametrize(
    ("late_s", "cpu_s", "switch_us"),
    [
        pytest.param(0.0001, 0.005, 2, id="costly but prompt samples stay exact"),
        pytest.param(0.005, 0.0001, 11, id="late ones stop spinning"),
        pytest.param(0.005, 0.005, 301, id="late and costly ones wake seldom"),
    ],
)
def test_exactness_is_given_up_only_as_far_as_needed(late_s, cpu_s, switch_us):
    policy = SwitchPolicy()
    for _ in range(100):
        policy.waited(late_s, cpu_s)
    assert policy.switch_us == switch_us


def test_a_week_has_few_samples():
    age, count = 0.0, 0
    while age < 7 * 24 * 3600:
        age, count = age + interval_s(age), count + 1
    assert count < 20_000
