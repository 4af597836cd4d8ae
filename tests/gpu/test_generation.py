"""A decoder on the simulated GPU, which waits for each token as Transformers' loop does."""

import pytest

from composer_loopprof import cyclic_schedule
from composer_loopprof.record.collectors.system import SystemCounters
from tests.support.speaker import answer, speaker

from .steps import MS, Loop, kinds


def report_of(gpu, gpu_ms, host_ms, **settings):
    loop = Loop(gpu, sample_stacks=False, **settings)
    gpu.utilization = min(98, round(100 * gpu_ms / host_ms))

    def decode(_):
        gpu.launch(gpu_ms * MS, host_ms * MS, kernels=20)
        gpu.wait()
        loop.profiler._recorder.collector(SystemCounters).tick()

    model = speaker(decode)

    def step(_):
        answer(model, [4, 4])
        loop.forward_and_backward()
        gpu.wait()

    return loop.run(step, steps=12)


@pytest.mark.parametrize("traced", [[], ["generate"]])
def test_a_decoder_that_is_bound_by_launches_is_told_to_compile(gpu, traced):
    report = report_of(gpu, 2, 15, schedule=cyclic_schedule(warmup=0, active=1), trace_streams=traced)
    (found,) = (one for one in report["findings"] if one["stream"] == "generate")
    assert (found["kind"], found["subject"], found["expected_step_s"]) == ("gpu_idle", "decoding", None)
    assert found["fix"] == {"id": "cache_implementation", "value": "static"} and "vLLM" in found["advice"]


def test_a_decoder_that_keeps_its_gpu_busy_is_no_finding(gpu):
    assert kinds(report_of(gpu, 40, 5)) == []
