"""The roofline in the report, on an A100 with 312 TFLOP/s and 2,039 GB/s."""

import csv
import io

import pytest
from pytest import approx

from composer_loopprof import load
from composer_loopprof.views.closing import closing_words
from tests.support.cuda_trace import CudaTrace

from .test_gpu_findings import run_with

SIZE = 2039 * 10**6  # of a tensor of 16-bit numbers that is read and written in 4 ms
PRODUCT = [[15_600, 10_000], [10_000, 20_000]]  # which takes 20 ms at the peak


def step(trace, rank):
    """Takes 50 ms: 25 near the limit of compute, 5 near that of memory, 16 far from both and 4 unknown."""
    for module, operator, shapes, length in [
        ("blocks.0.up", "aten::mm", PRODUCT, 25_000),
        ("blocks.0.act", "aten::gelu", [[SIZE]], 5_000),
        ("blocks.1.act", "aten::silu", [[SIZE]], 16_000),
        ("head", "custom::scan", [[SIZE]], 4_000),
    ]:
        with trace.span(module, "module"):
            trace.operator(operator, length, *shapes)


def words(text):
    return " ".join(str(text).split())


def test_operators_and_modules_are_set_against_the_limit_that_binds_them():
    summary = run_with(step)
    roofline = summary.to_dict()["streams"]["train"]["roofline"]

    def rows(key):
        return [(row["name"], row["limit"], row["nearness"]) for row in roofline[key]]

    assert rows("operators") == [
        ("aten::mm", "compute", approx(0.8)),
        ("aten::silu", "memory", approx(0.25)),
        ("aten::gelu", "memory", approx(0.8)),
        ("custom::scan", None, None),
    ]
    assert rows("modules")[1] == ("blocks.*.act", "memory", approx(8 / 21))
    shares = {"compute": 0.5, "memory": 0.1, "far": 0.32, "unknown": 0.08, "rest": 0}
    assert roofline["shares"] == approx(shares, abs=0.01)
    assert "aten::mm 100 ms 50.0% 250 TFLOP/s compute 80.0%" in words(summary)
    lines = list(csv.DictReader(io.StringIO(summary.to_csv())))
    assert {"operator_roofline", "module_roofline", "operator_rate"} <= {line["kind"] for line in lines}


def test_the_casts_of_autocast_are_no_second_product():
    trace = CudaTrace()
    with trace.span("aten::mm"):
        trace.launch(5_000, operator="aten::copy_")
        trace.launch(25_000)
    for event in trace.events:
        if event["name"] == "aten::mm":
            event["args"] = {"Input Dims": PRODUCT, "Input type": ["c10::BFloat16"] * 2}
    product, cast = load(trace.write()).to_dict()["trace"]["roofline"]["operators"]
    assert (product["count"], product["nearness"], cast["name"]) == (1, approx(0.8), "aten::copy_")


def test_fused_adam_writes_its_weights_and_its_state():
    trace = CudaTrace()
    trace.operator("aten::_fused_adamw_", 35_000, *[[[SIZE]]] * 4, dtype="TensorList")
    [row] = load(trace.write()).to_dict()["trace"]["roofline"]["operators"]
    assert row["nearness"] == approx(7 * 4 / 35)


def healthy(trace, rank=0):
    for _ in range(2):
        trace.operator("aten::mm", 25_000, *PRODUCT)


def test_without_a_finding_the_report_and_the_closing_table_say_how_much_is_at_the_limit():
    summary = run_with(healthy)
    closing = closing_words({}, summary._analysis, 1, "run", "run", 1)
    for text in (str(summary).partition("\ntrain: ")[0], closing):
        assert "In train, the kernels are the limit." in text
        assert "No finding." in text and "% runs near the card's limits" in words(text)


@pytest.mark.parametrize(
    ("card", "has_shapes", "reason"),
    [
        ("NVIDIA A100", False, "the trace has no shapes"),
        ("NVIDIA A10G", True, "those of NVIDIA A10G are not"),
    ],
)
def test_the_report_says_why_it_has_no_roofline(card, has_shapes, reason):
    trace = CudaTrace(card=card)
    for _ in trace.steps(2):
        healthy(trace) if has_shapes else trace.launch(50_000)
    summary = load(trace.write())
    assert summary.to_dict()["trace"]["roofline"]["shares"] is None
    assert f"limits was not checked: {reason}" in words(summary) and "roofline by" not in str(summary)
