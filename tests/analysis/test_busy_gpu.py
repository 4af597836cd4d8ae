"""The rules on a busy GPU, on modelled traces of an A100: 312 TFLOP/s in 16 bits, and 2 TB/s."""

import pytest
from pytest import approx

from composer_loopprof import load
from composer_loopprof.analysis.findings import find
from composer_loopprof.analysis.findings.base import Context
from composer_loopprof.analysis.peaks import card_of
from composer_loopprof.analysis.roofline import bound_of
from composer_loopprof.traces.operator_calls import operator_calls
from tests.support.cuda_trace import CudaTrace

from .support import add, on_a_gpu
from .test_gpu_findings import run_with
from .test_ledger import pad

A100, UNKNOWN = "NVIDIA A100-SXM4-80GB", "A card of next year"
ROWS, WIDTH = 16_384, 4096
ACTIVATION, IMAGES = [ROWS, WIDTH], [256, 256, 56, 56]
BACKWARD = "autograd::engine::evaluate_function: MmBackward0"


def module(trace, name):
    return trace.frame(f"nn.Module: {name}")


def product(trace, length=2500, columns=WIDTH, **options):
    """By default at 70% of the card's limit."""
    trace.operator("aten::mm", length, ACTIVATION, [WIDTH, columns], **options)


def healthy(trace, layers=4):
    for _ in range(layers):
        product(trace)
        trace.operator("aten::relu", 155, ACTIVATION)


def report_on(step, card=A100, steps=2):
    trace = CudaTrace(card=card)
    for number in trace.steps(steps):
        trace.number = number
        step(trace)
        trace.synchronize()
    return load(trace.write()).to_dict()


def findings_on(step, **options):
    return report_on(step, **options)["findings"]


def attention(trace, length=2048):
    heads, scores = [64, length, 64], [4, 16, length, length]
    with module(trace, "Attention_0"):
        trace.operator("aten::bmm", 400, heads, [64, 64, length])
        for name in ("aten::div", "aten::masked_fill_", "aten::_softmax"):
            trace.operator(name, 2000, scores)
        trace.operator("aten::bmm", 400, [64, length, length], heads)


def gelu(trace, length=200):
    with module(trace, "Activation_3"):
        for name in ("pow", "mul", "add", "mul", "tanh", "add", "mul", "mul"):
            trace.operator(f"aten::{name}", length, ACTIVATION)


def update(trace, name="AdamW", length=1000, weights=1, host=0):
    with trace.span(f"Optimizer.step#{name}.step", "user_annotation"):
        for operator in ("mul_", "lerp_", "addcmul_", "sqrt", "addcdiv_") * weights:
            trace.launch(length, "kernel", f"aten::_foreach_{operator}", host)


def convolution(trace, strides, kernel="conv"):
    settings = ["", "", "", "[1, 1]", "[1, 1]", "[1, 1]", "False"]
    arguments = {"Input Strides": [strides], "Concrete Inputs": settings}
    trace.operator("aten::_convolution", 6000, IMAGES, [256, 256, 3, 3], kernel=kernel, **arguments)
    trace.operator("aten::native_batch_norm", 1150 if strides[1] == 1 else 5000, IMAGES, **arguments)


def recomputing(trace, gigabytes=8):
    if gigabytes:
        trace.reserve(gigabytes)
    healthy(trace)
    with trace.span(BACKWARD):
        with trace.span("aten::linear"):
            product(trace, **{"Sequence number": 7})
        product(trace)


def test_a_row_has_its_work_and_its_limit():
    trace = CudaTrace()
    with module(trace, "Linear_2"):
        healthy(trace, 3)
    mm, relu = trace.digest().rows(operator_calls)
    assert (mm.name, mm.module, mm.stage, mm.count, mm.precision) == (
        "aten::mm",
        "Linear",
        "forward",
        3,
        "half",
    )
    assert (mm.flops, mm.bytes) == (6 * ROWS * WIDTH**2, 6 * (2 * ROWS + WIDTH) * WIDTH)
    bounds = [bound_of(row, card_of(A100)) for row in (mm, relu)]
    assert [(one.limit, round(one.nearness, 2)) for one in bounds] == [("compute", 0.7), ("memory", 0.85)]


def test_rows_are_bounded_and_keep_their_sums():
    trace = CudaTrace()
    for size in range(1, 1001):
        with module(trace, f"Layer{size}"):
            trace.operator("aten::relu", size, [size])
    rows = trace.digest().rows(operator_calls)
    assert len(rows) == 401 and rows[0].shapes == ((1000,),)
    assert (sum(row.seconds for row in rows), sum(row.bytes for row in rows)) == approx((0.5005, 4 * 500_500))


@pytest.mark.parametrize("shapes", [["text"], [[[["deep"]]]], [[0, 0], [0]], [[-3, 10**30], [10**30, 2]]])
@pytest.mark.parametrize("name", ["mm", "bmm", "_softmax", "index_select", "convolution_backward"])
def test_odd_shapes_give_a_report(name, shapes):
    assert report_on(lambda trace: trace.operator(f"aten::{name}", 100, *shapes))["trace"]["steps"] == 2


@pytest.mark.parametrize("card", [A100, UNKNOWN])
def test_a_healthy_job_has_no_finding(card):
    report = report_on(healthy, card)
    assert report["findings"] == []
    assert ["limits of A card" in text for text in report["not_checked"]] == [True] * (card == UNKNOWN)


@pytest.mark.parametrize("card", [A100, UNKNOWN])
@pytest.mark.parametrize(
    ("mistake", "kind", "place", "fix", "words", "step_ms"),
    [
        (attention, "unfused_attention", "Attention", ("attention", "fused"), "scaled_dot_product", 11.1),
        (
            gelu,
            "unfused_operators",
            "Activation",
            ("compile", "default"),
            'nn.GELU(approximate="tanh")',
            10.8,
        ),
        (update, "unfused_optimizer", "AdamW", ("fused_optimizer", True), "AdamW(..., fused=True)", 12.4),
        (
            lambda trace: product(trace, 9000, 4099),
            *("unaligned_shapes", None, ("aligned_size", 4160), "4,160 in place of 4,099", 13.1),
        ),
        (
            lambda trace: convolution(trace, [802_816, 3136, 56, 1]),
            *("memory_layout", None, ("memory_format", "channels_last"), "torch.channels_last", 17.8),
        ),
        (
            lambda trace: product(trace, 40_000, dtype="float", kernel="sgemm"),
            *("full_precision", None, ("precision", "bf16"), "rest of the model uses 16 bits", 13.1),
        ),
        (
            lambda trace: trace.operator("aten::_index_put_impl_", 9000, ACTIVATION),
            *("slow_kernel", None, None, "index_select", 10.8),
        ),
    ],
)
def test_a_mistake_gets_its_change_and_its_step(card, mistake, kind, place, fix, words, step_ms):
    [found] = findings_on(lambda trace: (healthy(trace), mistake(trace), product(trace, 1, 8)), card=card)
    assert (found["kind"], found["module"]) == (kind, place)
    assert found["fix"] == (fix and {"id": fix[0], "value": fix[1]}) and words in found["advice"]
    assert 1000 * found["expected_step_s"] == approx(step_ms, rel=0.03)


@pytest.mark.parametrize(
    "harmless",
    [
        lambda trace: product(trace, 2600, 4099),
        lambda trace: convolution(trace, [802_816, 1, 14_336, 256]),
        lambda trace: trace.operator("aten::_cudnn_rnn", 9000, ACTIVATION),
        lambda trace: trace.operator("custom::scan", 3000, ACTIVATION),
        lambda trace: trace.operator("aten::mul", 3000, [50_000, 1], [1, 50_000]),
        lambda trace: gelu(trace, 20),
        lambda trace: update(trace, length=100),
    ],
    ids=["odd and fast", "channels last", "no formula", "custom", "broadcast", "short chain", "short update"],
)
def test_what_would_gain_little_is_no_finding(harmless):
    assert findings_on(lambda trace: (healthy(trace), harmless(trace))) == []


def test_the_math_kernel_is_told_from_attention_that_is_written_out():
    def step(trace):
        healthy(trace)
        with trace.span("aten::_scaled_dot_product_attention_math"):
            attention(trace)

    [found] = findings_on(step)
    assert (found["kind"], found["subject"]) == ("unfused_attention", "math kernel")


@pytest.mark.parametrize(
    ("kernel", "length", "words"),
    [
        ("sgemm", 40_000, "set_float32_matmul_precision"),
        ("gemm_tf32", 5000, "in TF32"),
        ("a name that says nothing", 5000, "in TF32"),
    ],
)
def test_each_precision_has_its_gain(kernel, length, words):
    [found] = findings_on(lambda trace: product(trace, length, dtype="float", kernel=kernel))
    assert found["fix"]["value"] == "bf16" and words in found["evidence"] + found["advice"]
    assert 1000 * found["expected_step_s"] == approx(2.5, rel=0.03)


def test_float64_costs_what_the_card_makes_it_cost():
    [found] = findings_on(lambda trace: product(trace, 10**6, dtype="double"), card="NVIDIA L40S")
    assert found["fix"] == {"id": "precision", "value": "fp32"}
    assert found["expected_step_s"] == approx(1.4 / 91.6, rel=0.03)


@pytest.mark.parametrize(("gigabytes", "kinds"), [(8, ["recomputation"]), (70, []), (None, [])])
def test_recomputation_is_named_where_memory_is_to_spare(gigabytes, kinds):
    report = report_on(lambda trace: recomputing(trace, gigabytes))
    assert [one["kind"] for one in report["findings"]] == kinds
    assert all(one["seconds"] == approx(0.005) and "GB more" in one["advice"] for one in report["findings"])
    assert any("profile_memory" in text for text in report["not_checked"]) == (gigabytes is None)


@pytest.mark.parametrize(("searching", "kinds"), [({0, 1, 2}, ["autotuning"]), ({0}, [])])
def test_a_search_is_start_up_only_in_the_first_step(searching, kinds):
    def step(trace):
        healthy(trace)
        with trace.span("aten::cudnn_convolution"):
            for _ in range(10 * (trace.number in searching)):
                trace._enqueue("cudaLaunchKernel", "kernel", "candidate", 3000)
                trace.synchronize("cudaEventSynchronize")

    found = [one for one in findings_on(step, steps=3) if one["kind"] == "autotuning"]
    assert [one["kind"] for one in found] == kinds
    assert all(one["expected_step_s"] == approx(0.0106, rel=0.03) for one in found)


def test_no_call_is_claimed_twice():
    """The odd product is in TF32 too, and it and the chain would pass for slow kernels."""

    def step(trace):
        product(trace, 60_000, 4099, dtype="float", kernel="gemm_tf32")
        gelu(trace, 3000)

    report = report_on(step)
    found = {one["kind"]: one["seconds"] for one in report["findings"]}
    assert set(found) == {"unaligned_shapes", "unfused_operators"}
    assert sum(found.values()) < report["trace"]["gpu"]["kernel_s"]


def test_without_shapes_the_report_says_what_it_could_not_check():
    report = report_on(lambda trace: [trace.launch(1000, operator="aten::mul") for _ in range(9)])
    assert report["findings"] == [] and "record_shapes=True" in report["not_checked"][0]
    assert "Not checked" in str(load("job.pt.trace.json"))


def chains(trace, rank):
    """A step of 50 ms, of which fusing saves 21."""
    healthy(trace, 9)
    gelu(trace, 3000)
    trace.synchronize()


@pytest.mark.parametrize(
    ("host", "words"),
    [("composer", "compile_config={}"), ("transformers", "torch_compile=True"), ("plain", "model = torch")],
)
def test_the_change_is_worded_for_the_trainer(host, words):
    summary = run_with(chains, device=on_a_gpu())
    [stream] = summary._analysis.streams
    stream.record.header.host = host
    [(_, found)] = find(Context([stream], summary._analysis.digests, {}))
    assert words in found["advice"] and found["expected_step_s"] == approx(0.029, rel=0.03)


def test_padding_takes_its_share_of_each_call():
    run_with(chains, device=on_a_gpu())
    pad("run", 0.95)
    assert [one["kind"] for one in load("run").to_dict()["findings"]] == ["padding"]


def test_a_host_that_sets_the_pace_leaves_nothing_to_gain():
    def step(trace, rank):
        product(trace, 48_000, dtype="float", kernel="sgemm")
        trace.work(49_000, "aten::view")

    assert run_with(step, device=on_a_gpu()).to_dict()["findings"] == []


def test_an_update_that_keeps_the_gpu_waiting_goes_ahead_of_launch_less():
    """Of a step of 50 ms, the host needs 36. Once fused, the GPU's 11.5 ms set the pace."""

    def step(trace, rank):
        healthy(trace)
        update(trace, length=5, weights=100, host=68)

    first, *_ = run_with(step, device=on_a_gpu()).to_dict()["findings"]
    assert first["kind"] == "unfused_optimizer" and "500 launches a step" in first["evidence"]
    assert first["expected_step_s"] == approx(0.05 - (0.036 - 0.0115), rel=0.03)


def test_a_gain_that_another_limit_takes_away_is_not_promised():
    summary = run_with(lambda trace, rank: trace.launch(59_000), plant=add("Callback0", 0.01))
    [found] = summary.to_dict()["findings"]
    assert (found["kind"], found["expected_step_s"]) == ("slow_callback", None)
    assert "alone gains little, because the GPU's own work" in found["advice"]
