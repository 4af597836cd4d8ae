"""Real compiles of torch.compile, with a backend that only takes its time."""

import inspect
import time

import pytest
import torch

from composer_loopprof import Profiler

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

COMPILE_S = 0.1


def backend(graph, inputs):
    time.sleep(COMPILE_S)
    return graph


class Net(torch.nn.Linear):
    level = 0

    def forward(self, x):
        hidden = super().forward(x)
        return hidden * self.level


GUARDS_LINE = inspect.getsourcelines(Net.forward)[1] + 2


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=4):
        yield
    torch.compiler.reset()


def report_of(level=lambda step: 0, rows=lambda step: 2, backend=backend, dynamic=False, **options):
    net = Net(4, 1)
    model = torch.compile(net, backend=backend, dynamic=dynamic)
    with Profiler(folder="run", quiet=True, **{"trace_streams": [], **options}) as profiler:
        for step in profiler.iterate(range(40)):
            net.level = level(step)
            with profiler.marker("forward"):
                model(torch.ones(rows(step), 4)).sum().backward()
    return profiler.summary().to_dict()


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def test_recompiles_have_their_steps_their_guard_and_its_line():
    report = report_of(level=lambda step: step // 10, trace_streams=["train"])
    assert [(row["stream"], row["step"]) for row in report["compiles"]] == [
        ("train", n) for n in (0, 10, 20, 30)
    ]
    assert all(row["seconds"] >= COMPILE_S for row in report["compiles"])
    assert "first call of forward" in report["compiles"][0]["reason"]
    assert "self.level == 0" in report["compiles"][1]["reason"]

    assert kinds(report) == ["recompiles"]
    (finding,) = report["findings"]
    assert finding["seconds"] == pytest.approx(sum(row["seconds"] for row in report["compiles"][1:]))
    assert finding["where"] == {"file": __file__, "line": GUARDS_LINE, "function": "forward"}
    assert "10, 20, 30" in finding["evidence"] and "eager" not in finding["evidence"]
    slowest = {row["step"]: row["cause"] for row in report["streams"]["train"]["slowest_steps"]}
    assert slowest[20] == "compile"
    assert report["lifetime"]["parts"]["compile"] == pytest.approx(
        sum(row["seconds"] for row in report["compiles"]), rel=0.01
    )


def test_a_function_that_falls_back_to_eager_is_named():
    report = report_of(level=lambda step: step)
    assert [row["step"] for row in report["compiles"]] == [0, 1, 2, 3]
    finding = report["findings"][kinds(report).index("recompiles")]
    assert "At step 4" in finding["evidence"] and "fallen back to eager" in finding["evidence"]


def test_the_recompile_for_dynamic_shapes_is_no_finding():
    report = report_of(rows=lambda step: 2 + step, dynamic=None, backend="aot_eager")
    assert {row["step"] for row in report["compiles"]} == {0, 1}
    assert any("size mismatch" in row["reason"] for row in report["compiles"])
    assert "recompiles" not in kinds(report)


def test_compiles_in_traced_steps_are_not_the_profilers_cost():
    schedule = torch.profiler.schedule(wait=19, warmup=1, active=2, repeat=1)
    report = report_of(level=lambda step: min(max(step, 18), 21), schedule=schedule, trace_streams=["train"])
    assert [row["step"] for row in report["compiles"]] == [0, 19, 20, 21]
    assert (report["overhead"]["traced_steps_s"] or 0) < COMPILE_S


def breaks_of(function):
    compiled = torch.compile(function, backend="eager")
    with Profiler(folder="run", quiet=True, trace_streams=[]) as profiler:
        for _ in profiler.iterate(range(4)):
            compiled(torch.ones(2), profiler)
    report = profiler.summary().to_dict()
    assert report["warnings"] == []
    return [finding for finding in report["findings"] if finding["kind"] == "graph_breaks"]


def branches(x, profiler):
    if x.sum() > 0:
        x = x.tanh()
    print(end="")
    return x.relu()


def test_graph_breaks_have_their_lines_and_torchs_reason():
    [found], line = breaks_of(branches), inspect.getsourcelines(branches)[1]
    assert found["where"] == {"file": __file__, "line": line + 1, "function": "branches"}
    assert torch._dynamo.utils.graph_break_reasons[0].reason.splitlines()[0] in found["evidence"]
    assert f"1 other line (test_compiles.py:{line + 3})" in found["evidence"]
    assert "torch.where" in found["advice"]
    assert breaks_of(lambda x, profiler: x.relu()) == []  # an earlier job's are not this one's


def test_breaks_that_are_meant_or_are_ours_are_no_finding():
    model = torch.nn.Linear(2, 1)
    optimizer, left_out = torch.optim.SGD(model.parameters()), torch.compiler.disable(lambda x: x.tanh())

    def step(x, profiler):
        optimizer.zero_grad()
        with profiler.marker("forward"):
            loss = left_out(model(x)).sum()
        loss.backward()
        optimizer.step()

    assert breaks_of(step) == []


def test_a_breaks_reason_is_masked():
    secret = "hf_" + "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xYzZ"

    def note(graph, inputs):
        for one in torch._dynamo.utils.graph_break_reasons:
            one.reason = f"call_function login ['{secret}']"  # torch 2.6 lists a call's arguments
        return graph

    compiled = torch.compile(branches, backend=note)
    with Profiler(folder="run", quiet=True, trace_streams=[]) as profiler:
        for _ in profiler.iterate(range(4)):
            compiled(torch.ones(2), None)
    text = str(profiler.summary().to_dict())
    assert "call_function login" in text and secret not in text
