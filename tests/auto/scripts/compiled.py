import sys
import warnings

import torch
from parts import FORWARD, UPDATE, loader, show, spend
from torch import nn

graphs = []


def backend(graph, inputs):
    graphs.append([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"])
    seconds = UPDATE if "add_" in str(graphs[-1]) else FORWARD if "linear" in str(graphs[-1]) else 0
    return lambda *inputs: (spend(seconds), graph(*inputs))[1]


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        x = self.layer(x)
        torch._dynamo.graph_break()
        return self.last(x)


def step(x):
    model(x).sum().backward()
    update()
    optimizer.zero_grad()


warnings.filterwarnings("error", ".*global hooks")
model = Broken()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
update = optimizer.step
if sys.argv[1] == "step":
    step = torch.compile(step, backend=backend)
elif sys.argv[1] == "in_place":
    model.compile(backend=backend)
    update = torch.compile(optimizer.step, backend=backend)
else:
    model = torch.compile(model, backend=backend)
    update = torch.compile(lambda: optimizer.step(), backend=backend)
for x in loader(12):
    step(x)
print(graphs)
show(model)
