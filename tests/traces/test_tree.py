"""What each event of a trace's tree knows."""

import pytest
import torch

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.traces.pieces import read_tree
from tests.support.cuda_trace import CudaTrace
from tests.support.traces import trace_paths


def test_a_kernel_has_the_surroundings_of_its_launch_however_late_it_runs():
    trace = CudaTrace()
    for _ in trace.steps(1):
        with trace.span("forward", "phase"), trace.frame("train.py(3): step"), trace.span("head", "module"):
            trace.launch(5000, "first")
            trace.launch(100, "late", "aten::addmm")
            trace.events[-1]["args"] = {"Input Dims": [[4], [2, 3], [3, 4]], "Input type": ["float"] * 3}
        with trace.span("optimizer", "phase"):
            trace.reserve(1)
            trace.now += 9000
    tree = trace.tree()
    kernel = tree.device.kernels[1]
    assert tree.places.at(kernel.start) == ("optimizer",) and kernel.place == ("forward",)
    assert (kernel.launch.name, kernel.launch.parent.name) == ("cudaLaunchKernel", "aten::addmm")
    assert (kernel.stream, kernel.launch.stream) == (1, None)
    assert (kernel.module, kernel.line) == ("head", "train.py(3): step")
    assert (kernel.shapes, kernel.dtypes) == ([[4], [2, 3], [3, 4]], ["float"] * 3)
    assert tree.device.kernels[0].shapes == []
    assert [(one.place, one.parent.name) for one in tree.instants] == [(("optimizer",), "optimizer")] * 2


@pytest.mark.parametrize("origin", [0, 1.7e15])
def test_an_operator_is_not_inside_one_that_has_ended_though_a_frame_crosses_both(origin):
    trace = CudaTrace()
    trace.add("cpu_op", "aten::first", origin, 10)
    trace.add("python_function", "train.py(1): hook", origin + 5, 30)
    trace.add("cpu_op", "aten::second", origin + 10, 10)
    second = trace.tree().calls[1]
    assert second.caller is None
    assert [span.name for span in second.around()] == ["aten::second", "train.py(1): hook"]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(8, 6), torch.nn.Linear(6, 2)

    def forward(self, batch):
        return self.head(self.body(batch))


def test_an_operator_in_backward_has_the_module_and_the_line_of_its_forward():
    model = Net()
    options = {"torch_prof_with_stack": True, "torch_prof_record_shapes": True}
    with Profiler(cyclic_schedule(), folder="run", quiet=True, **options) as profiler, profiler.attach(model):
        for batch in profiler.iterate([torch.ones(4, 8)] * 6):
            model(batch).sum().backward()
    tree = read_tree(str(trace_paths("run")[0]))
    products = [call for call in tree.calls if call.name == "aten::mm"]
    assert {(call.module, str(call.shapes)) for call in products} == {
        ("head", "[[4, 2], [2, 6]]"),
        ("head", "[[2, 4], [4, 6]]"),
        ("body", "[[6, 4], [4, 8]]"),
    }
    assert all(call.scope.is_backward and call.line.endswith("): forward") for call in products)
