"""One loop has one profile, whether `loopprof run` finds it or it is attached."""

from pathlib import Path

import pytest

from .support import planted, streams

SCRIPT = """import io
from parts import *

class SlowLoss(nn.MSELoss):
    def forward(self, output, target):
        return Slow.apply(super().forward(output, target))

class Product(Net):
    def forward(self, x):
        return self.first(x)

class SlowToSave:
    def __reduce__(self):
        spend(LOGGING)
        return int, ()

def backend(graph, inputs):
    return lambda *inputs: (spend(FORWARD), graph(*inputs))[1]

model, optimizer = model_and_optimizer({model})
call, criterion, batches = {call}, SlowLoss(), loader(12)
if "attach" in sys.argv:
    from composer_loopprof import Profiler
    profiler = Profiler(folder="attached", trace_streams=[], quiet=True)
    profiler.attach(model, optimizer=optimizer)
    batches = profiler.iterate(batches)
for x in batches:
    update(optimizer, criterion(call(x), x))
    torch.save(SlowToSave(), io.BytesIO())
"""


@pytest.mark.parametrize(
    ("model", "call", "backward_s"),
    [
        pytest.param("Net", "model", 600, id="a slow loss"),
        pytest.param("Net", "model.forward", 600, id="a method"),
        pytest.param("Product", "torch.compile(model, backend=backend)", 300, id="a compiled wrapper"),
        pytest.param("Product", "torch.compile(lambda x: model(x), backend=backend)", 300, id="a function"),
        pytest.param("Product", "model.compile(backend=backend) or model", 300, id="compiled in place"),
    ],
)
def test_run_and_attach_agree(server, model, call, backward_s):
    Path("job.py").write_text(SCRIPT.format(model=model, call=call))
    outcomes = [
        server.run("job.py", settings=["trace_streams=[]", "quiet=true"]),
        server.run("job.py", "attach"),
    ]
    assert [(outcome.status, outcome.err) for outcome in outcomes] == [(0, "")] * 2
    step = {
        "data": 100,
        "forward": 200,
        "loss": 200,
        "backward": backward_s,
        "optimizer": 400,
        "checkpoint": 500,
    }
    for folder in ("run", "attached"):
        train = streams(folder)["train"]
        assert (train["steps"], planted(train)) == (12, {name: 12 * time for name, time in step.items()})
