"""FLOPs and modules in traces of a GPU."""

import csv
from ast import literal_eval

import pytest
from pytest import approx

from composer_loopprof.analysis.peaks import peak_flops_of
from composer_loopprof.traces import trace_file
from composer_loopprof.traces.assemble import MODULES
from composer_loopprof.traces.digest import digest
from composer_loopprof.traces.trace_file import Event, Trace, raw

TRACES = ["compile_triton", "h100_bert_small", "h100_qwen", "h100_timesformer", "mi300_resnet_act_checkpoint"]


@pytest.mark.parametrize("name", TRACES)
def test_rates_of_matrix_products_match_tracelens(gpu_traces, name):
    model = digest(trace_file.read(str(gpu_traces / "tracelens" / f"{name}.json.gz"))).model
    rates = {(rate.name, rate.shapes): rate.flops / rate.seconds for rate in model.rates}
    expected = {}
    with (gpu_traces / "tracelens" / "expected" / name / "GEMM.csv").open() as file:
        for row in csv.DictReader(file):  # it has a row for each layout in memory
            dims = literal_eval(row["Input Dims_first"])[:3]
            key = row["name"], ", ".join("x".join(map(str, shape)) for shape in dims if shape)
            flops, seconds = expected.get(key, (0, 0))
            flops += 1e9 * float(row["GFLOPS_first"]) * int(row["name_count"])
            expected[key] = flops, seconds + float(row["Kernel Time (µs)_sum"]) / 1e6
    assert expected
    assert {key: rates.get(key) for key in expected} == approx(
        {key: flops / seconds for key, (flops, seconds) in expected.items()}, rel=0.02
    )


def test_kernels_count_for_the_module_that_launched_them_also_from_autograds_thread():
    def span(cat, name, thread, start, end, **arguments):
        return Event("X", name, cat, 1, thread, start, end - start, args=raw(arguments))

    def launch(thread, at, kernel_us, name="gemm"):
        yield span("cuda_runtime", "cudaLaunchKernel", thread, at, at + 1, correlation=at)
        yield span("kernel", name, 7, 1000 * at, 1000 * at + kernel_us, correlation=at)

    events = [span("user_annotation", "ProfilerStep#0", 1, 0, 100), span("module", "(model)", 1, 1, 40)]
    for number, name in enumerate("ab"):
        at, back, sequence = 10 + 10 * number, 70 - 10 * number, {"Sequence number": number}
        events += [
            span("module", name, 1, at, at + 8),
            span("cpu_op", "aten::mm", 1, at + 1, at + 7, **sequence, **{"Input Dims": [[2, 3], [3, 4]]}),
            *launch(1, at + 2, 100 * (number + 1)),
            span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 2, back, back + 8, **sequence),
            *launch(2, back + 2, 300 * (number + 1)),
            *launch(2, back + 4, 900, "ncclDevKernel_AllReduce"),
        ]
    model = digest(Trace({MODULES: {"": "Net", "a": "A", "b": "B"}}, events)).model
    rows = {
        one.name: (round(one.forward_s * 1e6), round(one.backward_s * 1e6), one.flops)
        for one in model.modules
    }
    assert rows == {"": (300, 900, 96), "a": (100, 300, 48), "b": (200, 600, 48)}
    assert model.counted_s / model.operators_s == approx(0.25)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("Tesla V100-SXM2-16GB", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A10G", None),
    ],
)
def test_peaks(name, teraflops):
    assert peak_flops_of(name) == (teraflops and teraflops * 1e12)
