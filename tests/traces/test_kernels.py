"""A kernel's class, and the names that it is shown by."""

import csv
import io

import pytest
from pytest import approx

from composer_loopprof import load
from composer_loopprof.traces.digest import Digest
from composer_loopprof.traces.kernel_names import short_name
from tests.analysis.test_gpu_findings import run_with
from tests.support.cuda_trace import CudaTrace

MULTIPLY = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, float, float, "
    "at::native::binary_internal::MulFunctor<float> >, std::array<char*, 3ul> >(int)"
)


def classes_ms(trace):
    gpu = Digest.merge([trace.digest()]).gpu
    assert sum(gpu["kernel_classes"].values()) == approx(gpu["kernel_s"])
    return {name: round(1000 * seconds) for name, seconds in gpu["kernel_classes"].items() if seconds}


@pytest.mark.parametrize(
    ("operator", "kernel", "expected"),
    [
        ("aten::addmm", "x", "matmul"),
        ("aten::_grouped_mm", "x", "matmul"),
        ("aten::convolution_backward", "volta_sgemm_64x64_nt", "convolution"),
        ("aten::_flash_attention_backward", "x", "attention"),
        ("aten::native_layer_norm_backward", "x", "normalization"),
        ("aten::gelu_backward", "x", "elementwise"),
        ("aten::_foreach_lerp_", "x", "elementwise"),
        ("aten::normal_", "x", "elementwise"),
        ("aten::linalg_vector_norm", "x", "reduction"),
        ("aten::_log_softmax_backward_data", "x", "reduction"),
        ("aten::copy_", MULTIPLY, "copy"),
        ("aten::sort", "x", "other"),
        ("record_param_comms", "ncclDevKernel_Generic(ncclDevComm*)", "communication"),
        # A graph's replay, compiled code or a custom operator tells nothing.
        ("CompiledFunction", "triton_poi_fused_convolution_relu_3", "elementwise"),
        ("CompiledFunction", "triton_per_fused_add_native_layer_norm_1", "normalization"),
        ("replay", "nvjet_sm90_tst_64x32_64x16_2x4_h_bz_NTT", "matmul"),
        ("replay", "sm90_xmma_dgrad_implicit_gemm_bf16bf16", "convolution"),
        ("replay", "cudnn_generated_fort_native_sdpa_sm90_flash_fprop", "attention"),
        ("replay", "multi_tensor_apply_kernel<FusedAdamMathFunctor<float> >", "optimizer"),
        ("replay", "fbgemm_gpu::linearize_index_kernel", "other"),
    ],
)
def test_the_operator_decides_and_else_the_name(operator, kernel, expected):
    trace = CudaTrace()
    trace.launch(3000, kernel, operator)
    assert classes_ms(trace) == {expected: 3}


def test_attention_that_falls_back_to_products_is_attention():
    trace = CudaTrace()
    with trace.span("aten::_scaled_dot_product_attention_math"):
        trace.launch(3000, operator="aten::bmm")
    assert classes_ms(trace) == {"attention": 3}


@pytest.mark.parametrize(
    ("name", "kind"), [("optimizer", "phase"), ("Optimizer.step#Muon.step", "user_annotation")]
)
def test_an_update_is_the_optimizers_and_its_closure_is_not(name, kind):
    trace = CudaTrace()
    for _ in trace.steps(1):
        with trace.span(name, kind):
            with trace.span("(model)", "module"):
                trace.launch(1000)
            with trace.span("autograd::engine::evaluate_function: MmBackward0"):
                trace.launch(2000)
            trace.launch(4000)
    assert classes_ms(trace) == {"matmul": 3, "optimizer": 4}


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (MULTIPLY, "MulFunctor"),
        ("void at::native::(anonymous namespace)::cunn_SoftMaxForward<8, float>(int)", "cunn_SoftMaxForward"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm>(Params)", "cutlass_80_tensorop_s1688gemm"),
        ("triton_poi_fused_0", "triton_poi_fused_0"),
        ("x" * 300, "x" * 58 + ".."),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_torchs_own_names_of_modules_are_folded_too():
    trace = CudaTrace()
    for number in range(3):
        with trace.frame(f"nn.Module: Linear_{number}"):
            trace.launch(1000)
    assert [row.module for row in trace.digest().kernels] == ["Linear"]


def test_products_without_a_formula_put_the_flops_in_doubt():
    def step(trace, rank):
        trace.launch(30_000)
        trace.events[-1]["args"] = {"Input Dims": [[8, 8], [8, 8]]}
        trace.launch(20_000, "triton_tem_fused_flex_attention_0", "triton_tem_fused_flex_attention_0")

    report = run_with(step, gpu="NVIDIA A100").to_dict()
    assert any("40% of the time of products and attention" in line for line in report["not_checked"])


def test_the_report_shows_classes_and_what_launched_a_kernel():
    trace = CudaTrace()
    for _ in trace.steps(2):
        for module in ("blocks.0.mlp.up", "blocks.0.mlp.act", "blocks.1.mlp.up", "blocks.1.mlp.act"):
            with trace.span(module, "module"):
                trace.launch(3000, MULTIPLY, "aten::mul")
        with trace.span("head", "module"):
            trace.launch(4000)
    summary = load(trace.write())
    rows = [
        (row["name"], row["short_name"], row["operator"], row["module"])
        for row in summary.to_dict()["trace"]["kernels"]
    ]
    assert rows == [
        (MULTIPLY, "MulFunctor", "aten::mul", "blocks.*.mlp"),
        ("gemm", "gemm", "aten::mm", "head"),
    ]
    text = " ".join(str(summary).split())
    assert "elementwise 24 ms 75.0%" in text and "MulFunctor aten::mul blocks.*.mlp" in text
    lines = [row for row in csv.DictReader(io.StringIO(summary.to_csv())) if row["kind"] == "kernel_class"]
    assert len(lines) == 10 and sum(float(row["total_s"]) for row in lines) == approx(0.032)
