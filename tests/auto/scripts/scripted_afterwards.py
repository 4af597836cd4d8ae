import torch
from parts import loader, model_and_optimizer, show, update
from torch.nn import functional


class Direct(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        return functional.relu(self.layer(x))


model, optimizer = model_and_optimizer(Direct)
for x in loader(12):
    update(optimizer, model.forward(x).sum())
print(torch.jit.script(model).code)
show(model)
