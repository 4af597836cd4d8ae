"""When the sampling thread takes its samples, and what each stands for. Its clock is a fake one."""

import random
import sys
from types import SimpleNamespace

import pytest

from composer_loopprof.record.sampling import switching, thread
from composer_loopprof.record.sampling.switching import SwitchPolicy, switch_interval
from composer_loopprof.record.sampling.thread import SamplingThread, interval_s

RUN_S = 600


class Loop:
    """Stands for the clock, and for a loop that spends the first 60% of each step in one part."""

    def __init__(self, monkeypatch, step_s, holds_the_gil=False):
        self.now, self.step_s, self.holds_the_gil, self.samples = 0.0, step_s, holds_the_gil, []
        clock = SimpleNamespace(monotonic=lambda: self.now, thread_time=lambda: 0.0, sleep=self.sleep)
        monkeypatch.setattr(thread, "time", clock)
        monkeypatch.setattr(switching, "time", clock)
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


class LoopWithInstants(Loop):
    """Its part lets go of the GIL for an instant after each stretch, which starts a thread's wait anew."""

    def __init__(self, monkeypatch, stretch_s):
        super().__init__(monkeypatch, step_s=0.1)
        self.stretch_s, self.sleeps = stretch_s, 0
        monkeypatch.setattr(thread, "times_slept", lambda: self.sleeps)

    def sleep(self, seconds):
        self.now += seconds
        if self.part_left_s > 0 and sys.getswitchinterval() > self.stretch_s:
            self.sleeps += 2 + int(self.part_left_s / self.stretch_s)
            self.now += self.part_left_s + 1e-9


@pytest.mark.parametrize("stretch_s", [0.003, 0.001, 0.0001])
def test_a_part_that_lets_go_of_the_gil_only_for_instants_gets_its_share(monkeypatch, stretch_s):
    loop = LoopWithInstants(monkeypatch, stretch_s)
    try:
        loop.sampler._sample_until_stopped()
    finally:
        switch_interval.restore()
    shares = [
        sum(seconds for seconds, is_in in loop.samples if is_in is side) / RUN_S for side in (True, False)
    ]
    assert shares == pytest.approx([0.6, 0.4], abs=0.03)


def test_the_interval_between_samples_is_short_only_as_far_and_as_long_as_needed():
    policy = SwitchPolicy()
    assert policy.held_us(now=0) is None
    policy.waited_in_vain(0.05, now=1)
    assert policy.held_us(now=2) == 301
    policy.waited_in_vain(0.01, now=2)
    assert (policy.held_us(now=5), policy.held_us(now=7)) == (11, None)


def test_a_short_interval_between_samples_gives_way_to_the_jobs_own():
    usual = sys.getswitchinterval()
    try:
        switch_interval.hold(301)
        assert sys.getswitchinterval() == pytest.approx(301e-6)
        for own, held in ((0.002, 301e-6), (0.0001, 0.0001)):
            sys.setswitchinterval(own)
            switch_interval.hold(301)
            assert sys.getswitchinterval() == pytest.approx(held)
            switch_interval.hold(None)
            assert sys.getswitchinterval() == pytest.approx(own)
    finally:
        sys.setswitchinterval(usual)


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
