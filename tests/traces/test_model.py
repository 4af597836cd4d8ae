"""FLOPs and modules in traces of a GPU."""

import csv
from ast import literal_eval

import pytest
from pytest import approx

from composer_loopprof.analysis.peaks import card_of
from composer_loopprof.traces.assemble import MODULES
from composer_loopprof.traces.digest import Digest, digest
from composer_loopprof.traces.pieces import read_tree
from composer_loopprof.traces.trace_file import Event, raw
from composer_loopprof.traces.tree import Tree
from tests.support.cuda_trace import CudaTrace

TRACES = ["compile_triton", "h100_bert_small", "h100_qwen", "h100_timesformer", "mi300_resnet_act_checkpoint"]


@pytest.mark.parametrize("name", TRACES)
def test_rates_of_matrix_products_match_tracelens(gpu_traces, name):
    model = digest(read_tree(str(gpu_traces / "tracelens" / f"{name}.json.gz"))).model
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
    tree = Tree({MODULES: {"": "Net", "a": "A", "b": "B"}}, events)
    products = [(one.module, one.scope.is_backward) for one in tree.device.kernels if one.name == "gemm"]
    assert products == [("a", False), ("b", False), ("b", True), ("a", True)]
    model = digest(tree).model
    rows = {
        one.name: (round(one.forward_s * 1e6), round(one.backward_s * 1e6), one.flops)
        for one in model.modules
    }
    assert rows == {"": (300, 900, 96), "a": (100, 300, 48), "b": (200, 600, 48)}
    assert model.counted_s / model.operators_s == approx(0.25)


QUERY, PACKED = [2, 64, 4, 16], [128, 4, 16]  # two sequences of 64 positions, with four heads
ATTENTION = 4 * 2 * 4 * 64 * 64 * 16


@pytest.mark.parametrize(
    ("operator", "shapes", "flops"),
    [
        ("_grouped_mm", [[100, 8], [4, 8, 16], [4]], 2 * 100 * 8 * 16),
        ("_grouped_mm", [[8, 100], [100, 16], [4]], 2 * 100 * 8 * 16),
        ("_grouped_mm", [[4, 16, 8], [8, 100], [4]], 2 * 100 * 8 * 16),
        ("_scaled_grouped_mm_v2", [[4, 25, 8], [4, 8, 16]], 2 * 100 * 8 * 16),
        ("_scaled_mm_v2", [[100, 8], [8, 16], [[1], [1]]], 2 * 100 * 8 * 16),
        ("_flash_attention_forward", [*[QUERY] * 3, [], []], ATTENTION),
        ("_flash_attention_forward", [*[PACKED] * 3, [3], [3]], ATTENTION),
        ("_flash_attention_backward", [*[PACKED] * 5, [4, 128], [3], [3]], 2 * ATTENTION),
        ("_efficient_attention_forward", [*[[1, *PACKED]] * 3, [], [3], [3]], ATTENTION),
        ("_efficient_attention_backward", [*[QUERY] * 4, [], QUERY, [], []], 2 * ATTENTION),
    ],
)
def test_the_flops_of_operators_that_only_a_gpu_fuses(operator, shapes, flops):
    call = Event("X", f"aten::{operator}", "cpu_op", 1, 1, 0, 10, args=raw({"Input Dims": shapes}))
    assert digest(Tree({}, [call])).model.flops == flops


@pytest.mark.parametrize(
    ("name", "teraflops", "gigabytes"),
    [
        ("NVIDIA H100 80GB HBM3", 989, 3350),
        ("NVIDIA H100 PCIe", 756, 2000),
        ("NVIDIA GH200 480GB", 989, 4000),
        ("NVIDIA H20", 148, 4000),
        ("NVIDIA B300 SXM6 AC", 2250, 8000),
        ("NVIDIA GB300", 2500, 8000),
        ("NVIDIA A100-SXM4-80GB", 312, 2039),
        ("NVIDIA A100-SXM4-40GB", 312, 1555),
        ("NVIDIA RTX A6000", 154.85, 768),
        ("Tesla V100-SXM2-16GB", 125, 900),
        ("Tesla V100S-PCIE-32GB", 130, 1134),
        ("NVIDIA L4", 121, 300),
        ("NVIDIA L40S", 362, 864),
        ("AMD Instinct MI250X/MI250", 191.5, 1600),
        ("AMD Instinct MI355X", 2500, 8000),
    ],
)
def test_the_limits_of_a_card(name, teraflops, gigabytes):
    card = card_of(name)
    rates = card.flops_per_s
    assert (rates["half"], card.bytes_per_s) == approx((teraflops * 1e12, gigabytes * 1e9))
    assert rates["half"] > rates["tf32"] >= rates["float"] >= rates["double"] > 0


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA A10-4Q",
        "NVIDIA H100-1-10C",
        "GRID A100D-10C",
        "NVIDIA RTX A1000",
        "NVIDIA A10G",
        None,
    ],
)
def test_a_slice_or_an_unknown_card_has_no_limits(name):
    assert card_of(name) is None


def test_a_digest_names_the_card():
    trace = CudaTrace(card="NVIDIA L4")
    trace.launch(100)
    assert Digest.merge([trace.digest()] * 2).gpu_detail.device_name == "NVIDIA L4"
