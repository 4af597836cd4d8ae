"""Public traces of real GPUs, against the figures that come with them."""

import json

import pytest
from pytest import approx

from composer_loopprof.traces import trace_file
from composer_loopprof.traces.repairs import repair
from tests.support.perfetto import perfetto
from tests.support.processes import tensorboard
from tests.support.torch_tb import loaded_runs, overview, view
from tests.support.traces import read_json

SUFFIX = ".pt.trace.json.gz"


@pytest.mark.parametrize(
    ("name", "steps", "kernels", "kernel_ms", "busy_ms", "collectives", "collective_ms"),
    [
        ("a100_ddp_nccl_ns.rank0", 3, 2700, 162.53, 155.22, 21, 46.88),
        ("mi250_rocm_tiny", 2, 14, 0.11, 0.11, 0, 0),
        ("nccl_pair.rank0", 2, 1154, 606.52, 547.30, 10, 396.20),
        ("nccl_pair.rank1", 2, 1104, 651.03, 575.50, 10, 379.05),
    ],
)
def test_figures(gpu_traces, loopprof, name, steps, kernels, kernel_ms, busy_ms, collectives, collective_ms):
    path = gpu_traces / f"{name}{SUFFIX}"
    trace = json.loads(loopprof("report", path, "--format", "json")[1])["trace"]
    gpu = trace["gpu"]
    assert (trace["steps"], gpu["kernels"], gpu["communication_kernels"]) == (steps, kernels, collectives)
    milliseconds = [1000 * gpu[key] for key in ("kernel_s", "busy_s", "communication_s")]
    assert milliseconds == approx([kernel_ms, busy_ms, collective_ms], abs=0.005)
    assert 0 <= gpu["exposed_communication_s"] <= gpu["communication_s"] + 1e-9
    assert trace["kernels"][0]["short_name"][:15] in loopprof("report", path)[1]


def test_repairs_put_torch_tb_profilers_numbers_right(gpu_traces, tmp_path):
    for name in ("a100_ddp_nccl_ns.rank0", "mi250_rocm_tiny"):
        trace = trace_file.read(str(gpu_traces / f"{name}{SUFFIX}"))
        repair(trace)
        trace_file.write(tmp_path / name / "rank0.pt.trace.json", trace.header, trace.events)
    with tensorboard(tmp_path) as server:
        a100, mi250 = loaded_runs(server, 2)
        assert len(overview(server, mi250)["steps"]) == 2
        assert overview(server, a100)["shares"]["Communication"] == approx(6, abs=0.5)
        operators = view(server, "operation", a100, "Operator", group_by="Operation")
    assert sum(time for _, time in operators["device_self_time"]["rows"]) > 100_000


def test_merged_ranks_keep_each_launch_with_its_own_kernel(gpu_traces, loopprof):
    pair = [gpu_traces / f"nccl_pair.rank{rank}{SUFFIX}" for rank in (0, 1)]
    assert loopprof("merge", *pair, "-o", "pair.json")[0] == 0
    events = read_json("pair.json")["traceEvents"]
    rank_of = {e["pid"]: e["args"]["name"].partition(":")[0] for e in events if e["name"] == "process_name"}
    launched = {e["args"]["correlation"]: rank_of[e["pid"]] for e in events if e.get("cat") == "runtime"}
    kernels = [event for event in events if event.get("cat") == "kernel"]
    assert len({kernel["args"]["correlation"] for kernel in kernels}) == 1154 + 1104
    assert all(launched[kernel["args"]["correlation"]] == rank_of[kernel["pid"]] for kernel in kernels)
    with perfetto() as open_trace:
        assert open_trace("pair.json").count("slice where category = 'kernel'") == 1154 + 1104
